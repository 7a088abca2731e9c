"""PyTorch's settings: read, or set for a block, then put back."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from typing import Any

import torch

from ulpscope.torch_internals import read_precision, set_deterministic, write_precision


@dataclass(frozen=True)
class Flags:
    """The settings that change a GPU's bits. The defaults are PyTorch's."""

    conv_tf32: bool = True
    matmul_tf32: bool = False
    rnn_tf32: bool = True
    reduced_precision_reduction: bool = True
    deterministic: bool = False
    cudnn: bool = True
    cudnn_benchmark: bool = False


DEFAULT_FLAGS = Flags()
NO_TF32 = Flags(conv_tf32=False, matmul_tf32=False, rnn_tf32=False)
ALL_TF32 = Flags(matmul_tf32=True)

_backends: Any = torch.backends
_TF32_OPERATIONS = {
    "conv_tf32": r"convolution|^conv(_t|\d)",
    "rnn_tf32": "rnn|lstm|gru",
    "matmul_tf32": "mm_?$|^matmul|linear$|attention|transformer|cdist|euclidean_dist",
}
_OPERATIONS = ("conv", "rnn", "matmul")
_GROUPS = (("generic", "all"), ("cuda", "all"), ("mkldnn", "all"))
_REDUCTIONS = ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction")
_LIBRARY_VARIABLES = ("NVIDIA_TF32_OVERRIDE", "CUBLAS_WORKSPACE_CONFIG")

Setting = tuple[Callable[[], Any], Callable[[Any], object]]  # how to read it, and how to write it


def tf32_allowed(operation: str) -> bool:
    """Whether PyTorch's flags allow TF32 for "conv", "rnn" or "matmul" right now."""
    # Unlike allow_tf32, this can be read whichever of the two interfaces wrote it.
    owner = _backends.cuda if operation == "matmul" else _backends.cudnn
    return bool(getattr(owner, operation).fp32_precision == "tf32")


def flushes_denormals() -> bool:
    """Whether this thread's CPU takes the tiniest numbers for zero. PyTorch has no getter."""
    return sys.float_info.min / 2 == 0


def library_overrides() -> list[str]:
    """The settings in force, other than `Flags`, that change the kernels of cuBLAS or cuDNN."""
    found = [name for name in _LIBRARY_VARIABLES if name in os.environ]
    if _backends.cuda.preferred_blas_library().name == "Cublaslt":
        found.append("preferred_blas_library")
    return found


def flag_behind(operation: str) -> str:
    """The field of `Flags` that lets a low-level operation use TF32, or "" if none does."""
    return next(
        (flag for flag, names in _TF32_OPERATIONS.items() if re.search(names, operation)), ""
    )


def current_flags() -> Flags:
    return Flags(
        conv_tf32=tf32_allowed("conv"),
        matmul_tf32=tf32_allowed("matmul"),
        rnn_tf32=tf32_allowed("rnn"),
        reduced_precision_reduction=any(getattr(_backends.cuda.matmul, n) for n in _REDUCTIONS),
        deterministic=torch.are_deterministic_algorithms_enabled(),
        cudnn=_backends.cudnn.enabled,
        cudnn_benchmark=_backends.cudnn.benchmark,
    )


def flag_words() -> dict[str, str]:
    """The settings in force, as a report lists them."""
    words = {name: str(value) for name, value in asdict(current_flags()).items()}
    words |= {f"cpu_{operation}_precision": x for operation, x in cpu_precisions().items()}
    for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
        words[f"{kind}_autocast"] = str(torch.get_autocast_dtype(kind))
    return words


def matmul_precision() -> str | None:
    """PyTorch's older setting, or None if the caller mixed in the newer one and reading raises."""
    with suppress(RuntimeError):
        return torch.get_float32_matmul_precision()
    return None


def cpu_precisions() -> dict[str, str]:
    """The CPU's operations that may compute in TF32 or BF16 right now. `applied` stops that."""
    found = {operation: read_precision("mkldnn", operation) for operation in _OPERATIONS}
    return {name: value for name, value in found.items() if value not in ("none", "ieee")}


@contextmanager
def cpu_precisions_applied(precisions: dict[str, str]) -> Iterator[None]:
    with _restored([_PRECISIONS]):
        for operation, precision in precisions.items():
            write_precision("mkldnn", operation, precision)
        yield


def keep_cudnn_readable() -> None:
    """From now on, set cuDNN's TF32 in the way that lets `cudnn.flags()` and `allow_tf32` work.

    That way overwrites PyTorch's default for good: `torch.backends.fp32_precision` then no longer
    reaches convolutions. So it is kept for code that reads those flags.
    """
    with suppress(RuntimeError):
        _backends.cudnn.allow_tf32 = _backends.cudnn.allow_tf32


@contextmanager
def applied(flags: Flags) -> Iterator[None]:
    """Hold `flags` for the block. Only what differs is written, and it is always put back."""
    found = current_flags()
    with _restored(_KERNEL_SETTINGS):
        _set_tf32(flags)
        # set_float32_matmul_precision() lowers the CPU's precision too.
        for operation in cpu_precisions():
            write_precision("mkldnn", operation, "ieee")
        if (flags.cudnn, flags.cudnn_benchmark) != (found.cudnn, found.cudnn_benchmark):
            _backends.cudnn.enabled, _backends.cudnn.benchmark = flags.cudnn, flags.cudnn_benchmark
        if flags.reduced_precision_reduction != found.reduced_precision_reduction:
            for name in _REDUCTIONS:
                setattr(_backends.cuda.matmul, name, flags.reduced_precision_reduction)
        if flags.deterministic != found.deterministic:
            set_deterministic(flags.deterministic, warn_only=True)
        yield


def _set_tf32(flags: Flags) -> None:
    # PyTorch's older getters raise unless the older switches agree with the newer settings.
    if tf32_allowed("matmul") != flags.matmul_tf32 and matmul_precision():
        torch.set_float32_matmul_precision("high" if flags.matmul_tf32 else "highest")
    if tf32_allowed("conv") != flags.conv_tf32:
        is_readable = _cudnn_switch() == tf32_allowed("conv")
        had_tf32 = _own_precisions()["cuda", "conv"] == "tf32"
        # Try the group first. Once conv's own setting is written, its default can't be put back.
        write_precision("cuda", "all", "tf32" if flags.conv_tf32 else "ieee")
        has_default = had_tf32 and tf32_allowed("conv") == flags.conv_tf32
        if is_readable and not has_default:
            _backends.cudnn.allow_tf32 = flags.conv_tf32
    wanted = {"conv": flags.conv_tf32, "rnn": flags.rnn_tf32, "matmul": flags.matmul_tf32}
    for operation, allowed in wanted.items():
        if tf32_allowed(operation) != allowed:
            write_precision("cuda", operation, "tf32" if allowed else "ieee")


@contextmanager
def preserved() -> Iterator[None]:
    """Whichever of PyTorch's settings the block changes is put back after it."""
    with _restored(_OTHER_SETTINGS), _restored(_KERNEL_SETTINGS):
        yield


@contextmanager
def _restored(settings: list[Setting]) -> Iterator[None]:
    found = [read() for read, _ in settings]
    try:
        yield
    finally:
        for (read, write), value in zip(settings, found, strict=True):
            if read() != value:
                write(value)


def _own_precisions() -> dict[tuple[str, str], str]:
    """What was set for each. An unset one reads as its group's, so those are cleared to look."""
    found = {}
    for group in _GROUPS:
        found[group] = read_precision(*group)
        write_precision(*group, "none")
    for key in product(("cuda", "mkldnn"), _OPERATIONS):
        found[key] = read_precision(*key)
    for group in _GROUPS:
        write_precision(*group, found[group])
    return found


def _write_precisions(precisions: dict[tuple[str, str], str]) -> None:
    for key, now in _own_precisions().items():
        if now != precisions[key]:
            write_precision(*key, precisions[key])


def _matmul_switch() -> str:
    """The older setting, which can always be read while the newer ones ask for full precision."""
    with _restored([_PRECISIONS]):
        for backend in () if matmul_precision() else ("cuda", "mkldnn"):
            write_precision(backend, "matmul", "ieee")
        return torch.get_float32_matmul_precision()


def _cudnn_switch() -> bool:
    """The older `allow_tf32`, whose getter raises where it disagrees with the newer setting."""
    with suppress(RuntimeError):
        return bool(_backends.cudnn.allow_tf32)
    return not tf32_allowed("conv")


def _determinism() -> tuple[bool, bool]:
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled(), warn_only


def _write_determinism(found: tuple[bool, bool]) -> None:
    # The public setter tells the compiler too, and would take seconds to import it.
    has_compiler = "torch._inductor.config" in sys.modules
    write = torch.use_deterministic_algorithms if has_compiler else set_deterministic
    write(found[0], warn_only=found[1])


def _attributes(owner: object, *names: str) -> list[Setting]:
    return [(partial(getattr, owner, name), partial(setattr, owner, name)) for name in names]


def _bound(read: Callable[..., Any], write: Callable[..., Any], *args: str) -> Setting:
    return partial(read, *args), partial(write, *args)


_PRECISIONS: Setting = (_own_precisions, _write_precisions)
# These are put back in order. Each older switch overwrites some of the newer settings.
_KERNEL_SETTINGS: list[Setting] = [
    _PRECISIONS,
    (_matmul_switch, torch.set_float32_matmul_precision),
    (_cudnn_switch, partial(setattr, _backends.cudnn, "allow_tf32")),
    _PRECISIONS,
    # Once overwritten, cuDNN's defaults no longer follow their group. They must read as before.
    *(_bound(read_precision, write_precision, "cuda", operation) for operation in ("conv", "rnn")),
    *_attributes(_backends.cudnn, "enabled", "benchmark", "deterministic"),
    *_attributes(_backends.cuda.matmul, *_REDUCTIONS, "allow_fp16_accumulation"),
    (_determinism, _write_determinism),
]
_AUTOCAST_SETTINGS = (
    (torch.is_autocast_enabled, torch.set_autocast_enabled),
    (torch.get_autocast_dtype, torch.set_autocast_dtype),
)
_OTHER_SETTINGS: list[Setting] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_default_device, lambda x: torch.set_default_device(None if x.type == "cpu" else x)),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (_backends.mha.get_fastpath_enabled, _backends.mha.set_fastpath_enabled),
    *(_bound(*each, device) for each in _AUTOCAST_SETTINGS for device in ("cpu", "cuda")),
    *_attributes(_backends.mkldnn, "enabled", "deterministic"),
    *(
        (getattr(_backends.cuda, f"{x}_sdp_enabled"), getattr(_backends.cuda, f"enable_{x}_sdp"))
        for x in ("flash", "mem_efficient", "math", "cudnn")
    ),
]
