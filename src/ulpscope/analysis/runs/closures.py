"""The variables outside a function that its code uses."""

import dis
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import nn

from ulpscope.nested import leaves

_STATEFUL = (torch.Tensor, nn.Module, torch.optim.Optimizer, torch.Generator, np.random.Generator)


def enclosed_variables(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # the variable has no value yet
            found[name] = cell.cell_contents
    return found


def stateful_globals(function: FunctionType) -> dict[str, Any]:
    """The globals that hold tensors, modules, optimizers or generators, and that it names.

    Those named by the functions of the same file that it calls count too. If any is found, those
    functions are listed as well, since they must be made to use the same copies.
    """
    namespace, pending = function.__globals__, [function]
    found: dict[str, Any] = {}
    helpers: dict[str, Any] = {}
    while pending:
        caller = pending.pop()
        for name in _names_in(caller.__code__) & namespace.keys() - found.keys() - helpers.keys():
            value = namespace[name]
            if isinstance(value, FunctionType):
                if inner := [x for x in _layers_of(value) if x.__globals__ is namespace]:
                    helpers[name] = value
                    pending += inner
            elif _holds_state(value):
                found[name] = value
    return dict(sorted((found | helpers).items())) if found else {}


def _layers_of(function: object) -> Iterator[FunctionType]:
    """A function, and those that its decorators wrap."""
    while isinstance(function, FunctionType):
        yield function
        function = getattr(function, "__wrapped__", None)


def _holds_state(value: object) -> bool:
    found = leaves(value, is_leaf=lambda item: isinstance(item, _STATEFUL))
    return any(isinstance(leaf, _STATEFUL) for _, leaf in found)


@lru_cache(1024)
def _names_in(code: CodeType) -> frozenset[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    reads = (x.argval for x in dis.get_instructions(code) if x.opname == "LOAD_GLOBAL")
    return frozenset(reads).union(*inner)
