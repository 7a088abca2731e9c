"""The same values in other places, or with other signs. Rounding never does that."""

import math
from collections.abc import Iterator
from itertools import combinations, permutations

import numpy as np
from numpy.typing import NDArray

from ulpscope.analysis.compare.gaps import FEW, Gaps, apart
from ulpscope.analysis.compare.judgement import Pattern

# Undoing a rearrangement must leave no more than this part of the gap. The rest may be rounding.
_REMAINDER = 1 / 16
_LONGEST_SHIFT = 3
_PROBES = 4096


def rearrangement(gaps: Gaps) -> Pattern | None:
    if gaps.gap.size < 2:
        return None
    return _transposed(gaps) or _shifted(gaps) or _flipped_signs(gaps)


def _probes(gaps: Gaps) -> tuple[NDArray[np.intp], float]:
    """Some flat indices, and the gap that may remain at them on average."""
    index = gaps.sample.index[:: max(1, len(gaps.sample) // _PROBES)]
    return index, _REMAINDER * float(gaps.gap[index].mean())


def _transposed(gaps: Gaps) -> Pattern | None:
    index, allowed = _probes(gaps)
    for shape, order, sentence in _layouts(gaps.shape):
        for x, y in ((gaps.a, gaps.b), (gaps.b, gaps.a)):
            if apart(x.reshape(shape).transpose(order).flat[index], y[index]).mean() < allowed:
                return Pattern("transposed", sentence)
    return None


def _layouts(shape: tuple[int, ...]) -> Iterator[tuple[tuple[int, ...], list[int], str]]:
    axes = range(len(shape))
    for first, second in combinations(axes, 2):
        if shape[first] == shape[second] > 1:
            order = list(axes)
            order[first], order[second] = second, first
            yield (
                shape,
                order,
                f"One side is the other with dimensions {first} and {second} swapped.",
            )
    sentence = "One side is the other transposed and then reshaped, as if its strides were ignored."
    for each in list(permutations(axes))[1:] if len(shape) <= 4 else ():
        yield shape, list(each), sentence


def _shifted(gaps: Gaps) -> Pattern | None:
    index, _ = _probes(gaps)
    for axis, at in enumerate(np.unravel_index(index, gaps.shape)):
        stride = math.prod(gaps.shape[axis + 1 :])
        for shift in range(1, min(_LONGEST_SHIFT, gaps.shape[axis] // 3) + 1):
            inside = index[at + shift < gaps.shape[axis]]
            if min(len(np.unique(side[inside])) for side in (gaps.a, gaps.b)) < 3:
                continue
            for x, y in ((gaps.a, gaps.b), (gaps.b, gaps.a)):
                left = apart(x[inside + shift * stride], y[inside]).mean()
                if left < _REMAINDER * gaps.gap[inside].mean():
                    sentence = f"One side is the other moved by {shift} along dimension {axis}."
                    return Pattern("shifted", sentence)
    return None


def _flipped_signs(gaps: Gaps) -> Pattern | None:
    index, allowed = _probes(gaps)
    if not apart(np.abs(gaps.a[index]), np.abs(gaps.b[index])).mean() < allowed:
        return None
    why = "An eigenvector, SVD or QR routine may choose such signs freely."
    if apart(gaps.a[index], -gaps.b[index]).mean() < allowed:
        return Pattern("flipped-signs", f"One side is the other with every sign flipped. {why}")
    a, b = gaps.a.reshape(gaps.shape), gaps.b.reshape(gaps.shape)
    for axis, lines in ((-2, "columns"), (-1, "rows")) if a.ndim > 1 else ():
        signs = np.sign((np.sign(a) * b).sum(axis, np.float64, keepdims=True)).astype(a.dtype)
        if a.shape[axis] > 1 and apart(a * signs, b).mean() < _REMAINDER * gaps.gap.mean():
            sentence = f"The sides are equal but for the signs of whole {lines}. {why}"
            return Pattern("flipped-signs", sentence)
    return None


def permutation(gaps: Gaps) -> Pattern | None:
    """Whether sorting closes the gap: along one dimension, or over the whole tensor."""
    total = float(gaps.gap.sum())
    drift = abs(float(np.subtract(gaps.a, gaps.b, dtype=np.float64).sum()))
    ways = [(gaps.shape, axis, f" along dimension {axis}") for axis in range(len(gaps.shape))]
    for shape, axis, where in [*(ways if len(ways) > 1 else ()), ((gaps.gap.size,), 0, "")]:
        # Sorting brings n unrelated values about sqrt(n) times closer, so it must do far better.
        allowed = total / max(FEW * math.sqrt(shape[axis]), 1 / _REMAINDER)
        if shape[axis] < 2 or not drift < allowed:
            continue
        a, b = gaps.a.reshape(shape), gaps.b.reshape(shape)
        # This test is cheap, and must also hold.
        if not np.abs(np.subtract(a, b, dtype=np.float64).sum(axis)).sum() < allowed:
            continue
        if apart(np.sort(a, axis), np.sort(b, axis)).sum() < allowed:
            return Pattern("permuted", f"The sides hold the same values in another order{where}.")
    return None
