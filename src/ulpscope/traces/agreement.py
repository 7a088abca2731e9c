"""Whether an operation that is left to the CPU gives what a GPU would.

Only those listed here are taken to agree. As everywhere, all NaNs count as equal.
"""

from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor

from ulpscope.torch_internals import is_composite
from ulpscope.traces.residence import is_on_gpu
from ulpscope.traces.writes import has_plain_storage

Finding = Literal["same", "may differ", "atomics"]
_COPY = torch.ops.aten.copy_.default


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These make or move values, and are not worth an event.
_PLUMBING = names("""
    empty empty_like empty_strided new_empty new_empty_strided zeros zeros_like new_zeros ones
    ones_like new_ones full full_like new_full scalar_tensor clone copy fill zero cat stack
    _unsafe_view constant_pad_nd unsafe_split unsafe_split_with_sizes lift_fresh lift_fresh_copy
    resize set _local_scalar_dense squeeze unsqueeze transpose t as_strided detach _foreach_zero
""")
# These pick values, or change them in a way that has one right answer.
_SELECTIONS = names("""
    _to_copy abs neg sign sgn copysign relu hardtanh clamp clamp_min clamp_max floor ceil
    trunc maximum minimum max min amax amin aminmax where masked_fill masked_select masked_scatter
    tril triu eye flip roll repeat embedding index index_select index_fill gather take nan_to_num
    max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d pixel_shuffle im2col
    pixel_unshuffle channel_shuffle reflection_pad1d reflection_pad2d replication_pad1d
    replication_pad2d upsample_nearest1d upsample_nearest2d threshold_backward
    hardtanh_backward select_backward slice_backward slice_scatter select_scatter
""")
# These ask something of floats, and answer with booleans or integers.
_QUESTIONS = names("""
    eq ne lt le gt ge isnan isinf isposinf isneginf signbit isin logical_and logical_or logical_xor
    logical_not any all argmax argmin nonzero nonzero_static count_nonzero bucketize searchsorted
""")
# Even from integers to integers, these compute in floating point.
_ROUNDED_INSIDE = names("linspace logspace")
# IEEE 754 fixes the result of one addition, multiplication or division.
_ARITHMETIC = names("add sub rsub mul div reciprocal")
# A GPU's threads add into one place in whatever order they arrive.
_ATOMICS = names("""
    index_add index_reduce scatter_add scatter_reduce bincount histc put _embedding_bag_backward
    upsample_bilinear2d_backward upsample_bicubic2d_backward upsample_linear1d_backward
    upsample_trilinear3d_backward grid_sampler_2d_backward grid_sampler_3d_backward
    reflection_pad1d_backward reflection_pad2d_backward replication_pad1d_backward
    replication_pad2d_backward _adaptive_avg_pool2d_backward adaptive_max_pool2d_backward
    avg_pool3d_backward max_pool3d_with_indices_backward _ctc_loss_backward nll_loss2d_forward
""")
# Among equal values, or writes to one place, a GPU may choose another. That holds for integers too.
_TIES = names("topk sort kthvalue mode median scatter index_put index_copy put")
# To a GPU, −0 is less than +0. To a CPU they are equal, and either may be picked.
_EXTREMES = names("maximum minimum max min amax amin aminmax clamp clamp_min clamp_max hardtanh")


@cache
def only_moves_values(operation: Any) -> bool:
    is_moving = operation.is_view or plain_name(operation) in _PLUMBING
    # A composite one, such as `to` or `reshape`, may turn out to be more than a view.
    return (is_moving or operation.namespace == "profiler") and not is_composite(operation)


def only_picks_values(name: str) -> bool:
    return name in _SELECTIONS or (name in _TIES and name not in ("index_put", "put"))


def uses_atomics(name: str) -> bool:
    return name in _ATOMICS


def cuts_at_zero(operation: Any, args: Any) -> bool:
    """Whether it is a ReLU of some kind, which on a GPU turns −0 into +0."""
    name = plain_name(operation)
    if name in ("clamp", "clamp_min", "hardtanh") and len(args) > 1:
        return not isinstance(args[1], Tensor) and args[1] == 0
    return name == "relu"


def has_second_step(args: Any, kwargs: Any) -> bool:
    """Whether an addition also scales by `alpha`, or a division also rounds to a whole number."""
    alpha = args[2] if len(args) > 2 else kwargs.get("alpha", 1)
    return bool(alpha != 1 or kwargs.get("rounding_mode"))


def judge(operation: Any, args: Any, kwargs: Any, output: Any) -> Finding | None:
    """None if the operation is not worth noting: it only moves values, or works on integers."""
    name = plain_name(operation)
    if operation.is_view or name in _PLUMBING:
        return None
    if is_random(operation):
        return "may differ"
    first = output[0] if isinstance(output, tuple | list) and output else output
    if first is None and args and isinstance(args[0], list | tuple) and args[0]:
        first = args[0][0]  # one that writes to a list of tensors returns nothing
    if first is None and isinstance(output, tuple | list):  # a gradient that was not wanted
        first = next((each for each in output if each is not None), None)
    if operation.namespace not in ("aten", "prim", "profiler"):
        return "may differ"  # even integers, such as the boxes that an extension picks by a score
    if not isinstance(first, Tensor):
        return None
    is_rounded = _is_rounded(first)
    if is_rounded and (name in _ATOMICS or (name == "scatter" and "reduce" in kwargs)):
        return "atomics"
    if name in _TIES and not _has_no_ties(name, args, kwargs):
        return "may differ"
    if not is_rounded:
        return None if _has_one_integer_answer(name, args, first) else "may differ"
    if name in _EXTREMES and not cuts_at_zero(operation, args) and _picks_a_zero(args, first):
        return "may differ"
    is_same = (
        (name in _SELECTIONS and _selects_alike(name, args))
        or name in _TIES
        or (name in _ARITHMETIC and _rounds_once(name, args, kwargs, first))
        or (name == "round" and not kwargs.get("decimals"))
        or (name == "arange" and _holds_exactly(first.dtype, args))
    )
    return "same" if is_same else "may differ"


def overflows_in_a_copy(operation: Any, args: Any) -> bool:
    """Whether it is a `copy_` of floats that the target's integers can't hold."""
    return operation is _COPY and not _is_rounded(args[0]) and not _fits(args[1], args[0].dtype)


def _is_rounded(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.is_floating_point() or value.is_complex()
    return isinstance(value, float) and not value.is_integer()


def _has_one_integer_answer(name: str, args: Any, output: Tensor) -> bool:
    if name == "_to_copy":
        return _fits(args[0], output.dtype)
    if name in _QUESTIONS or name in _SELECTIONS or name in _TIES:
        return True
    return name not in _ROUNDED_INSIDE and not any(map(_is_rounded, args))


def _fits(values: Any, integers: torch.dtype) -> bool:
    """For NaN and for a float that is out of range, each device gives an integer of its own."""
    if integers == torch.bool or not _is_rounded(values):
        return True
    if not (isinstance(values, Tensor) and _is_readable(values)):
        return False
    limits, whole = torch.iinfo(integers), values.real.double().trunc()
    return bool(((whole >= float(limits.min)) & (whole < float(limits.max + 1))).all())


def _holds_exactly(dtype: torch.dtype, numbers: Any) -> bool:
    """Whether they are whole numbers, and the dtype also has all those that are smaller."""
    largest = min(2 / torch.finfo(dtype).eps, 2**24)
    return all(x % 1 == 0 and abs(x) <= largest for x in numbers)


def _selects_alike(name: str, args: Any) -> bool:
    """False for the few cases in which an H100 was seen to pick other values than a CPU."""
    if name in ("abs", "neg", "sgn"):
        return not args[0].is_complex()
    if name in ("threshold_backward", "hardtanh_backward"):
        # Only a GPU rounds the limit to half precision. For hardtanh, they also disagree on NaN.
        is_rounded = args[1].itemsize < 4 and not _holds_exactly(args[1].dtype, args[2:])
        return not (is_rounded or (name == "hardtanh_backward" and _may_hold_nan(args[1])))
    if name == "upsample_nearest2d":
        # If a size comes out exactly doubled, a CPU takes the scale for 2, whatever it was.
        axes = zip(args[0].shape[2:], args[1], args[2:], strict=False)
        return all(new != 2 * old or scale in (None, 2) for old, new, scale in axes)
    return True


def _may_hold_nan(values: Tensor) -> bool:
    return not _is_readable(values) or bool(values.isnan().any())


def _is_readable(values: Tensor) -> bool:
    return values.is_cpu and has_plain_storage(values)


@cache
def plain_name(operation: Any) -> str:
    """The name that an operation shares with its in-place form."""
    return str(operation.overloadpacket.__name__).removesuffix("_")


@cache
def is_random(operation: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in operation.tags


def uses_default_generator(operation: Any, args: Any, kwargs: Any) -> bool:
    values = (*args, *kwargs.values())
    return is_random(operation) and not any(isinstance(x, torch.Generator) for x in values)


def _has_no_ties(name: str, args: Any, kwargs: Any) -> bool:
    if name == "index_put":
        by_mask = all(index is None or index.dtype == torch.bool for index in args[1])
        return by_mask or (args[2].numel() == 1 and not any(args[3:]))
    if name == "scatter":
        return not isinstance(args[3], Tensor)
    if name not in ("sort", "topk") or kwargs.get("stable"):
        return name == "sort" and not _may_hold_nan(args[0])  # a GPU sorts NaNs by their sign
    values = args[0]
    if not (_is_readable(values) and values.ndim):
        return False
    if name == "sort":
        axis = kwargs.get("dim", args[1] if len(args) > 1 else -1)
        return _all_differ(values.sort(axis).values, axis)
    return _best_all_differ(*args)


def _best_all_differ(
    values: Tensor, count: int, axis: int = -1, is_largest: bool = True, is_sorted: bool = True
) -> bool:
    """Whether the values that `topk` picks differ from each other, and from the runner-up."""
    best = values.topk(min(count + 1, values.shape[axis]), axis, is_largest).values
    return is_sorted and _all_differ(best, axis)


def _all_differ(ordered: Tensor, axis: int) -> bool:
    lines = ordered.movedim(axis, -1)
    return bool(((lines[..., 1:] != lines[..., :-1]).all()) and not lines.isnan().any())


def _picks_a_zero(args: Any, output: Tensor) -> bool:
    """Whether a zero came out, and a −0 went in."""
    if not _is_readable(output):
        return False
    inputs = (x for x in args if isinstance(x, Tensor))
    return not output.all() and any(((x == 0) & x.signbit()).any() for x in inputs)


def _rounds_once(name: str, args: Any, kwargs: Any, output: Tensor) -> bool:
    if output.is_complex() or has_second_step(args, kwargs):
        return False
    # A GPU multiplies by a number's reciprocal, and does not round a number to half precision.
    if name == "div" and not is_on_gpu(args[1]):
        return False
    if output.itemsize < 4:
        return all(getattr(x, "dtype", None) == output.dtype for x in args[:2])
    return True
