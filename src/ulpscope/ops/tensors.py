"""Between torch's tensors and the float32 arrays that the arithmetic works on."""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ulpscope.arithmetic.formats import Floats
from ulpscope.arithmetic.schedule import Indices
from ulpscope.torch_internals import holds_own_values

Shape = tuple[int, ...]
DtypeName = Literal["fp32", "fp16", "bf16"]

DTYPES: dict[str, torch.dtype] = {
    "fp32": torch.float32,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_ALIGNMENT = 16  # bytes; the fastest kernels need it


def shared_dtype(*arguments: Any) -> str | None:
    """The dtype of the tensors among these, if all are dense, not empty, and alike in kind."""
    tensors = [each for each in arguments if isinstance(each, Tensor)]
    if not tensors or not all(map(holds_own_values, tensors)):
        return None
    kinds = {(each.dtype, each.device, each.layout, each.is_nested) for each in tensors}
    is_plain = kinds == {(tensors[0].dtype, tensors[0].device, torch.strided, False)}
    has_values = is_plain and not tensors[0].is_meta and all(each.numel() for each in tensors)
    return DTYPE_NAMES.get(tensors[0].dtype) if has_values else None


def are_aligned(*tensors: Tensor | None) -> bool:
    return not any(x.storage_offset() * x.itemsize % _ALIGNMENT for x in tensors if x is not None)


def kernels_may_differ(dtype: str) -> bool:
    """Whether half-precision reductions are set otherwise than when recordings are made."""
    flag = f"allow_{dtype}_reduced_precision_reduction"
    return dtype != "fp32" and not getattr(torch.backends.cuda.matmul, flag)


def to_array(tensor: Tensor) -> Floats:
    """It shares the memory of a float32 tensor on the CPU."""
    is_ready = tensor.dtype == torch.float32 and tensor.is_cpu and not tensor.is_neg()
    return np.asarray(_Memory(tensor if is_ready else tensor.detach().cpu().resolve_neg().float()))


class _Memory:
    """Shows NumPy a tensor. After `Tensor.numpy()`, the tensor could never be resized again."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self.__array_interface__ = {
            "version": 3,
            "typestr": "f4",
            "shape": tuple(tensor.shape),
            "strides": tuple(4 * stride for stride in tensor.stride()),
            "data": (tensor.data_ptr() or 4, False),  # NumPy refuses an empty tensor's 0
        }


def to_tensor(
    values: Floats, like: Tensor, layout: torch.memory_format = torch.contiguous_format
) -> Tensor:
    """With the dtype and on the device of `like`."""
    output = torch.empty(values.shape, dtype=torch.float32, device="cpu", memory_format=layout)
    # A copy by torch would leave its threads spinning on the emulator's cores.
    to_array(output)[...] = values
    return output.to(like.device, like.dtype)


def mismatches(a: Floats, b: Floats) -> Indices:
    """Flat indices where the bits differ. One NaN is as good as another."""
    return np.flatnonzero((a.view(np.int32) != b.view(np.int32)) & ~(np.isnan(a) & np.isnan(b)))


def shape_text(shape: Shape) -> str:
    return "×".join(map(str, shape))
