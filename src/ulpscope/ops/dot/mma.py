"""A matrix product as one GPU's tensor core computes it."""

import numpy as np
import torch

from ulpscope.arithmetic.architectures import GPUS, core_of_gpu
from ulpscope.arithmetic.formats import BF16, E4M3, E5M2, FP16, TF32, round_to
from ulpscope.arithmetic.plans import Plan
from ulpscope.errors import InputError
from ulpscope.ops.dot.geometry import Bmm
from ulpscope.ops.tensors import to_array

_INPUT_FORMATS = {format.name: format for format in (TF32, FP16, BF16, E4M3, E5M2)}


def mma(
    a: torch.Tensor,
    b: torch.Tensor,
    c: torch.Tensor | None = None,
    gpu: str = "a100",
    format: str = "tf32",
) -> torch.Tensor:
    """`c + a @ b` as that GPU's tensor core computes it, in float32 and with no gradient.

    `a` is (..., M, K), `b` is (..., K, N), and `c` broadcasts to the result. The products go
    into the total in order, a block a step.

    This is the bare instruction: with "tf32" it ignores the low 13 bits of each input, where
    cuBLAS and cuDNN would round first. With "fp16", "bf16", "e4m3" and "e5m2" the inputs are
    converted to that format, to nearest; "e4m3" has no infinity, so what overflows it is NaN.
    NaN and infinity spread as in IEEE 754, and a zero result is positive.
    """
    if not isinstance(format, str) or format not in _INPUT_FORMATS:
        raise InputError(f"format must be one of {', '.join(_INPUT_FORMATS)}, not {format!r}")
    if not isinstance(gpu, str) or gpu.lower() not in GPUS:
        raise InputError(f"gpu must be one of {', '.join(GPUS)}, not {gpu!r}")
    cores = {name: core_of_gpu(gpu.lower(), each) for name, each in _INPUT_FORMATS.items()}
    if (core := cores[format]) is None:
        known = [name for name in cores if cores[name]]
        choice = "its only format is" if len(known) == 1 else "choose from"
        raise InputError(
            f"ulpscope has no {format} tensor core for the {gpu}: {choice} {', '.join(known)}"
        )
    c = torch.zeros((), dtype=torch.float32) if c is None else c
    for name, tensor in (("a", a), ("b", b), ("c", c)):
        if not isinstance(tensor, torch.Tensor) or tensor.dtype != torch.float32:
            found = getattr(tensor, "dtype", type(tensor).__name__)
            raise InputError(f"{name} must be a float32 torch tensor, not {found}")
    shapes = f"a is {tuple(a.shape)}, b is {tuple(b.shape)} and c is {tuple(c.shape)}"
    if a.ndim < 2 or b.ndim < 2 or a.shape[-1] != b.shape[-2]:
        raise InputError(f"a must be (..., M, K) and b (..., K, N), but {shapes}")

    left, right, start = map(to_array, (a, b.mT, c))
    try:
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        start = np.broadcast_to(start, (*batch, a.shape[-2], b.shape[-1]))
    except ValueError:
        raise InputError(f"the batch dimensions and c must broadcast, but {shapes}") from None
    if start.size == 0 or a.shape[-1] == 0:
        return torch.tensor(start, device=a.device)

    if core.format != TF32:
        left, right = round_to(left, core.format), round_to(right, core.format)
    left, right = (
        np.broadcast_to(x, batch + x.shape[-2:]).reshape(-1, *x.shape[-2:]) for x in (left, right)
    )
    plan = Plan(a.shape[-1], core=core, rounding="truncate", bias="first")
    result = Bmm(left.shape, right.shape).replay(
        plan, left, right, start.reshape(-1, *start.shape[-2:])
    )
    return torch.from_numpy(result.reshape(start.shape)).to(a.device)
