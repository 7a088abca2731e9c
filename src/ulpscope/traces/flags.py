"""PyTorch's process-wide precision settings: set for a block, then put back."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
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
_REDUCTIONS = ("allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction")


def tf32_allowed(operation: str) -> bool:
    """Whether PyTorch's flags allow TF32 for "conv", "rnn" or "matmul" right now."""
    # Unlike allow_tf32, this can be read whichever of the two interfaces wrote it.
    owner = _backends.cuda if operation == "matmul" else _backends.cudnn
    return bool(getattr(owner, operation).fp32_precision == "tf32")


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


def _set_precisions(undo: ExitStack, flags: Flags) -> None:
    wanted = {"conv": flags.conv_tf32, "rnn": flags.rnn_tf32, "matmul": flags.matmul_tf32}
    if tf32_allowed("conv") != flags.conv_tf32:
        # Set the group first. Once conv's own setting is written, its default can't be put back.
        _set_precision(undo, "cuda", "all", "tf32" if flags.conv_tf32 else "ieee")
    for operation, allowed in wanted.items():
        if tf32_allowed(operation) != allowed:
            _set_precision(undo, "cuda", operation, "tf32" if allowed else "ieee")
        # set_float32_matmul_precision() lowers the CPU's precision too.
        if read_precision("mkldnn", operation) not in ("none", "ieee"):
            _set_precision(undo, "mkldnn", operation, "ieee")


def _set_precision(undo: ExitStack, backend: str, operation: str, precision: str) -> None:
    undo.callback(write_precision, backend, operation, _own_precision(backend, operation))
    write_precision(backend, operation, precision)


def _own_precision(backend: str, operation: str) -> str:
    """What was set here itself. An unset one reads as its group's, so clear those to look."""
    with ExitStack() as undo:
        for parent in ("generic",) if operation == "all" else ("generic", backend):
            undo.callback(write_precision, parent, "all", read_precision(parent, "all"))
            write_precision(parent, "all", "none")
        return read_precision(backend, operation)
