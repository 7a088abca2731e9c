"""Arrays as the emulator reads them: flat memory, and offsets into it."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from ulpscope.arithmetic.formats import Floats
from ulpscope.arithmetic.panels import Operand
from ulpscope.arithmetic.schedule import Indices

_LARGEST_KEPT_GRID = 1 << 16
_NO_VALUES = np.zeros(0, np.float32)


def matrices(stack: NDArray[Any]) -> Operand:
    """With no copy, whatever the strides. NumPy has no bfloat16, so int16 holds its bits."""
    if not (stack.flags.writeable and stack.flags.aligned) or min(stack.strides) < 0:
        stack = stack.copy()
    steps = [stride // stack.itemsize for stride in stack.strides]
    axes = list(zip(stack.shape, steps, strict=True))
    if stack.flags.forc:
        flat = stack.ravel("K")
    else:
        extent = 1 + sum((length - 1) * step for length, step in axes)
        flat = as_strided(stack, (extent,), (stack.itemsize,))
    groups, lines, terms = map(grid, axes)
    if stack.itemsize == 2:
        return Operand(
            _NO_VALUES, groups, lines, terms, flat.view(np.int16), flat.dtype == np.int16
        )
    return Operand(flattened(flat), groups, lines, terms)


def flattened(array: Floats) -> Floats:
    if array.dtype == np.float32 and array.flags.carray:
        return array.ravel()
    # Numba would compile everything a second time for a read-only array.
    return np.require(array, np.float32, ("C", "W", "A")).ravel()


def grid(*axes: tuple[int, int]) -> Indices:
    """The offsets of a grid, given each axis's length and stride. Leave them unchanged."""
    is_small = math.prod([length for length, _ in axes]) <= _LARGEST_KEPT_GRID
    return (_offsets if is_small else _offsets.__wrapped__)(axes)


@lru_cache(maxsize=128)
def _offsets(axes: tuple[tuple[int, int], ...]) -> Indices:
    offsets = np.arange(axes[0][0], dtype=np.int64)
    offsets *= axes[0][1]
    for length, stride in axes[1:]:
        offsets = (offsets[:, None] + np.arange(length) * stride).ravel()
    return offsets
