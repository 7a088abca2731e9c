"""What went wrong in a run, in words for the person who asked for it."""

import gc
import logging
import traceback

import torch

from ulpscope.errors import InputError

_LOG = logging.getLogger(__name__)

# cuBLAS, cuDNN, MPS and the CPU's allocator each raise a plain RuntimeError.
_NO_MEMORY = ("out of memory", "alloc_failed", "allocation_failed", "can't allocate memory")


class RunError(InputError):
    """The input was valid, but its run could not finish."""


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0][:200] if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(s in str(error).lower() for s in _NO_MEMORY)


def retell(error: BaseException) -> InputError:
    """A fresh error with no traceback, which would keep the run's tensors alive."""
    if isinstance(error, InputError):
        return (RunError if isinstance(error, RunError) else InputError)(str(error))
    if is_out_of_memory(error):
        return RunError("This run ran out of memory, which has been freed. Try a smaller size.")
    # As text, since a log handler may keep the record, and with it the traceback.
    _LOG.error("A run failed.\n%s", "".join(traceback.format_exception(error)))
    return RunError(f"The run failed with {type(error).__name__}: {first_line(error)}")


def free_memory() -> None:
    """Hand what a failed run held back to the system, and so to the GPU's other users."""
    gc.collect()
    try:
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            torch.cuda.empty_cache()
        elif torch.backends.mps.is_available():
            torch.mps.empty_cache()
    except RuntimeError as error:
        _LOG.error("The GPU's memory could not be freed: %s", first_line(error))
