"""A plan for a call that was never recorded, drawn from the most similar one that was."""

import math
from collections import defaultdict
from dataclasses import replace
from functools import cached_property

import numpy as np

from ulpscope.arithmetic.architectures import find_core
from ulpscope.arithmetic.formats import TF32, Floats
from ulpscope.arithmetic.geometry import Geometry
from ulpscope.arithmetic.plans import BiasPlace, Plan, Split
from ulpscope.devices.calls import Call
from ulpscope.devices.recording import Entry, Recording

_CHANNEL_TILE = 32  # the commonest in cuDNN's tensor-core kernels
_SUM_LANES = (Split(1, 4),)  # PyTorch's reduction keeps four totals in each thread


class Estimator:
    def __init__(self, recording: Recording, architecture: str | None) -> None:
        self._recording, self._architecture = recording, architecture

    def plan(self, call: Call) -> Plan:
        shape = call.geometry
        if shape.op == "sum":
            return Plan(shape.channels, splits=_SUM_LANES)
        if _is_depthwise(shape):  # PyTorch's own kernel
            return Plan(1, shape.taps, bias="first" if call.bias else None)

        if not find_core(self._architecture or "", TF32):
            call = replace(call, tf32=False)  # the flag must change nothing
        bias: BiasPlace | None = None
        if call.bias:
            bias = "rounded" if shape.is_conv and call.dtype != "fp32" else "last"
        nearest = self._recording.calls.get(call) or self._nearest(call)
        format = TF32 if call.dtype == "fp32" else call.format
        core = find_core(self._architecture or "", format)
        if call.dtype == "fp32" and not (call.tf32 and self._chooses_tf32(call, nearest)):
            core = None

        known = nearest.plan if nearest else None
        if known and (known.channels, known.taps) == (shape.channels, shape.taps):
            core = core if known.core or call.dtype == "fp32" else None
            if bool(known.core) == bool(core):
                return replace(known, core=core, bias=(known.bias or bias) if call.bias else None)
        tile = 1
        if core and shape.taps > 1:
            tile = min(_CHANNEL_TILE, math.ceil(shape.channels / core.block) * core.block)
        return Plan(shape.channels, shape.taps, core, channel_tile=tile, bias=bias)

    def _chooses_tf32(self, call: Call, nearest: Entry | None) -> bool:
        if call.layout == "other" and not call.geometry.is_conv:
            return not _is_matrix_vector(call.geometry)
        return nearest.uses_tf32 if nearest else not _is_matrix_vector(call.geometry)

    def _nearest(self, call: Call) -> Entry | None:
        if _family(call) not in self._families:
            return None
        entries, features = self._families[_family(call)]
        gaps = np.abs(features - np.array(_features(call), np.float32)[:, None])
        return entries[int(gaps.sum(axis=0).argmin())]

    @cached_property
    def _families(self) -> dict[tuple[object, ...], tuple[list[Entry], Floats]]:
        members = defaultdict(list)
        for call in self._recording.calls:
            members[_family(call)].append(call)
        return {
            family: ([self._recording.calls[c] for c in calls], _columns(calls))
            for family, calls in members.items()
        }


def _is_depthwise(shape: Geometry) -> bool:
    return shape.op == "conv2d" and shape.groups > 1 and shape.channels == 1


def _is_matrix_vector(shape: Geometry) -> bool:
    return not shape.is_conv and 1 in shape.output_shape[-2:]


def _family(call: Call) -> tuple[object, ...]:
    """Only calls that agree in all this are alike enough to borrow from."""
    shape = call.geometry
    return shape.op, call.dtype, call.tf32, _is_depthwise(shape), _is_matrix_vector(shape)


def _columns(calls: list[Call]) -> Floats:
    """One call's features in each column, which NumPy sums far faster than short rows."""
    return np.ascontiguousarray(np.array([*map(_features, calls)], np.float32).T)


def _features(call: Call) -> list[float]:
    """A point, such that calls that lie near each other tend to get the same kernel."""
    shape = call.geometry
    output = shape.output_shape
    filters = output[1] if shape.is_conv else output[-1]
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
