"""PyTorch's process-wide precision settings: set for a block, then put back."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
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
_REDUCTIONS = ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction")


def tf32_allowed(operation: str) -> bool:
    """Whether PyTorch's flags allow TF32 for "conv", "rnn" or "matmul" right now."""
    # Unlike allow_tf32, this can be read whichever of the two interfaces wrote it.
    owner = _backends.cuda if operation == "matmul" else _backends.cudnn
    return bool(getattr(owner, operation).fp32_precision == "tf32")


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


@contextmanager
def applied(flags: Flags) -> Iterator[None]:
    """Hold `flags` for the block. Only what differs is written, and it is always put back."""
    found = current_flags()
    with ExitStack() as undo:
        _set_precisions(undo, flags)
        _assign(undo, _backends.cudnn, "enabled", flags.cudnn)
        _assign(undo, _backends.cudnn, "benchmark", flags.cudnn_benchmark)
        if flags.reduced_precision_reduction != found.reduced_precision_reduction:
            for name in _REDUCTIONS:
                _assign(undo, _backends.cuda.matmul, name, flags.reduced_precision_reduction)
        if flags.deterministic != found.deterministic:
            warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
            undo.callback(set_deterministic, found.deterministic, warn_only=warn_only)
            set_deterministic(flags.deterministic, warn_only=True)
        yield


def _assign(undo: ExitStack, owner: Any, name: str, value: object) -> None:
    found = getattr(owner, name)
    if found != value:
        undo.callback(setattr, owner, name, found)
        setattr(owner, name, value)


def matmul_precision() -> str | None:
    """PyTorch's older setting, or None if the caller mixed in the newer one and reading raises."""
    with suppress(RuntimeError):
        return torch.get_float32_matmul_precision()
    return None


def keep_cudnn_readable() -> None:
    """From now on, set cuDNN's TF32 in the way that lets `cudnn.flags()` and `allow_tf32` work.

    That way overwrites PyTorch's default for good: `torch.backends.fp32_precision` then no longer
    reaches convolutions. So it is kept for code that reads those flags.
    """
    with suppress(RuntimeError):
        _backends.cudnn.allow_tf32 = _backends.cudnn.allow_tf32


def cpu_precisions() -> dict[str, str]:
    """The CPU's operations that may compute in TF32 or BF16 right now. `applied` stops that."""
    found = {operation: read_precision("mkldnn", operation) for operation in _OPERATIONS}
    return {name: value for name, value in found.items() if value not in ("none", "ieee")}


@contextmanager
def cpu_precisions_applied(precisions: dict[str, str]) -> Iterator[None]:
    with ExitStack() as undo:
        for operation, precision in precisions.items():
            _set_precision(undo, "mkldnn", operation, precision)
        yield


def _set_precisions(undo: ExitStack, flags: Flags) -> None:
    _set_older_switches(undo, flags)
    wanted = {"conv": flags.conv_tf32, "rnn": flags.rnn_tf32, "matmul": flags.matmul_tf32}
    if tf32_allowed("conv") != flags.conv_tf32:
        # Set the group first. Once conv's own setting is written, its default can't be put back.
        _set_precision(undo, "cuda", "all", "tf32" if flags.conv_tf32 else "ieee")
    for operation, allowed in wanted.items():
        if tf32_allowed(operation) != allowed:
            _set_precision(undo, "cuda", operation, "tf32" if allowed else "ieee")
    # set_float32_matmul_precision() lowers the CPU's precision too.
    for operation in cpu_precisions():
        _set_precision(undo, "mkldnn", operation, "ieee")


def _set_older_switches(undo: ExitStack, flags: Flags) -> None:
    """PyTorch's older getters raise unless these agree with the newer settings."""
    if tf32_allowed("matmul") != flags.matmul_tf32 and (found := matmul_precision()):
        _restore_later(undo, "cuda", "matmul")
        _restore_later(undo, "mkldnn", "matmul")
        undo.callback(torch.set_float32_matmul_precision, found)
        torch.set_float32_matmul_precision("high" if flags.matmul_tf32 else "highest")
    if tf32_allowed("conv") != flags.conv_tf32 and not _conv_has_its_default():
        with suppress(RuntimeError):
            allowed = _backends.cudnn.allow_tf32
            _restore_later(undo, "cuda", "conv")
            _restore_later(undo, "cuda", "rnn")
            undo.callback(setattr, _backends.cudnn, "allow_tf32", allowed)
            _backends.cudnn.allow_tf32 = flags.conv_tf32


def _conv_has_its_default() -> bool:
    """The default reads as "tf32", but unlike a "tf32" that was written, it follows its group."""
    with ExitStack() as undo:
        _set_precision(undo, "cuda", "all", "ieee")
        follows = not tf32_allowed("conv")
    return follows and _own_precision("cuda", "conv") == "tf32"


def _restore_later(undo: ExitStack, backend: str, operation: str) -> None:
    undo.callback(write_precision, backend, operation, _own_precision(backend, operation))


def _set_precision(undo: ExitStack, backend: str, operation: str, precision: str) -> None:
    _restore_later(undo, backend, operation)
    write_precision(backend, operation, precision)


def _own_precision(backend: str, operation: str) -> str:
    """What was set here itself. An unset one reads as its group's, so clear those to look."""
    with ExitStack() as undo:
        for parent in ("generic",) if operation == "all" else ("generic", backend):
            undo.callback(write_precision, parent, "all", read_precision(parent, "all"))
            write_precision(parent, "all", "none")
        return read_precision(backend, operation)
