"""Saving the state of Python objects, and putting it back into the very same objects.

Nothing is copied, so whatever refers to an object still does, and a lock or an open file is no
obstacle. A tensor's bytes are not saved here: `traces.writes` looks after those.
"""

import copy
import gc
import random
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from itertools import chain
from operator import is_
from threading import Thread
from types import (
    BuiltinMethodType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn
from torch.nn.utils import parametrize

from ulpscope import torch_internals
from ulpscope.analysis.runs.variables import Variable, is_users, variables_of
from ulpscope.traces.writes import has_plain_storage

MOST_ARRAY_BYTES = 2**26  # a larger NumPy array is taken for a data set, which is only read
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)

CACHED_FUNCTION = type(lru_cache(len))
_IMMUTABLE = {type(None), bool, int, float, complex, str, bytes, torch.dtype}
_IMMUTABLE |= {GetSetDescriptorType, MemberDescriptorType}  # a class has these for its attributes
_HOLDERS = (OrderedDict, dict, list, set, deque, Variable)
_WRAPPERS = (tuple, partial, MethodType, BuiltinMethodType, property, classmethod, staticmethod)
# These parts of the standard library hold plain data. The rest has locks, loggers and files.
_DATA_LIBRARIES = ("argparse", "collections", "types")
_SHARING_LIBRARIES = ("_io", "_thread", "queue", "socket", "threading")
_GLOBAL_DRAWS: Any = (random.random, np.random.random)


class Snapshot:
    """The state of all that the roots lead to, through attributes, closures and globals."""

    def __init__(self, roots: Iterable[object]) -> None:
        self._objects: dict[type, dict[int, Any]] = defaultdict(dict)  # by class, and by id
        self._contents: list[tuple[Any, type, list[Any]]] = []
        self._undoing: list[tuple[Any, Callable[[], object]]] = []
        self.storages: set[UntypedStorage] = set()  # where its tensors' values were
        self.unopened: list[Any] = []  # it can't tell what these hold
        self.add(roots)

    def add(self, roots: Iterable[object], opens: tuple[type, ...] = (object,)) -> None:
        """It looks into containers, and into the objects of the classes that it `opens`."""
        pending: list[Any] = list(roots)
        with torch_internals.unseen_by_functions():
            while pending:
                item = pending.pop()
                kind: type = type(item)
                if kind in _IMMUTABLE or id(item) in self._objects[kind]:
                    continue
                self._objects[kind][id(item)] = item
                if base := _holder_among_bases(kind):
                    self._contents.append((item, base, values := _read(item, base)))
                    pending += values
                if kind is not base and issubclass(kind, opens):
                    if (parts := _parts_of(item)) is not None:
                        pending += parts
                    elif not base:
                        self.unopened.append(item)
                        if kind is CACHED_FUNCTION:  # it still shows the function that it calls
                            pending.append(item.__wrapped__)
                    if undo := _undoing_of(item):
                        self._undoing.append((item, undo))
                    if issubclass(kind, Tensor) and has_plain_storage(item):
                        self.storages.add(item.untyped_storage())

    def extended(self, roots: Iterable[object]) -> "Snapshot":
        """A snapshot of these too. It serves any run that starts from this one's state."""
        other = copy.copy(self)
        other._objects = defaultdict(dict, {kind: dict(x) for kind, x in self._objects.items()})
        other._contents, other._undoing = list(self._contents), list(self._undoing)
        other.storages, other.unopened = set(self.storages), list(self.unopened)
        other.add(roots)
        return other

    def all_of(self, *kinds: Any) -> list[Any]:
        groups = (group for kind, group in self._objects.items() if issubclass(kind, kinds))
        return [each for group in groups for each in group.values()]

    def restore(self) -> list[object]:
        """Gives the objects that refused, which must not keep the others from being put back."""
        refused = []
        with torch_internals.unseen_by_functions():
            for item, step in chain(self._undoing, self._refills()):
                try:
                    step()
                except (AttributeError, RuntimeError, TypeError, ValueError):
                    refused.append(item.owner if type(item) is Variable else item)
        return refused

    def _refills(self) -> Iterator[tuple[Any, Callable[[], None]]]:
        for item, base, values in self._contents:
            now = _read(item, base)
            if len(now) != len(values) or (now and not all(map(is_, now, values))):
                yield item, partial(_write, item, base, values)

    def replace(self, stand_ins: dict[int, Any]) -> None:
        """Until `restore`, each stands wherever the object with its id was held."""
        for item, base, values in self._contents:
            is_gradient = base is Variable and item.attribute == "grad"  # it must match its tensor
            if not is_gradient and any(id(each) in stand_ins for each in values):
                _write(item, base, [stand_ins.get(id(each), each) for each in values])

    def name_of(self, value: object) -> str:
        named = [(each.name, x) for each in self.all_of(Variable) for x in each.read()]
        named += (pair for each in self.all_of(dict) for pair in dict.items(each))
        names = (name for name, each in named if each is value and type(name) is str and name)
        return next(names, type(value).__name__)


@lru_cache(1024)
def _holder_among_bases(kind: type) -> type | None:
    """A subclass's own methods may refuse to be called, as in transformers' outputs."""
    return next((base for base in _HOLDERS if issubclass(kind, base)), None)


def _read(item: Any, base: Any) -> list[Any]:
    if base is Variable:
        return Variable.read(item)
    if not base.__len__(item):  # every module has a dozen empty tables
        return []
    is_dict = issubclass(base, dict)
    return list(chain.from_iterable(base.items(item)) if is_dict else base.__iter__(item))


def _write(item: Any, base: Any, values: list[Any]) -> None:
    if base is Variable:
        Variable.write(item, values)
        return
    base.clear(item)
    if issubclass(base, dict):
        for key, value in zip(values[::2], values[1::2], strict=True):
            base.__setitem__(item, key, value)
    else:
        (base.update if base is set else base.extend)(item, values)


def _parts_of(item: Any) -> list[Any] | None:
    """What it leads to, other than the contents of a container. None if that can't be seen."""
    kind: type = type(item)
    if issubclass(kind, Tensor):
        tracked = [Variable(item, x) for x in ("grad", "requires_grad")] if item.is_leaf else []
        return [vars(item), *tracked, *torch_internals.gradient_hooks(item)]
    if issubclass(kind, nn.Module):
        in_cpp = torch_internals.scripted_attributes(item)
        parts = [vars(item), *(Variable(item, name) for name in ("__class__", *in_cpp))]
        if parametrize.is_parametrized(item):  # its own class has a property for each such weight
            own = chain(item.named_parameters(recurse=False), item.named_buffers(recurse=False))
            parts += (Variable(kind, name) for name in (*item.parametrizations, *dict(own)))
        return parts
    if kind is FunctionType:
        return [*variables_of(item), item.__defaults__, item.__kwdefaults__, vars(item)]
    if kind is weakref.ref:  # as from a scheduler to its optimizer
        return [item()]
    if issubclass(kind, _WRAPPERS):
        return gc.get_referents(item)
    if issubclass(kind, type) and _is_users(item):
        return [*item.__bases__, *(Variable(item, name) for name in vars(item))]
    if issubclass(kind, Thread):  # what it works on is saved, but not whether it is running
        return [kind, *vars(item).values()]
    if not _is_plain(item):
        return None
    slots = (vars(each).items() for each in kind.__mro__ if "__slots__" in vars(each))
    names = [name for each in slots for name, x in each if isinstance(x, MemberDescriptorType)]
    return [kind, _attributes_of(item), *(Variable(item, name) for name in names)]


def _attributes_of(item: object) -> dict[str, Any]:
    return vars(item) if type(item).__dictoffset__ else {}


def _is_users(kind: type) -> bool:
    file = sys.modules.get(kind.__module__)
    return is_users(vars(file) if file else {"__name__": kind.__module__})


def _is_plain(item: object) -> bool:
    """Whether it is no more than its attributes, which can therefore be put back."""
    kind = type(item)
    if issubclass(kind, type | ModuleType) or torch_internals.is_torch_machinery(kind):
        return False
    if _is_users(kind):
        return True
    if (library := str(kind.__module__).partition(".")[0]) in sys.stdlib_module_names:
        return library in _DATA_LIBRARIES
    # A library's object that has a lock, a thread or a file must keep in step with the outside.
    libraries = {type(each).__module__ for each in _attributes_of(item).values()}
    return not hasattr(kind, "__del__") and libraries.isdisjoint(_SHARING_LIBRARIES)


def _undoing_of(item: Any) -> Callable[[], object] | None:
    """How to put back the part of its state that is kept in C."""
    kind = type(item)
    if issubclass(kind, Tensor):
        return _undoing_of_tensor(item)
    if kind is np.ndarray and item.flags.writeable and item.nbytes <= MOST_ARRAY_BYTES:
        return partial(np.copyto, item, item.copy())
    if kind is np.random.Generator:
        return partial(setattr, item.bit_generator, "state", item.bit_generator.state)
    if item is torch.default_generator or any(item is each.__self__ for each in _GLOBAL_DRAWS):
        return None  # whoever makes the run decides whether these start again
    if kind is np.random.RandomState:
        return partial(item.set_state, item.get_state(legacy=False))
    if kind is torch.Generator:
        return partial(item.set_state, item.get_state())
    return partial(item.setstate, item.getstate()) if kind is random.Random else None


def _undoing_of_tensor(tensor: Tensor) -> Callable[[], None]:
    memory = tensor.data if has_plain_storage(tensor) else None
    was_leaf, version = tensor.is_leaf, torch_internals.version_of(tensor)
    hooks = set(map(id, torch_internals.gradient_hooks(tensor)))

    def undo() -> None:
        if memory is not None:
            tensor.data = memory
        if was_leaf and not tensor.is_leaf:  # as after `total += loss`
            tensor.detach_()
        if torch_internals.version_of(tensor) != version:
            torch_internals.set_version(tensor, version)
        for table in torch_internals.gradient_hooks(tensor):
            if id(table) not in hooks:
                table.clear()

    return undo
