"""Every private part of PyTorch that ulpscope needs. A new release should break this file alone."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

__all__ = ["tree_map_only"]

AnyDropout = nn.modules.dropout._DropoutNd
AnyBatchNorm = nn.modules.batchnorm._NormBase  # instance norm too

# The public attributes raise once a program has mixed `allow_tf32` with `fp32_precision`.
read_precision = torch._C._get_fp32_precision_getter
write_precision = torch._C._set_fp32_precision_setter
# The public setter imports the compiler, which takes seconds.
set_deterministic = torch._C._set_deterministic_algorithms

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class DispatchMode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Sees each low-level operation, after autograd and just before its kernel."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first operation imports the compiler, which takes seconds


def unseen_by_modes() -> AbstractContextManager[object]:
    """In the block, no dispatch mode sees this thread's operations."""
    guard: AbstractContextManager[object] = torch._C._DisableTorchDispatch()
    return guard


def active_modes() -> tuple[int, int]:
    """How many dispatch modes and function modes this thread is inside."""
    return torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()


def is_composite(operation: Any) -> bool:
    """Whether PyTorch defines this operation in terms of others, as `linear` is by `addmm`."""
    name, has_kernel = operation.name(), torch._C._dispatch_has_kernel_for_dispatch_key
    return bool(torch._C._dispatch_has_kernel(name) and has_kernel(name, _COMPOSITE))


def run_in_parts(composite: Any, *args: Any, **kwargs: Any) -> Any:
    return composite._op_dk(_COMPOSITE, *args, **kwargs)


def in_backward_pass() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def is_scripted(module: nn.Module) -> bool:
    """Whether it is TorchScript, which takes no hooks. Newer releases have no TorchScript."""
    return isinstance(module, getattr(torch.jit, "ScriptModule", ()))


def launch_marker_kernel() -> None:
    """Launch a CUDA kernel that does nothing, and that a profiler names `spin_kernel`."""
    torch.cuda._sleep(1)  # type: ignore[no-untyped-call]


@contextmanager
def without_mkldnn() -> Iterator[None]:
    """The public `mkldnn.flags()` would also reset the settings that it is not given."""
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)
