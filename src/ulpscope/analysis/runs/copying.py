"""Copying a model's Python objects, while its large tensors keep their memory.

`copy.deepcopy` won't do. It leaves a closure pointing at the original, drops compiled code and an
optimizer's hooks, and fails on a lock or an open file.
"""

import copy
import random
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from functools import lru_cache, partial
from types import BuiltinMethodType, CellType, FunctionType, MemberDescriptorType, MethodType
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ulpscope.analysis.runs.closures import stateful_globals
from ulpscope.torch_internals import (
    as_subclass,
    compiled_original,
    gradient_hooks,
    is_scripted,
    is_torch_machinery,
)

T = TypeVar("T")

_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype})
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
# These parts of the standard library hold plain data. The rest has locks, loggers and files.
_DATA_LIBRARIES = ("argparse", "collections", "types")


class Copier:
    """Objects that were one stay one, across all the values that one copier is given."""

    def __init__(self, copy_values: Callable[[Tensor], Tensor]) -> None:
        """`copy_values` gives a new tensor, outside any graph, with the values of the one given."""
        self.met_compiled_code = False
        self._copy_values = copy_values
        self._copies: dict[int, tuple[object, Any]] = {}  # holding the original reserves its id
        self._namespaces: dict[int, dict[str, Any]] = {}
        self._compiled: set[int] = set()
        # Objects are made empty and filled later, so that neither cycles nor depth can do harm.
        self._unfilled: list[Callable[[], object]] = []

    def copy(self, value: T) -> T:
        with torch.inference_mode(False), torch.no_grad():
            fresh = self._of(value)
            while self._unfilled:
                self._unfilled.pop()()
        return cast(T, fresh)

    def _of(self, item: Any) -> Any:
        if type(item) in _IMMUTABLE:
            return item
        if id(item) not in self._copies:
            self._copies[id(item)] = item, self._make(item)
        return self._copies[id(item)][1]

    def _make(self, item: Any) -> Any:
        kind: Any = type(item)
        if kind in (dict, OrderedDict, set) and not item:  # every module has a dozen of these
            return kind()
        if issubclass(kind, dict | list | set | deque):
            return self._container(item)
        if issubclass(kind, Tensor):
            return self._tensor(item)
        if issubclass(kind, nn.Module):
            return self._scripted(item) if is_scripted(item) else self._object(item)
        if issubclass(kind, tuple):
            return self._tuple(item)
        if kind is FunctionType:
            return self._function(item)
        if kind is CellType:
            return self._cell(item)
        if kind is MethodType:
            return MethodType(self._of(item.__func__), self._of(item.__self__))
        if kind is BuiltinMethodType:
            owner = self._of(item.__self__)
            return item if owner is item.__self__ else getattr(owner, item.__name__)
        if kind is partial:
            keywords = {name: self._of(each) for name, each in item.keywords.items()}
            fresh = partial(self._of(item.func), *self._of(item.args), **keywords)
            return self._with_attributes(item, fresh)
        if kind is weakref.ref or kind in weakref.ProxyTypes:
            return self._weak_reference(item)
        if issubclass(kind, (np.ndarray, bytearray, *_GENERATORS)):
            return item if _draws_from_outside(item) else copy.deepcopy(item)
        # An object with no attributes is most likely a marker, which is told by its identity.
        is_data = _is_plain_class(kind) and (getattr(item, "__dict__", None) or _slots(kind))
        return self._object(item) if is_data else item

    def _container(self, item: Any) -> Any:
        kind: Any = type(item)
        # A subclass's own methods may refuse to be called, as in transformers' outputs.
        base: Any = next(x for x in kind.__mro__ if x.__module__ in ("builtins", "collections"))
        fresh = base.__new__(kind)
        if base is deque:
            deque.__init__(fresh, maxlen=item.maxlen)
        elif base is defaultdict:
            fresh.default_factory = item.default_factory

        def fill() -> None:
            if isinstance(item, dict):
                for key, value in list(base.items(item)):
                    base.__setitem__(fresh, self._key(key), self._of(value))
            elif isinstance(item, set):
                base.update(fresh, map(self._key, item))
            else:
                base.extend(fresh, map(self._of, item))

        if base.__len__(item):
            self._unfilled.append(fill)
        return fresh if kind is base else self._with_attributes(item, fresh)

    def _key(self, key: object) -> object:
        """A key that is hashed by its contents is kept, since its copy may still be empty."""
        is_by_identity = isinstance(key, Tensor) or type(key).__hash__ is object.__hash__
        return self._of(key) if is_by_identity else key

    def _tuple(self, item: tuple[Any, ...]) -> object:
        # A packed sequence's batch sizes must stay on the CPU.
        kept = item.batch_sizes if isinstance(item, PackedSequence) else None
        parts = [each if each is kept else self._of(each) for each in item]
        if all(new is old for new, old in zip(parts, item, strict=True)):
            return item
        try:
            return tuple.__new__(type(item), parts)
        except TypeError:  # a result such as topk's
            return type(item)(parts)

    def _tensor(self, item: Tensor) -> Tensor:
        fresh: Any = self._copy_values(item)
        if type(fresh) is not type(item):
            fresh = as_subclass(fresh, type(item))
        fresh.requires_grad_(item.requires_grad)
        if not item.is_leaf:  # unlike a leaf, it may be written to in place
            with torch.enable_grad():
                return cast(Tensor, fresh.clone())

        def fill() -> None:
            # A subclass that wraps other tensors has been given its own already.
            for name in vars(item).keys() - vars(fresh).keys():
                vars(fresh)[name] = self._of(vars(item)[name])
            if item.grad is not None:
                fresh.grad = self._of(item.grad).to(fresh)
            before, after = gradient_hooks(item) if item.requires_grad else ([], [])
            for hook in before:
                fresh.register_hook(self._of(hook))
            for hook in after:
                fresh.register_post_accumulate_grad_hook(self._of(hook))

        self._unfilled.append(fill)
        return cast(Tensor, fresh)

    def _scripted(self, item: nn.Module) -> nn.Module:
        """TorchScript keeps its attributes in C++, where only its own copying can reach."""
        fresh = copy.deepcopy(item)
        for old, new in zip(item.modules(), fresh.modules(), strict=True):
            state = *old.named_parameters(recurse=False), *old.named_buffers(recurse=False)
            for name, tensor in state:
                setattr(new, name, self._of(tensor))
        return fresh

    def _function(self, item: FunctionType) -> FunctionType:
        if (original := compiled_original(item)) is not None:
            self.met_compiled_code = True
            self._compiled.add(id(getattr(original, "__func__", original)))
        # The compiler stores its code among a function's globals, so those must be the real ones.
        used = {} if id(item) in self._compiled else stateful_globals(item)
        if not (used or item.__closure__ or item.__defaults__ or item.__kwdefaults__):
            return item
        namespace = item.__globals__
        if used:
            namespace = self._namespaces.setdefault(id(namespace), dict(namespace))
        cells = tuple(map(self._of, item.__closure__ or ()))
        fresh = FunctionType(item.__code__, namespace, item.__name__, None, cells)
        fresh.__qualname__ = item.__qualname__

        def fill() -> None:
            fresh.__defaults__ = self._of(item.__defaults__)
            fresh.__kwdefaults__ = self._of(item.__kwdefaults__)
            namespace.update({name: self._of(value) for name, value in used.items()})

        self._unfilled.append(fill)
        return self._with_attributes(item, fresh)

    def _cell(self, item: CellType) -> CellType:
        fresh = CellType()
        with suppress(ValueError):  # the variable has no value yet
            value = item.cell_contents
            self._unfilled.append(lambda: setattr(fresh, "cell_contents", self._of(value)))
        return fresh

    def _weak_reference(self, item: Any) -> object:
        is_proxy = type(item) is not weakref.ref
        try:
            # A proxy gives its target away only as the owner of a method.
            target = item.__repr__.__self__ if is_proxy else item()
        except (ReferenceError, AttributeError):
            return item
        if (fresh := self._of(target)) is target:
            return item
        # The callback holds the copy, which nothing else may, for as long as the reference lives.
        return (weakref.proxy if is_proxy else weakref.ref)(fresh, lambda _: fresh)

    def _object(self, item: Any) -> object:
        kind: Any = type(item)
        base: Any = next(x for x in kind.__mro__ if x.__module__ in ("builtins", "types"))
        try:
            return self._with_attributes(item, base.__new__(kind))
        except TypeError:  # part of its state is in C, out of reach
            return item

    def _with_attributes(self, item: Any, fresh: T) -> T:
        kind: Any = type(item)

        def fill() -> None:
            if attributes := getattr(item, "__dict__", None):
                vars(fresh).update({name: self._of(x) for name, x in list(attributes.items())})
            for slot in _slots(kind):
                with suppress(AttributeError):  # the slot is empty
                    slot.__set__(fresh, self._of(slot.__get__(item)))

        self._unfilled.append(fill)
        return fresh


def _draws_from_outside(item: object) -> bool:
    """Whether it is one of the process's global generators, or the operating system's."""
    if item is torch.default_generator or isinstance(item, random.SystemRandom):
        return True
    owners: Any = random.random, np.random.random
    return any(item is each.__self__ for each in owners)


@lru_cache(1024)
def _is_plain_class(kind: type) -> bool:
    """Whether its objects are no more than their attributes, and so are safe to copy."""
    library = str(kind.__module__).partition(".")[0]
    if library in sys.stdlib_module_names and library not in _DATA_LIBRARIES:
        return False
    # With `__del__`, a copy would close what the original still needs.
    is_unique = issubclass(kind, type | Enum | type(sys)) or hasattr(kind, "__del__")
    return not (is_unique or is_torch_machinery(kind))


@lru_cache(1024)
def _slots(kind: type) -> list[MemberDescriptorType]:
    own = (vars(each).values() for each in kind.__mro__ if "__slots__" in vars(each))
    return [x for members in own for x in members if isinstance(x, MemberDescriptorType)]
