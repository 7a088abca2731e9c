"""Between torch's tensors and the float32 arrays that the arithmetic works on."""

from types import SimpleNamespace
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ulpscope.arithmetic.formats import Floats
from ulpscope.arithmetic.schedule import Indices
from ulpscope.traces.writes import has_plain_storage

Shape = tuple[int, ...]
DtypeName = Literal["fp32", "fp16", "bf16"]

DTYPES: dict[str, torch.dtype] = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
# NumPy has no bfloat16, so int16 holds its bits.
_NUMPY_TYPES = {torch.float32: "f4", torch.float16: "f2", torch.bfloat16: "i2"}
_ALIGNMENT = 16  # bytes; the fastest kernels need it


def are_plain(*tensors: Tensor) -> bool:
    """Whether all are dense, not empty, and hold their values on one device."""
    device = tensors[0].device
    return all(has_plain_storage(x) and x.device == device and x.numel() for x in tensors)


def shared_dtype(*arguments: Any) -> str | None:
    """The dtype of the tensors among these, if all are plain and have the same."""
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    is_shared = len({each.dtype for each in tensors}) == 1 and are_plain(*tensors)
    return DTYPE_NAMES.get(tensors[0].dtype) if is_shared else None


def is_channels_last(tensor: Tensor) -> bool:
    """PyTorch's test, which goes by the strides even where a dimension has length 1."""
    if tensor.ndim not in (4, 5) or (least := tensor.stride(1)) == 0:
        return False
    for axis in (1, *range(tensor.ndim - 1, 1, -1), 0):
        if tensor.stride(axis) < least or (axis == 0 and least == tensor.stride(1)):
            return False
        least = tensor.stride(axis) * tensor.shape[axis]
    return True


def memory_order(tensor: Tensor) -> list[int]:
    """Its dimensions, from the greatest stride to the least."""
    return sorted(range(tensor.ndim), key=tensor.stride, reverse=True)


def in_memory_order(tensor: Tensor) -> Tensor:
    return tensor.permute(memory_order(tensor))


def has_no_gaps(tensor: Tensor) -> bool:
    """Whether its values fill a stretch of memory, in any order of dimensions."""
    return tensor.is_contiguous() or in_memory_order(tensor).is_contiguous()


def are_aligned(*tensors: Tensor | None) -> bool:
    return not any(x.storage_offset() * x.itemsize % _ALIGNMENT for x in tensors if x is not None)


def kernels_may_differ(dtype: str) -> bool:
    """Whether half-precision reductions are set otherwise than when recordings are made."""
    flag = f"allow_{dtype}_reduced_precision_reduction"
    return dtype != "fp32" and not getattr(torch.backends.cuda.matmul, flag)


def to_array(tensor: Tensor) -> Floats:
    """It shares the memory of a float32 tensor on the CPU."""
    if tensor.dtype == torch.float32 and tensor.is_cpu and not tensor.is_neg():
        return as_stored(tensor)
    return tensor.float().numpy(force=True)


def with_arrays(args: Any) -> list[Any]:
    """An operation's arguments, with an array in place of each tensor."""
    return [to_array(x) if isinstance(x, Tensor) else x for x in args]


def as_stored(tensor: Tensor) -> NDArray[Any]:
    """A view of a CPU tensor's memory. After `Tensor.numpy()`, it could never be resized again."""
    strides = None
    if not tensor.is_contiguous():
        strides = tuple([tensor.itemsize * stride for stride in tensor.stride()])
    layout = {
        "version": 3,
        "typestr": _NUMPY_TYPES[tensor.dtype],
        "shape": tuple(tensor.shape),
        "strides": strides,
        "data": (tensor.data_ptr() or 4, False),  # NumPy refuses an empty tensor's 0
    }
    return np.asarray(SimpleNamespace(__array_interface__=layout, owner=tensor))


def mismatches(a: Floats, b: Floats) -> Indices:
    """Flat indices where the bits differ. One NaN is as good as another."""
    return np.flatnonzero((a.view(np.int32) != b.view(np.int32)) & ~(np.isnan(a) & np.isnan(b)))


def broadcasts_to(tensor: Tensor, shape: Shape) -> bool:
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    return tensor.ndim <= len(shape) and all(size in (1, full) for size, full in sizes)


def shape_text(shape: Shape) -> str:
    return "×".join(map(str, shape))
