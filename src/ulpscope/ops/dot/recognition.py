"""Recognise matrix products and convolutions among PyTorch's low-level operations."""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from ulpscope.ops.dot.call import DotCall, DotOperands, Layout
from ulpscope.ops.dot.geometry import Bmm, Conv2d, Conv3d, ConvTranspose2d, ConvTranspose3d, Linear
from ulpscope.ops.dot.recurrent import IN_RECURRENT_LAYER
from ulpscope.ops.tensors import (
    Shape,
    are_aligned,
    broadcasts_to,
    is_channels_last,
    kernels_may_differ,
    shared_dtype,
)
from ulpscope.traces.calls import Match
from ulpscope.traces.capture import Reader
from ulpscope.traces.flags import tf32_allowed

aten = torch.ops.aten
# By the tensors' rank, and whether the convolution is transposed.
CONVOLUTIONS = {
    (kind.rank, kind.is_transposed): kind
    for kind in (Conv2d, ConvTranspose2d, Conv3d, ConvTranspose3d)
}
_known_call = lru_cache(maxsize=256)(DotCall)  # a network makes the same few over and over


def _product(
    kind: type[Linear], left: Tensor, right: Tensor, bias: Tensor | None, vector: Layout = ""
) -> Match | None:
    """`vector` names the operation, if it took a vector that has been made a matrix here."""
    dtype = shared_dtype(left, right, bias)
    if not dtype or (left.ndim, right.ndim) != (kind.rank, kind.rank):
        return None
    if kind is Linear:
        left, right = _as_passed_on(left), _as_passed_on(right)
    weight = right.mT
    geometry = kind.of(left.shape, weight.shape)
    (*batch, _, terms), (*other_batch, _, other_terms) = geometry.input_shape, geometry.weight_shape
    if (batch, terms) != (other_batch, other_terms):
        return None
    if bias is not None and not broadcasts_to(bias, geometry.output_shape):
        return None
    operands, layout = DotOperands(left, weight, bias), _matrix_layout(left, weight)
    if vector:
        layout = (
            vector if layout == "" else "mv.T" if (vector, layout) == ("mv", "input.T") else None
        )
    has_usual_bias = bias is None or (kind is Linear and bias.shape == (geometry.filters,))
    if not (has_usual_bias and are_aligned(*operands)) or kernels_may_differ(dtype):
        layout = None
    flag = "matmul"
    if IN_RECURRENT_LAYER.get() and dtype == "fp32":
        flag, layout = "rnn" if torch.backends.cudnn.enabled else "matmul", None
    tf32 = dtype == "fp32" and tf32_allowed(flag)
    in_fp16 = dtype == "fp16" and bool(torch.backends.cuda.matmul.allow_fp16_accumulation)
    is_usual = layout is not None and not in_fp16
    call = _known_call(geometry, dtype, tf32, bias is not None, layout or "", is_usual, in_fp16)
    return _matched(call, operands)


def _as_passed_on(matrix: Tensor) -> Tensor:
    """PyTorch copies a matrix that repeats its values, as the gradient of a sum does."""
    repeats = any(
        size > 1 and not step for size, step in zip(matrix.shape, matrix.stride(), strict=True)
    )
    return matrix.contiguous() if repeats else matrix


def _matrix_layout(input: Tensor, weight: Tensor) -> Layout | None:
    """None if either has gaps between its rows or columns that may change the kernel."""
    # One token of each sample is a matrix with gaps. Where rows and gaps are well aligned, an
    # H100 gave the same bits as without the gaps in 1,200 of 1,200 random linears.
    if input.ndim == 2 and input.stride(1) == 1 and weight.is_contiguous():
        width, step = input.shape[1], input.stride(0)
        if step > width and step % width == width % 64 == 0:
            return ""
    if not all(each.is_contiguous() or each.mT.is_contiguous() for each in (input, weight)):
        return None
    if input.is_contiguous():
        return "" if weight.is_contiguous() else "weight.T"
    return "input.T" if weight.is_contiguous() else "both.T"


def _with_bias(
    kind: type[Linear], bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1
) -> Match | None:
    if alpha != 1 or beta not in (0, 1) or not shared_dtype(bias, left):
        return None
    match = _product(kind, left, right, bias if beta else None)
    # PyTorch checks the bias's shape even where beta is 0.
    if match and not beta and not broadcasts_to(bias, (*left.shape[:-1], right.shape[-1])):
        return None
    return match


def _matched(call: DotCall, operands: DotOperands) -> Match:
    return Match(call, operands, lambda plan: call.replay(plan, operands)[0], call.run)


def _reshaped(match: Match | None, reshape: Callable[[Tensor], Tensor]) -> Match | None:
    return match and match._replace(replay=lambda plan: reshape(match.replay(plan)))


def _matrix_vector(matrix: Tensor, vector: Tensor) -> Match | None:
    if not shared_dtype(matrix, vector) or vector.ndim != 1:
        return None
    return _reshaped(_product(Linear, matrix, vector[:, None], None, "mv"), torch.flatten)


def _dot(left: Tensor, right: Tensor) -> Match | None:
    if not shared_dtype(left, right) or (left.ndim, right.ndim) != (1, 1):
        return None
    return _reshaped(_product(Linear, left[None], right[:, None], None, "dot"), torch.squeeze)


def _convolution(
    input: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], padding: list[int],
    dilation: list[int], transposed: bool, output_padding: list[int], groups: int,
) -> Match | None:  # fmt: skip
    dtype = shared_dtype(input, weight, bias)
    if not dtype or input.ndim != weight.ndim or input.ndim not in (3, 4, 5):
        return None
    is_1d = input.ndim == 3
    if is_1d:  # PyTorch runs it as a conv2d of height 1
        input, weight = input.contiguous().unsqueeze(2), weight.unsqueeze(2)

    axes = input.ndim - 2

    def each_axis(values: list[int], usual: int) -> Shape:
        return (usual, *values) if is_1d else tuple(values * axes if len(values) == 1 else values)

    geometry = CONVOLUTIONS[input.ndim, transposed](
        tuple(input.shape),
        tuple(weight.shape),
        each_axis(stride, 1),
        each_axis(padding, 0),
        each_axis(dilation, 1),
        groups,
        each_axis(output_padding if transposed else [0], 0),
    )
    if geometry.fault() or (bias is not None and bias.shape != (geometry.filters,)):
        return None
    operands, cudnn = DotOperands(input, weight, bias), torch.backends.cudnn
    is_deterministic = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    is_usual = (
        cudnn.enabled and not (cudnn.benchmark or is_deterministic) and are_aligned(*operands)
    )
    is_last = is_channels_last(input) or is_channels_last(weight)
    # Without cuDNN, a convolution is unfolded and handed to cuBLAS.
    tf32 = dtype == "fp32" and tf32_allowed("conv" if cudnn.enabled else "matmul")
    layout: Layout = "channels_last" if is_last else ""
    match = _matched(DotCall(geometry, dtype, tf32, bias is not None, layout, is_usual), operands)
    return _reshaped(match, lambda output: output.squeeze(2).contiguous()) if is_1d else match


READERS: dict[Any, Reader] = {
    aten.mm.default: lambda left, right: _product(Linear, left, right, None),
    aten.bmm.default: lambda left, right: _product(Bmm, left, right, None),
    aten.addmm.default: partial(_with_bias, Linear),
    aten.baddbmm.default: partial(_with_bias, Bmm),
    aten.mv.default: _matrix_vector,
    aten.dot.default: _dot,
    aten.convolution.default: _convolution,
}
