"""A plain function as a model: one layer, whose children are the modules that it is given."""

from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from ulpscope.analysis.runs.running import Inputs
from ulpscope.analysis.runs.variables import variables_of
from ulpscope.errors import InputError


def as_module(model: Callable[..., Any], given: Inputs) -> nn.Module:
    """The model as a module whose class has the function's name."""
    if not callable(model):
        raise InputError(f"model must be a module or a function, not {type(model).__name__}")
    if isinstance(model, nn.Module):
        return model
    layer: nn.Module = type(_name_of(model), (nn.Module,), {})()
    layer.forward = model
    inputs = {f"input{at}": each for at, each in enumerate(given.args)} | dict(given.kwargs)
    modules = [(name, each) for name, each in inputs.items() if isinstance(each, nn.Module)]
    for name, part in (*modules, *_variables_of(model)):
        if issubclass(type(part), nn.Module | nn.Parameter):  # a weak proxy only claims to be one
            while hasattr(layer, name):
                name += "_"
            setattr(layer, name, part)
    layer.training = any(child.training for child in layer.children())
    return layer


def _name_of(function: object) -> str:
    if isinstance(function, partial):
        return _name_of(function.func)
    return str(getattr(function, "__name__", type(function).__name__))


def _variables_of(function: Any) -> Iterator[tuple[str, object]]:
    """What it is bound to, closes over or names as a global."""
    if isinstance(function, nn.Module):
        yield "self", function
    elif isinstance(function, partial):
        yield from _variables_of(function.func)
        yield from ((f"bound{at}", each) for at, each in enumerate(function.args))
        yield from function.keywords.items()
    elif isinstance(function, MethodType):
        yield from _variables_of(function.__self__)
    elif not isinstance(function, FunctionType):
        yield from getattr(function, "__dict__", {}).items()
    else:
        functions = [function]
        for each in functions:  # the list grows by the functions that they call or wrap
            for name, value in ((x.name, value) for x in variables_of(each) for value in x.read()):
                yield name, value
                if type(value) is FunctionType and value not in functions:
                    functions.append(value)
