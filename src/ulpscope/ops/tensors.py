"""Between torch's tensors and the float32 arrays that the arithmetic works on."""

from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ulpscope.arithmetic.formats import Floats
from ulpscope.arithmetic.schedule import Indices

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
    return tensor.detach().cpu().float().numpy()


def to_tensor(
    values: Floats, like: Tensor, layout: torch.memory_format = torch.contiguous_format
) -> Tensor:
    """With the dtype and on the device of `like`."""
    output = torch.empty(values.shape, dtype=torch.float32, device="cpu", memory_format=layout)
    # A copy by torch would leave its threads spinning on the emulator's cores.
    output.numpy()[...] = values
    return output.to(like.device, like.dtype)


def mismatches(a: Floats, b: Floats) -> Indices:
    """Flat indices where the bits differ. One NaN is as good as another."""
    return np.flatnonzero((a.view(np.int32) != b.view(np.int32)) & ~(np.isnan(a) & np.isnan(b)))


def shape_text(shape: Shape) -> str:
    return "×".join(map(str, shape))
