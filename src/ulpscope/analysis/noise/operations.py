"""How each of PyTorch's low-level operations rounds, as far as disturbing it needs to know."""

import math
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor

from ulpscope.analysis.limits import LONGEST_PART, LONGEST_RUN, SWEEPS
from ulpscope.traces import agreement

# exact: it picks, moves or draws values. one-step: each result is within a step or two of exact.
# product: sums of products, in which a GPU may use tensor cores. compound: any other.
Kind = Literal["exact", "one-step", "product", "compound"]

_ONE_STEP = agreement.names("""
    add sub rsub mul div reciprocal sqrt rsqrt pow exp exp2 expm1 log log2 log10 log1p sin cos tan
    sinh cosh tanh sigmoid erf silu leaky_relu leaky_relu_backward
""")
# These compare or pick values, and round nothing. If they were moved, even `x == x` would be false.
_EXACT = agreement.names("""
    eq ne lt le gt ge equal isin bucketize searchsorted cummax cummin round
    max_pool2d_with_indices_backward
""")
# These jump at whole numbers. Like a cast to an integer, they round nothing themselves.
TO_WHOLE = frozenset(("floor", "ceil", "trunc"))
# Among equal values, a GPU may choose another.
WITH_TIES = agreement.names("topk sort kthvalue mode median")
# A gradient jumps here, if rounding moves an input over a threshold or past a rival.
# So does a distance near zero: its square is a rounding error, which is cut off at zero.
WITH_JUMPS = agreement.names("""
    threshold_backward leaky_relu_backward hardtanh_backward max_pool2d_with_indices_backward
    _euclidean_dist
""")
# The position of the first of the factors, and their number.
_FACTORS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "vdot", "convolution"), (0, 2)),
    **dict.fromkeys(("addmm", "addmv", "addbmm", "baddbmm", "_addmm_activation"), (1, 2)),
    **dict.fromkeys(("convolution_backward", "_trilinear", "mkldnn_rnn_layer"), (0, 3)),
    "mkldnn_rnn_layer_backward": (0, 3),
}
# Half-precision products add in float32 on a GPU, and many CPUs' own kernels are very slow.
ADDED_IN_FLOAT32 = agreement.names("mm bmm addmm baddbmm convolution convolution_backward")
# Their kernels call a matmul, which may use TF32.
WITH_A_MATMUL_INSIDE = agreement.names("affine_grid_generator")
_RUNNING = agreement.names("cumsum cumprod logcumsumexp")
_SUMS = agreement.names("sum nansum mean prod linalg_vector_norm")


@cache
def name_of(operation: Any) -> str:
    return agreement.plain_name(operation).removeprefix("_foreach_")


@cache
def kind_of(operation: Any) -> Kind:
    name = name_of(operation)
    if agreement.only_moves_values(operation):
        return "exact"
    if operation.namespace != "aten":
        return "compound"
    if name in _FACTORS or "scaled_dot_product" in name:
        return "product"
    if name in _ONE_STEP:
        return "one-step"
    if agreement.only_picks_values(name) or name in _EXACT:
        return "exact"
    return "exact" if agreement.is_random(operation) else "compound"


def factors_of(operation: Any) -> range:
    """The positions of a product's factors."""
    first, count = _FACTORS.get(name_of(operation), (0, 3))
    return range(first, first + count)


def terms_of(operation: Any, args: Any) -> int:
    """About how many terms a device may add in a row, for one element of the result."""
    name = name_of(operation)
    if kind_of(operation) == "product":
        a, b, *others = (args[at] for at in factors_of(operation))
        if name == "convolution":
            return int(b[0].numel())
        if name == "convolution_backward":
            return int(max(others[0][:, 0].numel(), min(a[:, 0].numel(), LONGEST_PART)))
        return int(max(a.shape[-1], b.shape[-2] if "scaled_dot_product" in name else 1))
    first = args[0] if args else None
    if not isinstance(first, Tensor) or not first.ndim or torch.Tag.pointwise in operation.tags:
        return 1
    if name in _RUNNING:
        return int(first.shape[args[1]])
    if agreement.uses_atomics(name) or name in ("index_put", "embedding_dense_backward"):
        # Atomic adds arrive one by one.
        most = max(x.numel() for x in args if isinstance(x, Tensor))
        return max(math.ceil(most / max(first.numel(), 1)), LONGEST_RUN)
    if "eig" in name or "svd" in name:
        # A GPU rotates each column with every other, in many sweeps, and those errors lean one way.
        return int(SWEEPS * max(first.shape[-2:]) ** 2)
    if "linalg" in name and "norm" not in name:
        return int(first.shape[-1])
    return min(first.numel(), LONGEST_RUN) if name in _SUMS or "fft" in name else 1


def length_of_sum(operation: Any, args: Any, result: Tensor) -> int:
    """The most terms that a reduction or a running total has for one element. Else it is 0."""
    if name_of(operation) in _RUNNING:
        return terms_of(operation, args)
    is_reduction = name_of(operation) in _SUMS or name_of(operation) in ("var", "std")
    return args[0].numel() // result.numel() if is_reduction and isinstance(args[0], Tensor) else 0


def takes_only_a_shape(operation: Any) -> bool:
    return name_of(operation).endswith("_like") or name_of(operation).startswith("new_")
