"""How far apart two tensors are, and how far rounding could put them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

import numpy as np
import torch
from msgspec import Meta
from torch import Tensor

from ulpscope.analysis.measures import BINS_PER_DECADE, FP32_LIMIT, ratio
from ulpscope.analysis.verdicts import Precision
from ulpscope.storage import Count

# The distance from 1 to the next number up.
STEPS: dict[Precision, float] = {
    "fp64": 2.0**-52,
    "fp32": 2.0**-23,
    "tf32": 2.0**-10,
    "fp16": 2.0**-10,
    "bf16": 2.0**-7,
}
# A layer may multiply the gap that reaches it by this much. Attention comes nearest.
AMPLIFICATION = 8
_SAMPLE = 2**16
_FARTHEST_BIN = 20 * BINS_PER_DECADE
_MASK = 9_900  # the smallest in common use is -10,000, which BF16 stores as -9,984


def precision_of(dtype: torch.dtype) -> Precision:
    """Integers are exact, so they count as the finest format."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return "fp64"
    step = torch.finfo(dtype).eps
    return next((name for name in ("fp64", "fp32", "fp16") if step <= STEPS[name]), "bf16")


def coarsest(precisions: Iterable[Precision]) -> Precision:
    return max(precisions, key=list(STEPS).index, default="fp64")


def is_reduced(precision: Precision) -> bool:
    return STEPS[precision] > STEPS["fp32"]


def own_rounding(precision: Precision) -> float:
    """The relative gap that one layer may open, from identical inputs.

    A long sum costs many steps of the format that it adds in. Narrow formats add in float32.
    """
    return STEPS[precision] * (4 if is_reduced(precision) else FP32_LIMIT / STEPS["fp32"])


def without_masks(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Both, with zeros where both hold a mask.

    A mask is often `torch.finfo(dtype).min`, so its value depends on the dtype and means nothing.
    """
    if not all(x.is_floating_point() and x.numel() and x.element_size() > 1 for x in (a, b)):
        return a, b
    if any(float(low) > -_MASK and float(high) < _MASK for low, high in map(torch.aminmax, (a, b))):
        return a, b
    masked = (a.abs() >= _MASK) & (b.abs() >= _MASK) & ((a < 0) == (b < 0))
    # A mask such as -1e9 is the same on both sides, and would drown the other values.
    fixed = (a == b) & (a == a.min()) & (a < 0)
    masked &= _is_at_limit(a) | _is_at_limit(b) | fixed
    return a.masked_fill(masked, 0), b.masked_fill(masked, 0)


def _is_at_limit(values: Tensor) -> Tensor:
    # Real values come near float16's limit, but not within a thousandth of the others'.
    largest = torch.finfo(values.dtype).max
    return values.isfinite() & (values.abs() >= largest * (0.99 if largest < 1e5 else 1e-3))


@dataclass(frozen=True)
class Spread:
    """A histogram of the elements' gaps, as shares of the tensor's typical size."""

    # The first bin starts at 10 ** (lowest / BINS_PER_DECADE).
    lowest: Annotated[int, Meta(ge=-_FARTHEST_BIN, le=_FARTHEST_BIN)] = 0
    counts: Annotated[tuple[Count, ...], Meta(max_length=2 * _FARTHEST_BIN + 1)] = ()
    equal: Count = 0
    non_finite: Count = 0


@dataclass(frozen=True)
class TensorGap:
    size: float  # the root mean square of the larger side
    relative: float  # the relative L2 gap
    # The gap as later layers may feel it. A norm removes offsets and evens out sizes, so here each
    # element's gap is set against its own distance from its row's mean.
    felt: float
    offset: float  # how many times larger the values are than those distances
    differing: int
    total: int
    clashes: int  # places where only one side is finite, or where NaN meets infinity
    is_whole: bool
    spread: Spread


def measure(a: Tensor, b: Tensor) -> TensorGap:
    is_whole = not (a.is_floating_point() or b.is_floating_point())
    if is_whole:
        differing = int((a != b).sum()) if a.dtype == b.dtype else int((a.long() != b.long()).sum())
        gap, spread = float(differing > 0), Spread(equal=a.numel() - differing)
        return TensorGap(1, gap, gap, 1, differing, a.numel(), 0, True, spread)
    first, second = (x.double() for x in without_masks(a, b))
    clashes = 0
    if not (first.sum() + second.sum()).isfinite():
        finite = first.isfinite() & second.isfinite()
        clashes = int((~finite & (first != second) & ~(first.isnan() & second.isnan())).sum())
        first, second = first.where(finite, 0), second.where(finite, 0)
    gaps, root = first - second, math.sqrt(first.numel())
    length = max(float(first.norm()), float(second.norm()))
    differing = int(gaps.count_nonzero())
    relative = math.inf if clashes else ratio(float(gaps.norm()), length)
    if math.isnan(relative):  # the squares overflowed float64
        relative = ratio(float(gaps.abs().max()), float(first.abs().maximum(second.abs()).max()))
    felt, offset = _felt(first, gaps)
    return TensorGap(
        size=length / root,
        relative=relative,
        felt=max(relative, felt),
        offset=offset,
        differing=differing + clashes,
        total=first.numel(),
        clashes=clashes,
        is_whole=False,
        spread=_spread(gaps, length / root, differing, clashes),
    )


def _felt(values: Tensor, gaps: Tensor) -> tuple[float, float]:
    # An image's row is one channel's whole plane.
    width = math.prod(values.shape[2:] if values.ndim > 3 else values.shape[-1:])
    width = width if width > 2 else values.numel()
    rows = slice(None, None, values.numel() // _SAMPLE | 1)
    values, gaps = values.reshape(-1, width)[rows], gaps.reshape(-1, width)[rows]
    distances = (values - values.mean(1, keepdim=True)).square()
    # A constant row leaves only the rounding of its mean.
    varying = distances[distances > values.square() * 1e-24]
    if not len(varying):
        return 0.0, 1.0
    yardstick = distances + varying.median()
    felt, offset = (float((x.square() / yardstick).mean().sqrt()) for x in (gaps, values))
    return (min(felt, 2.0), max(offset, 1.0)) if math.isfinite(felt + offset) else (0.0, 1.0)


def _spread(gaps: Tensor, size: float, differing: int, clashes: int) -> Spread:
    equal = max(gaps.numel() - differing - clashes, 0)
    if not differing or not 0 < size < math.inf:
        return Spread(equal=equal, non_finite=clashes)
    counts = np.zeros(2 * _FARTHEST_BIN + 1, np.int64)
    for part in torch.split(gaps.reshape(-1), _SAMPLE):  # in parts, to bound the memory
        sizes = np.abs(part.numpy())
        bins = np.floor((np.log10(sizes[sizes > 0]) - math.log10(size)) * BINS_PER_DECADE)
        bins = bins.clip(-_FARTHEST_BIN, _FARTHEST_BIN).astype(np.int64) + _FARTHEST_BIN
        counts += np.bincount(bins, minlength=len(counts))
    lowest = int(np.flatnonzero(counts)[0]) - _FARTHEST_BIN
    return Spread(lowest, tuple(np.trim_zeros(counts).tolist()), equal, clashes)


def without_worst(a: Tensor, b: Tensor, count: int) -> float:
    """The relative L2 gap, leaving out the `count` elements that differ most."""
    first, second = (x.double().nan_to_num(0, 0, 0) for x in without_masks(a, b))
    squares = (first - second).square().numpy().ravel()
    kept = squares.size - count
    rest = float(np.partition(squares, kept)[:kept].sum()) if 0 < kept < squares.size else 0.0
    return ratio(math.sqrt(rest), max(float(first.norm()), float(second.norm())))
