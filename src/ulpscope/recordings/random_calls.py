"""Random calls of the sizes that real networks make, to find which kernels a GPU has."""

import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

import numpy as np

from ulpscope.ops.dot.call import DotCall, Layout
from ulpscope.ops.dot.geometry import Conv2d, Geometry, Linear

T = TypeVar("T")

_PRECISIONS = [("fp32", True)] * 2 + [("fp32", False)] * 2 + [("fp16", False), ("bf16", False)]
_MOST_WORK = 300_000_000  # multiply-adds
_MOST_ELEMENTS = 2_000_000


def random_calls(seed: int) -> Iterator[DotCall]:
    """Linear and conv2d calls by turns, without end."""
    generator = np.random.default_rng(seed)
    while True:
        for draw in (_linear, _conv):
            call = draw(generator)
            while not _is_affordable(call.geometry):
                call = draw(generator)
            yield call


def _is_affordable(shape: Geometry) -> bool:
    if shape.fault():
        return False
    largest = max(map(math.prod, (shape.input_shape, shape.weight_shape, shape.output_shape)))
    return shape.multiply_adds <= _MOST_WORK and largest <= _MOST_ELEMENTS


def _pick(generator: np.random.Generator, options: Sequence[T]) -> T:
    return options[int(generator.integers(len(options)))]


def _size(generator: np.random.Generator, low: int, high: int) -> int:
    """Even on a log scale. A third are powers of two, and a third multiples of eight."""
    size = 2 ** generator.uniform(math.log2(low), math.log2(high))
    eights = round(size / 8) * 8 or round(size)
    return int(_pick(generator, [2 ** round(math.log2(size)), eights, round(size)]))


def _linear(generator: np.random.Generator) -> DotCall:
    m, k, n = _size(generator, 1, 2048), _size(generator, 8, 2048), _size(generator, 8, 2048)
    dtype, tf32 = _pick(generator, _PRECISIONS)
    return DotCall(Linear((m, k), (n, k)), dtype, tf32, _pick(generator, [False, True]))


def _conv(generator: np.random.Generator) -> DotCall:
    channels, filters = _size(generator, 1, 256), _size(generator, 4, 256)
    groups = _pick(generator, [1] * 7 + [2, 4, channels])
    if groups == channels > 1:
        filters = channels
    channels, filters = (math.ceil(count / groups) * groups for count in (channels, filters))
    kernel, size = _pick(generator, [1, 1, 3, 3, 3, 5, 7]), _size(generator, 4, 64)
    stride, dilation = _pick(generator, [1, 1, 2]), _pick(generator, [1] * 4 + [2])
    padding = _pick(generator, [0, kernel // 2, kernel // 2]) * dilation
    geometry = Conv2d(
        (_size(generator, 1, 64), channels, size, size),
        (filters, channels // groups, kernel, kernel),
        (stride, stride),
        (padding, padding),
        (dilation, dilation),
        groups,
    )
    dtype, tf32 = _pick(generator, _PRECISIONS)
    layout: Layout = _pick(generator, ["", "", "", "channels_last"])
    return DotCall(geometry, dtype, tf32, _pick(generator, [False, True]), layout)
