"""Run an unchanged CUDA program with no GPU."""

import copy
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, partial, wraps
from importlib import import_module
from typing import Any

import torch
from torch import UntypedStorage

from ulpscope import torch_internals
from ulpscope.devices import autocast, threads, virtual_cuda
from ulpscope.devices.emulate import linked_to, open_gpu
from ulpscope.devices.emulated_gpu import EmulatedGpu
from ulpscope.devices.virtual_cuda import CUDA, CudaGenerator, as_device, here, stand_in
from ulpscope.devices.virtual_tensors import Tensors, may_reach_gpu
from ulpscope.invariance import kept_innermost
from ulpscope.ops.table import TABLE
from ulpscope.traces import gpu_generator, residence
from ulpscope.traces.capture import EMULATION, Capture
from ulpscope.traces.events import Trace
from ulpscope.traces.residence import PLACEMENT, Card, Placement


@contextmanager
def virtual_gpu(gpu: str | os.PathLike[str] = "h100") -> Iterator[Trace]:
    """In the block, `torch.cuda.is_available()` is true, and "cuda" is an emulated `gpu`.

    Tensors that are moved there, or made there, are computed as that GPU would. All others stay
    the CPU's. The threads that the block starts have the GPU too, and a real GPU is hidden. After
    the block, every tensor is an ordinary CPU tensor.

    `gpu`, and the object that the block gives, are as for `emulate`. Blocks nest, and share their
    tensors and their random generator.
    """
    device, outer, outer_log = open_gpu(gpu), residence.virtual(), EMULATION.get()
    log = Trace(device.name, is_emulated=True, keeps_repeats=False)
    with ExitStack() as undo:
        card = outer.card if outer else undo.enter_context(_plugged_in())
        if outer:
            undo.enter_context(torch_internals.outside(outer.function_mode, outer.dispatch_mode))
        undo.enter_context(threads.followed(partial(_in_thread, device, card, log, is_new=True)))
        undo.enter_context(_in_thread(device, card, log, is_new=False))
        undo.enter_context(kept_innermost())
        undo.enter_context(linked_to(outer_log, log))
        yield log


@contextmanager
def _plugged_in() -> Iterator[Card]:
    """What the whole process needs. The generator carries on from before the block, and after."""
    card, default_device = Card(CudaGenerator()), torch_internals.chosen_default_device()
    with gpu_generator.followed(), ExitStack() as undo:
        found = gpu_generator.current()
        gpu_generator.write(found, card.generator)
        undo.enter_context(autocast.patched())
        for patch in _patches():
            undo.enter_context(patch)
        try:
            yield card
        finally:
            card.is_open = False
            if (state := gpu_generator.read(card.generator)) != found:
                gpu_generator.restore(state)
            if torch_internals.chosen_default_device() != default_device:
                torch.set_default_device(default_device)


@contextmanager
def _in_thread(device: EmulatedGpu, card: Card, trace: Trace, *, is_new: bool) -> Iterator[None]:
    if is_new:  # each thread pauses by itself, so it has a copy of the log, with the same events
        trace = replace(trace, is_paused=False)
    placement = Placement(card, trace, virtual_cuda.properties_of(device), card.generator)
    capture = Capture(trace, TABLE, device.performer(trace), placement)
    placement.function_mode, placement.dispatch_mode = Tensors(placement), capture
    token = PLACEMENT.set(placement)
    try:
        mode = torch_internals.in_this_thread_only(capture) if is_new else capture
        with capture.emulating(), mode, placement.function_mode:
            yield
    finally:
        PLACEMENT.reset(token)


def _storage_to(to: Any, storage: UntypedStorage, *, device: Any, **options: Any) -> Any:
    """`torch.load` moves each storage to its device."""
    if as_device(device).type != "cuda":
        return to(storage, device=device, **options)
    if storage not in here().card.storages:
        storage = copy.copy(storage)
        here().card.storages.add(storage)
    return storage


def _clone_storage(clone: Any, storage: UntypedStorage) -> Any:
    """`deepcopy` clones a tensor's storage."""
    cloned = clone(storage)
    if storage in here().card.storages:
        here().card.storages.add(cloned)
    return cloned


def _location(locate: Any, storage: UntypedStorage) -> Any:
    """`torch.save` notes each storage's device."""
    return str(CUDA) if storage in here().card.storages else locate(storage)


def _group_by_device(group: Any, lists: Any, with_indices: bool = False) -> Any:
    """Optimizers and gradient clipping sort their tensors in C++, where all are the CPU's."""
    groups = {}
    for on_gpu in dict.fromkeys(map(here().holds, lists[0])):
        rows = [row for row, x in enumerate(lists[0]) if here().holds(x) == on_gpu]
        found = group([each and [each[row] for row in rows] for each in lists], with_indices)
        for (device, dtype), (tensors, indices) in found.items():
            groups[CUDA if on_gpu else device, dtype] = tensors, [rows[each] for each in indices]
    return groups or group(lists, with_indices)


def _has_torch_function(has: Any, values: Any) -> Any:
    """Transformer layers leave their fast path if they see a function mode, so ours is hidden."""
    with torch_internals.outside(here().function_mode):
        return has(values)


def _seeing_devices(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """PyTorch calls the program back from inside its own calls, where the function mode is off."""
    placement = residence.virtual()
    with torch_internals.inside(placement.function_mode) if placement else nullcontext():
        return function(*args, **kwargs)


def _backward_pass(run: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Under any dispatch mode, PyTorch computes a few of the CPU's gradients in another way."""
    within = torch_internals.run_inside if may_reach_gpu(args[0]) else torch_internals.run_outside
    return within(here().dispatch_mode, _seeing_devices, (run, *args), kwargs)


def _push_hooks(push: Any, *hooks: Any) -> Any:
    return push(*(wraps(hook)(partial(_seeing_devices, hook)) for hook in hooks))


def _custom_gradient(apply: Any, node: Any, *gradients: Any) -> Any:
    """For an output that was not used, autograd makes a gradient of zeros on no device."""
    if any(map(residence.is_on_gpu, gradients)):
        here().put(gradients)
    return apply(node, *gradients)


@cache
def _patches() -> list[torch_internals.Patch]:
    # As it is imported, the compiler asks CUDA questions and keeps CUDA's functions.
    import_module(torch_internals.COMPILER)
    return [
        *virtual_cuda.patches(),
        stand_in(UntypedStorage, "to", _storage_to),
        stand_in(UntypedStorage, "clone", _clone_storage),
        stand_in(torch.serialization, "location_tag", _location),
        stand_in(*torch_internals.GROUP_BY_DEVICE, _group_by_device),
        stand_in(*torch_internals.BACKWARD_PASS, _backward_pass),
        stand_in(*torch_internals.SAVED_TENSOR_HOOKS, _push_hooks),
        stand_in(*torch_internals.CUSTOM_GRADIENT, _custom_gradient),
        stand_in(torch.overrides, "has_torch_function", _has_torch_function),
    ]
