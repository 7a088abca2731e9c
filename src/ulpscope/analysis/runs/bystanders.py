"""PyTorch's objects in the whole process, for code that has ways to them which no search sees."""

import gc
import sys
import threading
import traceback
from itertools import compress
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from torch import Tensor, amp, nn, optim

from ulpscope.analysis.runs.snapshots import Snapshot
from ulpscope.analysis.runs.variables import is_users, looks_up_names

OWNERS = (nn.Module, nn.Parameter, optim.Optimizer, optim.lr_scheduler.LRScheduler, amp.GradScaler)
# These libraries work on what they are given, and keep none of the user's objects.
_SELF_CONTAINED = ("torch", "numpy", "math", "threading", "ulpscope")
_WITHOUT_USERS_STATE = (type, type(threading.Lock()), type(threading.RLock()))


class Survey:
    """The state that a function may change. Finding it is slow, so a call's runs share it."""

    def __init__(self, functions: object, inputs: object) -> None:
        self.snapshot = Snapshot([functions, inputs])
        unsearched = (*self.snapshot.unopened, *self.snapshot.all_of(FunctionType))
        # Beside another thread there are no bystanders, since its changes must not be undone.
        has_bystanders = any(map(_may_lead_further, unsearched)) and _is_working_alone()
        self.bystanders = _all_in_the_process() if has_bystanders else []


def _may_lead_further(item: Any) -> bool:
    """Whether a function, or an object that the snapshot could not open, may hide other state."""
    kind = type(item)
    if kind is FunctionType and is_users(item.__globals__):
        return looks_up_names(item)
    if issubclass(kind, ModuleType | FunctionType | BuiltinFunctionType):
        name = item.__name__ if issubclass(kind, ModuleType) else item.__module__
        return str(name).partition(".")[0] not in _SELF_CONTAINED
    # Python tracks only the objects that can hold others.
    return gc.is_tracked(item) and not issubclass(kind, _WITHOUT_USERS_STATE)


def _all_in_the_process() -> list[Any]:
    """Every tensor and every owner of tensors. This visits every object, and so is slow."""
    kinds: list[type] = [Tensor, *OWNERS]
    for kind in kinds:  # the list grows by their subclasses
        kinds += type.__subclasses__(kind)
    everything = gc.get_objects()
    return list(compress(everything, map(set(kinds).__contains__, map(type, everything))))


def _is_working_alone() -> bool:
    """Whether no other thread is inside the user's code, or inside a file that imports PyTorch."""
    if threading.current_thread() is not threading.main_thread():
        return False
    others = [x for thread, x in sys._current_frames().items() if thread != threading.get_ident()]
    frames = (frame for each in others for frame, _ in traceback.walk_stack(each))
    return not any(is_users(frame.f_globals) or "torch" in frame.f_globals for frame in frames)
