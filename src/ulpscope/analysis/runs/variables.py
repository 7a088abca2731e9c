"""The variables outside a function that its code uses."""

import dis
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, nn


@dataclass(slots=True)
class Variable:
    """A closure's variable, a global, or an attribute that is not kept in a plain dict."""

    owner: object
    attribute: str
    name: str = ""  # what a function's code calls it

    def read(self) -> list[Any]:
        """A list of its value, which is empty if it has none yet."""
        try:
            if isinstance(self.owner, type):  # getattr would bind a method, or look in the bases
                return [vars(self.owner)[self.attribute]]
            return [getattr(self.owner, self.attribute)]
        except (AttributeError, KeyError, ValueError):
            return []

    def write(self, values: list[Any]) -> None:
        if values:
            setattr(self.owner, self.attribute, values[0])
        else:
            delattr(self.owner, self.attribute)


class _Globals:
    """Shows a namespace's entries as attributes."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.__dict__ = namespace


def variables_of(function: FunctionType) -> Iterator[Variable]:
    """Of a library's globals, only its tensors and modules count."""
    namespace, (global_names, names) = function.__globals__, _names_in(function.__code__)
    cells = zip(function.__closure__ or (), function.__code__.co_freevars, strict=True)
    pending = [Variable(cell, "cell_contents", name) for cell, name in cells]
    for name in sorted(global_names):
        if is_users(namespace) or isinstance(namespace.get(name), Tensor | nn.Module):
            pending.append(Variable(_Globals(namespace), name, name))
    # It may use another file's globals, as in `from settings import model` or `settings.model`.
    files = [sys.modules.get(name) for name in sorted(names)] if is_users(namespace) else []
    seen = set()
    while pending or files:
        if pending:
            yield pending[0]
            files += pending.pop(0).read()
        elif type(file := files.pop()) is ModuleType and file not in seen and is_users(vars(file)):
            seen.add(file)
            pending += (Variable(file, name, name) for name in sorted(names & vars(file).keys()))


def is_users(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of the user's own code, and not those of a library."""
    package = str(namespace.get("__name__")).partition(".")[0]
    is_library = package in sys.stdlib_module_names or package in ("torch", "ulpscope")
    return not (is_library or "-packages" in str(namespace.get("__file__")))


def looks_up_names(function: FunctionType) -> bool:
    """Whether its code can get an object that it does not name, as `globals()[text]` does."""
    global_names, names = _names_in(function.__code__)
    is_by_attribute = bool(names & {"__globals__", "ops"})  # torch.ops has the user's operations
    return is_by_attribute or bool(global_names & {"globals", "eval", "exec", "__import__"})


@lru_cache(4096)
def _names_in(code: CodeType) -> tuple[set[str], set[str]]:
    """The globals that it uses, and all its names, which include attributes and imports."""
    steps = list(dis.get_instructions(code))
    global_names = {x.argval for x in steps if x.opname.endswith("_GLOBAL")}
    global_names |= {"__import__" for x in steps if x.opname == "IMPORT_NAME"}
    names = set(code.co_names)
    for inner in (_names_in(each) for each in code.co_consts if isinstance(each, CodeType)):
        global_names |= inner[0]
        names |= inner[1]
    return global_names, names
