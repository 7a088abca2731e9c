"""`torch.autocast("cuda")` on an emulated GPU, whose tensors live on the CPU.

In `emulate`, a model may name the device itself or take it from a tensor, so "cuda" and "cpu" are
one switch. The operations that it casts are those that PyTorch lists for CUDA.
"""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ulpscope import torch_internals
from ulpscope.ops.dot import recurrent
from ulpscope.torch_internals import Patch
from ulpscope.traces.agreement import names
from ulpscope.traces.capture import EMULATION, all_on_gpu, note_guess
from ulpscope.traces.events import Trace

_TO_HALF = names("""
    _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d conv_transpose3d
    convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm
    chain_matmul linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    scaled_dot_product_attention
""")
# A name counts only if the installed PyTorch casts it: rms_norm joined this list in 2.12.
_TO_FLOAT32 = names("""
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow softplus
    layer_norm native_layer_norm group_norm frobenius_norm nuclear_norm cosine_similarity
    poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss kl_div l1_loss
    smooth_l1_loss huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
    triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm
    logsumexp upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
    _upsample_nearest_exact2d _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d
    _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d _upsample_bicubic2d_aa norm
    rms_norm linalg_matrix_sqrth
""")
# These are asked for a float32 result, unless the caller has named a dtype.
_WITH_DTYPE = names(
    "prod softmax log_softmax cumprod cumsum linalg_vector_norm linalg_matrix_norm sum"
)
_TO_WIDEST = names(
    "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"
)
_DEVICES = ("cpu", "cuda")
# For each weight that was cast: the last backward pass in which it got a gradient.
_LAST_BACKWARD_PASS: Any = WeakIdKeyDictionary()
_OFF_BY_CHOICE: WeakSet[Any] = WeakSet()  # what was made inside a block with `enabled=False`
_IS_IGNORED = ContextVar("autocast_is_ignored", default=False)


@contextmanager
def patched() -> Iterator[None]:
    """What `emulate` and a virtual GPU both need of PyTorch's classes for mixed precision."""
    with _CREATE, _ENTER, _EXIT, _CREATE_SCALER, _SCALE:
        yield


def doubt_outer_block() -> None:
    """Of a `torch.autocast("cuda")` that PyTorch turned off, only the count of open ones shows."""
    depth = torch.autocast_increment_nesting() - 1
    torch.autocast_decrement_nesting()
    is_hidden = depth > sum(map(torch.is_autocast_enabled, _DEVICES))
    if is_hidden and not torch_internals.has_real_gpu():
        note_guess("autocast from outside the block")


@contextmanager
def as_on_cuda() -> Iterator[None]:
    """In the block, autocast acts on this thread's CPU tensors as it does on CUDA's."""
    with patched(), ExitStack() as undo:
        for device in filter(torch.is_autocast_enabled, _DEVICES):
            undo.enter_context(_mirrored(device))
        yield


@contextmanager
def without_a_gpu(enabled_in: torch.dtype | None) -> Iterator[None]:
    """As `as_on_cuda`, outside an emulation. `enabled_in` turns autocast on for the whole block."""
    with ExitStack() as undo:
        undo.callback(EMULATION.reset, EMULATION.set(all_on_gpu() or Trace("CPU", False)))
        undo.enter_context(as_on_cuda())
        if enabled_in:
            undo.enter_context(torch.autocast("cuda", enabled_in))
        yield


@contextmanager
def ignored() -> Iterator[None]:
    """In the block, autocast is off on any device, even where a model turns it on itself."""
    with _ENTER, _EXIT, ExitStack() as undo:
        undo.callback(_IS_IGNORED.reset, _IS_IGNORED.set(True))
        for device in _DEVICES:
            undo.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            torch.set_autocast_enabled(device, False)
        yield


@contextmanager
def _mirrored(device: str) -> Iterator[None]:
    """Give the other device this one's setting, and cast by CUDA's rules."""
    other = "cuda" if device == "cpu" else "cpu"
    with ExitStack() as undo:
        undo.callback(torch.set_autocast_enabled, other, torch.is_autocast_enabled(other))
        undo.callback(torch.set_autocast_dtype, other, torch.get_autocast_dtype(other))
        torch.set_autocast_enabled(other, torch.is_autocast_enabled(device))
        torch.set_autocast_dtype(other, torch.get_autocast_dtype(device))
        if torch.is_autocast_enabled(device):
            undo.enter_context(_casting())
        yield


def for_call_on_gpu() -> AbstractContextManager[object]:
    """On a virtual GPU the two switches stay apart, and a call there heeds only CUDA's."""
    undo = ExitStack()
    if torch.is_autocast_enabled("cuda"):
        undo.enter_context(_casting())
    if torch.is_autocast_enabled("cpu"):
        undo.enter_context(torch_internals.without_cpu_autocast())
    return undo


def _casting() -> AbstractContextManager[None]:
    caught = [*torch_internals.autocast_operations(), *recurrent.ROUTES]
    return torch_internals.AUTOCAST_CALLS.catching(caught, _cast_and_run)


def _cast_and_run(operation: Any, args: Any, kwargs: Any) -> Any:
    if not torch.is_autocast_enabled("cpu" if all_on_gpu() else "cuda"):
        return operation(*args, **kwargs)
    name, dtype = operation.overloadpacket.__name__, None
    if name in recurrent.LAYERS and torch.backends.cudnn.enabled:
        dtype = torch.float16  # cuDNN does so even under bfloat16 autocast
    elif name in _TO_HALF or name in recurrent.LAYERS:
        dtype = torch.get_autocast_dtype("cuda")
    elif name in _TO_FLOAT32:
        dtype = torch.float32
    elif name in _TO_WIDEST:
        is_wide = any(_is_castable(x) and x.dtype == torch.float32 for x in args)
        dtype = torch.float32 if is_wide else torch.get_autocast_dtype("cuda")
    elif name in _WITH_DTYPE and _is_castable(args[0]):
        if not any(isinstance(x, torch.dtype) for x in (*args, *kwargs.values())):
            kwargs = kwargs | {"dtype": torch.float32}
    elif name == "binary_cross_entropy":
        raise RuntimeError("on CUDA, binary_cross_entropy refuses autocast: use it with logits")
    with torch_internals.without_cpu_autocast():
        if dtype:
            args = torch_internals.tree_map_only(
                Tensor, lambda x: _cast(x, dtype) if _is_castable(x) else x, args
            )
        return operation(*args, **kwargs)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """CUDA keeps one cast of a weight, and adds its gradients in half precision. This does not."""

    def note_gradient(_: Tensor) -> None:
        if _LAST_BACKWARD_PASS.get(tensor) == torch_internals.backward_pass_number():
            note_guess("autocast of a weight that is used twice")
        _LAST_BACKWARD_PASS[tensor] = torch_internals.backward_pass_number()

    cast = tensor.to(dtype)
    if cast.requires_grad and tensor.is_leaf and cast is not tensor:
        cast.register_hook(note_gradient)  # type: ignore[no-untyped-call]
    return cast


def _is_castable(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.itemsize <= 4


def _create(
    create: Any,
    block: Any,
    device_type: Any,
    dtype: Any = None,
    enabled: bool = True,
    cache_enabled: bool | None = None,
) -> None:
    """Without a GPU, PyTorch would turn autocast("cuda") off as soon as it is made."""
    if all_on_gpu() and str(device_type).startswith("cuda"):
        device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
    create(block, device_type, dtype, enabled, cache_enabled)
    if not enabled:
        _OFF_BY_CHOICE.add(block)


def _create_scaler(create: Any, scaler: Any, *args: Any, **kwargs: Any) -> None:
    create(scaler, *args, **kwargs)
    if not inspect.signature(create).bind(scaler, *args, **kwargs).arguments.get("enabled", True):
        _OFF_BY_CHOICE.add(scaler)


def _may_be_on_with_a_gpu(tool: Any) -> bool:
    """Whether PyTorch may have turned this autocast block or scaler off, as it found no GPU."""
    is_off = torch_internals.is_off_for_cuda(tool) and tool not in _OFF_BY_CHOICE
    return is_off and not torch_internals.has_real_gpu()


def _scale(scale: Any, scaler: Any, outputs: Any) -> Any:
    if _may_be_on_with_a_gpu(scaler):
        note_guess("GradScaler")
    return scale(scaler, outputs)


def _enter(enter: Any, block: Any) -> Any:
    result = enter(block)
    if _IS_IGNORED.get():
        torch.set_autocast_enabled(block.device, False)
    if _may_be_on_with_a_gpu(block):
        note_guess("autocast from outside the block")
    if all_on_gpu() and block.device in _DEVICES:
        mirror = _mirrored(block.device)
        mirror.__enter__()
        vars(block).setdefault("mirrors", []).append(mirror)
    return result


def _exit(leave: Any, block: Any, *error: Any) -> Any:
    if all_on_gpu() and vars(block).get("mirrors"):
        block.mirrors.pop().__exit__(None, None, None)
    return leave(block, *error)


_CREATE = Patch(torch.autocast, "__init__", _create)
_ENTER = Patch(torch.autocast, "__enter__", _enter)
_EXIT = Patch(torch.autocast, "__exit__", _exit)
_CREATE_SCALER = Patch(torch.GradScaler, "__init__", _create_scaler)
_SCALE = Patch(torch.GradScaler, "scale", _scale)
