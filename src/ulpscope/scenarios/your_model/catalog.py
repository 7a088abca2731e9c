"""The operator's file of models: the mark on its functions, and the controls that they ask for."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from ulpscope.errors import InputError, one_line
from ulpscope.lab.links import PAGE_KEYS
from ulpscope.lab.parameters import Parameter, Value
from ulpscope.traces import flags

Metric = Callable[[Any], float]

EXAMPLES = Path(__file__).with_name("examples.py")
_TAKEN_NAMES = ("model", "arithmetic", "layer", *PAGE_KEYS)


def scenario(
    function: Callable[..., Any] | None = None, /, *, metric: Metric | None = None
) -> Callable[..., Any]:
    """Mark a function for the page "Your model". It returns a model and that model's input.

    Its `Literal` and `bool` arguments become controls. `metric` turns the model's output, which
    it is given on the CPU, into one number, such as an accuracy.
    """
    if function is None:
        return partial(scenario, metric=metric)
    if not callable(function) or not (metric is None or callable(metric)):
        raise InputError("write @ulpscope.scenario, or @ulpscope.scenario(metric=a_function)")
    vars(function)["ulpscope_metric"] = metric
    return function


@dataclass(frozen=True, eq=False)
class Entry:
    """One marked function."""

    function: Callable[..., Any]
    metric: Metric | None
    file: Path
    controls: Mapping[str, Parameter]
    arguments: Mapping[str, Mapping[Value, Any]]  # for each control's value, what the function gets


@cache
def read_models(file: Path) -> dict[str, Entry]:
    """Run the file, as Python would import it. Its neighbours can be imported too."""
    if not file.is_file():
        raise InputError(f"the models file {str(file)!r} does not exist")
    name = f"ulpscope_models_{file.stem.replace('.', '_')}"
    loader = SourceFileLoader(name, str(file))
    spec = spec_from_loader(name, loader)
    assert spec is not None
    module = sys.modules[name] = module_from_spec(spec)
    if file != EXAMPLES:
        sys.path.insert(0, str(file.parent))
    with flags.preserved(), blamed_on(file, "the models file can't be loaded"):
        loader.exec_module(module)
    marked = {
        name: _entry(name, each, file)
        for name, each in vars(module).items()
        if inspect.getattr_static(each, "ulpscope_metric", False) is not False
    }
    if not marked:
        raise InputError(f"{file.name} has no function that is marked @ulpscope.scenario")
    return marked


@contextmanager
def blamed_on(file: Path, what_happened: str) -> Iterator[None]:
    """An error in the block is retold with the last line of `file` that led to it."""
    try:
        yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(file)]
        if isinstance(error, SyntaxError) and error.filename == str(file):
            lines.append(error.lineno)
        place = f" (line {lines[-1]} of {file.name})" if lines else ""
        cause = error if isinstance(error, InputError) else one_line(error)
        raise InputError(f"{what_happened}{place}: {cause}") from error


def _entry(name: str, function: Callable[..., Any], file: Path) -> Entry:
    line = inspect.unwrap(function).__code__.co_firstlineno
    where = f"{name} (line {line} of {file.name})"
    with blamed_on(file, f"the annotations of {where} can't be read"):
        hints = get_type_hints(function)
    controls, arguments = {}, {}
    for argument in inspect.signature(function).parameters.values():
        hint, has_default = hints.get(argument.name), argument.default is not argument.empty
        problem = f"the argument {argument.name} of {where}"
        if hint is not bool and get_origin(hint) is not Literal:
            if has_default or argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
                continue
            raise InputError(f"{problem} needs a default, or the type bool or Literal[...]")
        if argument.name in _TAKEN_NAMES:
            raise InputError(f"{problem} needs another name, since links use that one")
        values = {_in_a_link(each): each for each in get_args(hint) or (False, True)}
        default = _in_a_link(argument.default) if has_default else next(iter(values))
        if len(set(map(str, values))) < len(get_args(hint)):
            raise InputError(f"{problem} has two values that a link can't tell apart")
        if default not in values:
            raise InputError(f"{problem} has a default that its type does not allow")
        label = argument.name.replace("_", " ").strip().capitalize()
        options = {each: str(each) for each in values} if hint is not bool else {}
        controls[argument.name] = Parameter(default, label, "", options=options)
        arguments[argument.name] = values
    return Entry(function, vars(function)["ulpscope_metric"], file, controls, arguments)


def _in_a_link(value: object) -> Value:
    """None, or a member of an enum, goes by its text."""
    return value if type(value) in (bool, int, float, str) else str(value)  # type: ignore[return-value]
