"""A plan for a call that was never recorded, drawn from the most similar one that was."""

import math
from collections import defaultdict
from dataclasses import replace
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from ulpscope.arithmetic.architectures import find_core
from ulpscope.arithmetic.formats import TF32, Floats
from ulpscope.arithmetic.plans import BiasPlace, Plan
from ulpscope.ops.dot.geometry import Conv2d, Geometry, Linear
from ulpscope.traces.calls import Entry, KnownGpu

if TYPE_CHECKING:
    from ulpscope.ops.dot.call import DotCall

_CHANNEL_TILE = 32  # the commonest in cuDNN's tensor-core kernels
# For each GPU in use and each family of calls: the recorded entries, and their features.
_Families = dict[tuple[object, ...], tuple[list[Entry], Floats]]
_FAMILIES: WeakKeyDictionary[KnownGpu, _Families] = WeakKeyDictionary()


def estimate_plan(call: "DotCall", gpu: KnownGpu) -> Plan:
    shape, architecture = call.geometry, gpu.architecture or ""
    is_conv = isinstance(shape, Conv2d)
    if _is_depthwise(shape):  # PyTorch's own kernel
        return Plan(1, shape.taps, bias="first" if call.bias else None)

    if not find_core(architecture, TF32):
        call = replace(call, tf32=False)  # the flag must change nothing
    bias: BiasPlace | None = None
    if call.bias:
        bias = "rounded" if is_conv and call.dtype != "fp32" else "last"
    nearest = gpu.recorded.get(call) or _nearest(call, gpu)
    picks_tf32 = not _is_matrix_vector(shape)
    if nearest and (call.is_usual or is_conv):
        picks_tf32 = nearest.uses_tf32
    core = find_core(architecture, TF32 if call.dtype == "fp32" else call.format)
    if call.dtype == "fp32" and not (call.tf32 and picks_tf32):
        core = None

    known: Plan | None = nearest.plan if nearest else None
    if known and (known.channels, known.taps) == (shape.channels, shape.taps):
        core = core if known.core or call.dtype == "fp32" else None
        if bool(known.core) == bool(core):
            return replace(known, core=core, bias=(known.bias or bias) if call.bias else None)
    tile = 1
    if core and shape.taps > 1:
        tile = min(_CHANNEL_TILE, math.ceil(shape.channels / core.block) * core.block)
    return Plan(shape.channels, shape.taps, core, channel_tile=tile, bias=bias)


def _nearest(call: "DotCall", gpu: KnownGpu) -> Entry | None:
    if gpu not in _FAMILIES:
        members: dict[tuple[object, ...], list[Any]] = defaultdict(list)
        for each in gpu.recorded:
            if isinstance(each, type(call)):
                members[_family(each)].append(each)
        _FAMILIES[gpu] = {
            family: ([gpu.recorded[each] for each in calls], _columns(calls))
            for family, calls in members.items()
        }
    if _family(call) not in _FAMILIES[gpu]:
        return None
    entries, features = _FAMILIES[gpu][_family(call)]
    gaps = np.abs(features - np.array(_features(call), np.float32)[:, None])
    return entries[int(gaps.sum(axis=0).argmin())]


def _is_depthwise(shape: Geometry) -> bool:
    return type(shape) is Conv2d and shape.groups > 1 and shape.channels == 1


def _is_matrix_vector(shape: Geometry) -> bool:
    return isinstance(shape, Linear) and 1 in shape.output_shape[-2:]


def _family(call: "DotCall") -> tuple[object, ...]:
    """Only calls that agree in all this are alike enough to borrow from."""
    shape = call.geometry
    return shape.op, call.dtype, call.tf32, _is_depthwise(shape), _is_matrix_vector(shape)


def _columns(calls: list["DotCall"]) -> Floats:
    """One call's features in each column, which NumPy sums far faster than short rows."""
    return np.ascontiguousarray(np.array([*map(_features, calls)], np.float32).T)


def _features(call: "DotCall") -> list[float]:
    """A point, such that calls that lie near each other tend to get the same kernel."""
    shape = call.geometry
    output, filters = shape.output_shape, shape.filters
    return [
        3 * math.log2(shape.channels),
        2 * math.log2(shape.taps),
        1.5 * math.log2(filters),
        math.log2(math.prod(output) / filters),
        0.5 * math.log2(output[0]),
        math.log2(shape.groups),
        2.0 * (max(shape.stride) > 1),
        2.0 * (max(shape.dilation) > 1),
        2.0 * (shape.channels % 4 == 0),
        4.0 * (call.layout == "channels_last"),
        0.5 * call.bias,
    ]
