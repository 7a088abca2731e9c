"""Recognise, among PyTorch's low-level operations, the ones that have a plan."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ulpscope.arithmetic.geometry import Geometry, Operation, Shape
from ulpscope.arithmetic.replay import DTYPES
from ulpscope.devices.calls import Call, Operands
from ulpscope.devices.flags import tf32_allowed

Tensor = torch.Tensor
aten = torch.ops.aten

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_ALIGNMENT = 16  # bytes; the fastest kernels need it
# From this length PyTorch may share one sum between threads, in an order that no plan describes.
_LONG_SUM = 64


class Recognised(NamedTuple):
    call: Call
    operands: Operands
    output_shape: Shape  # the operation's own, which may have other dimensions than the call's


def recognise(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Recognised | None:
    """None for anything else, and for invalid arguments, which PyTorch should report itself."""
    reader = _READERS.get(operation)
    if reader is None:
        return None
    tensors = [each for each in args if isinstance(each, Tensor)]
    kinds = {(each.dtype, each.device, each.layout, each.is_nested) for each in tensors}
    if kinds != {(tensors[0].dtype, tensors[0].device, torch.strided, False)}:
        return None
    if tensors[0].dtype not in _DTYPE_NAMES or any(each.numel() == 0 for each in tensors):
        return None
    return reader(*args, **kwargs)


def _product(
    op: Operation, left: Tensor, right: Tensor, bias: Tensor | None, layout: str | None = None
) -> Recognised | None:
    rank = 3 if op == "bmm" else 2
    if (left.ndim, right.ndim) != (rank, rank):
        return None
    weight = right.mT
    if (left.shape[:-2], left.shape[-1]) != (weight.shape[:-2], weight.shape[-1]):
        return None
    geometry = Geometry(op, tuple(left.shape), tuple(weight.shape))
    if bias is not None and not _broadcasts(bias, geometry.output_shape):
        return None
    found = _matrix_layout(left, weight)
    if bias is not None and (layout or op == "bmm" or bias.shape != geometry.output_shape[-1:]):
        found = "other"
    if layout:
        found = layout if found == "" else "other"
    operands = Operands(left, weight, bias)
    return _recognised(geometry, operands, tf32_allowed("matmul"), found, geometry.output_shape)


def _broadcasts(tensor: Tensor, shape: Shape) -> bool:
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return tensor.ndim <= len(shape) and all(size in (1, full) for size, full in sizes)


def _matrix_layout(input: Tensor, weight: Tensor) -> str:
    if not all(each.is_contiguous() or each.mT.is_contiguous() for each in (input, weight)):
        return "other"
    if input.is_contiguous():
        return "" if weight.is_contiguous() else "weight.T"
    return "input.T" if weight.is_contiguous() else "both.T"


def _with_bias(op: Operation) -> Callable[..., Recognised | None]:
    def read(
        bias: Tensor, left: Tensor, right: Tensor, beta: float = 1, alpha: float = 1
    ) -> Recognised | None:
        return (
            _product(op, left, right, bias if beta else None)
            if alpha == 1 and beta in (0, 1)
            else None
        )

    return read


def _matrix_vector(matrix: Tensor, vector: Tensor) -> Recognised | None:
    found = _product("linear", matrix, vector[:, None], None, "mv") if vector.ndim == 1 else None
    return found and found._replace(output_shape=(len(matrix),))


def _dot(left: Tensor, right: Tensor) -> Recognised | None:
    if (left.ndim, right.ndim) != (1, 1):
        return None
    found = _product("linear", left[None], right[:, None], None, "dot")
    return found and found._replace(output_shape=())


def _convolution(
    input: Tensor, weight: Tensor, bias: Tensor | None, stride: list[int], padding: list[int],
    dilation: list[int], transposed: bool, output_padding: list[int], groups: int,
) -> Recognised | None:  # fmt: skip
    if input.ndim != weight.ndim or input.ndim not in (3, 4):
        return None
    is_1d = input.ndim == 3
    if is_1d:  # PyTorch runs it as a conv2d of height 1
        input, weight = input.contiguous().unsqueeze(2), weight.unsqueeze(2)

    def pair(values: list[int], usual: int) -> Shape:
        return (usual, *values) if is_1d else tuple(values * 2 if len(values) == 1 else values)

    geometry = Geometry(
        "conv_transpose2d" if transposed else "conv2d",
        tuple(input.shape),
        tuple(weight.shape),
        pair(stride, 1),
        pair(padding, 0),
        pair(dilation, 1),
        groups,
        pair(output_padding, 0) if transposed else (0, 0),
    )
    if geometry.fault() or (bias is not None and bias.shape != geometry.output_shape[1:2]):
        return None
    layout = "channels_last" if _is_channels_last(input) or _is_channels_last(weight) else ""
    cudnn = torch.backends.cudnn
    if not cudnn.enabled or cudnn.benchmark or cudnn.deterministic:
        layout = "other"
    # Without cuDNN, a convolution is unfolded and handed to cuBLAS.
    tf32 = tf32_allowed("conv" if cudnn.enabled else "matmul")
    shape = geometry.output_shape
    shape = (*shape[:2], shape[3]) if is_1d else shape
    return _recognised(geometry, Operands(input, weight, bias), tf32, layout, shape)


def _is_channels_last(tensor: Tensor) -> bool:
    """PyTorch's test, which goes by the strides even where a dimension has length 1."""
    least = tensor.stride(1)
    if least == 0:
        return False
    for axis in (1, 3, 2, 0):
        if tensor.stride(axis) < least or (axis == 0 and least == tensor.stride(1)):
            return False
        least = tensor.stride(axis) * tensor.shape[axis]
    return True


def _short_sum(
    input: Tensor, axes: list[int] | None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Recognised | None:
    if not axes or len(axes) > 1 or dtype or not -input.ndim <= axes[0] < input.ndim:
        return None
    axis = axes[0] % input.ndim
    before, count, after = input.shape[:axis], input.shape[axis], input.shape[axis + 1 :]
    if not input.is_contiguous() or count >= _LONG_SUM or math.prod(after) == 1:
        return None
    input = input.view(math.prod(before), count, math.prod(after))
    geometry = Geometry("sum", tuple(input.shape), (count,))
    operands = Operands(input, torch.ones(count, dtype=input.dtype, device="cpu"))
    return _recognised(geometry, operands, False, "", (*before, *[1] * keepdim, *after))


def _recognised(
    geometry: Geometry, operands: Operands, tf32: bool, layout: str, output_shape: Shape
) -> Recognised:
    dtype = _DTYPE_NAMES[operands.input.dtype]
    offsets = [each.storage_offset() * each.itemsize for each in operands if each is not None]
    if any(offset % _ALIGNMENT for offset in offsets) or _flags_change_kernels(geometry, dtype):
        layout = "other"
    call = Call(geometry, dtype, tf32 and dtype == "fp32", operands.bias is not None, layout)
    return Recognised(call, operands, output_shape)


def _flags_change_kernels(geometry: Geometry, dtype: str) -> bool:
    if geometry.is_conv:
        return torch.are_deterministic_algorithms_enabled()
    reduction = f"allow_{dtype}_reduced_precision_reduction"
    return dtype != "fp32" and not getattr(torch.backends.cuda.matmul, reduction)


_READERS: dict[Any, Callable[..., Recognised | None]] = {
    aten.mm.default: lambda left, right: _product("linear", left, right, None),
    aten.bmm.default: lambda left, right: _product("bmm", left, right, None),
    aten.addmm.default: _with_bias("linear"),
    aten.baddbmm.default: _with_bias("bmm"),
    aten.mv.default: _matrix_vector,
    aten.dot.default: _dot,
    aten.convolution.default: _convolution,
    aten.sum.dim_IntList: _short_sum,
}
