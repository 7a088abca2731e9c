"""Every private part of PyTorch that ulpscope needs. A new release should break this file alone."""

import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache, partial, wraps
from typing import Any
from unittest import mock

import torch
from torch import nn, overrides
from torch.utils import _device, checkpoint
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode,
    _pop_mode,
    _pop_mode_temporarily,
    _push_mode,
)
from torch.utils._pytree import tree_map_only

__all__ = ["tree_map_only"]

# MKL detects the CPU in its first call of tanh, exp or the like. A second thread that joins that
# call can get a kernel with half the digits, so one value is computed here, on one thread.
torch.ones(1, dtype=torch.float32, device="cpu").tanh()

AnyDropout = nn.modules.dropout._DropoutNd
AnyBatchNorm = nn.modules.batchnorm._NormBase  # instance norm too

# The public attributes raise once a program has mixed `allow_tf32` with `fp32_precision`.
read_precision = torch._C._get_fp32_precision_getter
write_precision = torch._C._set_fp32_precision_setter
# The public setter imports the compiler, which takes seconds.
set_deterministic = torch._C._set_deterministic_algorithms

SAFE_SOFTMAX = torch.ops.aten._safe_softmax.default
LINEAR_WITH_ACTIVATION = torch.ops.aten._addmm_activation.default
SOFTMAX_GRADIENT = torch.ops.aten._softmax_backward_data.default
LOG_SOFTMAX_GRADIENT = torch.ops.aten._log_softmax_backward_data.default
NORM_OF_EACH = torch.ops.aten._foreach_norm.Scalar
copy_each = torch._foreach_copy_
# The function that names the devices on which an optimizer updates all its weights as one list.
FOREACH_DEVICES = sys.modules["torch.optim.optimizer"], "_get_foreach_kernels_supported_devices"
# Each kind of checkpoint passes one of these, as its second argument, the function to run again.
CHECKPOINT_STARTS = (
    (checkpoint.CheckpointFunction, "forward"),
    (checkpoint._CheckpointFrame, "__init__"),
)
# TorchScript's functions and methods. Newer releases may have neither.
SCRIPTED = [
    kind for name in ("ScriptFunction", "ScriptMethod") if (kind := getattr(torch, name, None))
]
# Earlier releases let attention's fused kernels take both a mask and `is_causal`.
REFUSES_MASK_WITH_IS_CAUSAL = torch.__version__ >= "2.14"

_C: Any = torch._C
_KEYS, _frames = _C.DispatchKey, _C._dynamo.eval_frame
# Kernels that call other operations, though PyTorch does not count them as composite.
_LAYERS = ("aten::_transformer_encoder_layer_fwd", "aten::_native_multi_head_attention")
_NESTED_LAYERS = (*_LAYERS, "aten::linear")
_DISTANCES = "aten::_euclidean_dist"  # cdist's matrix product

Handler = Callable[[Any, Any, Any], Any]  # takes an operation, its args and its kwargs


class Patch:
    """Replaces a function of a module or class while any thread is inside `with patch:`.

    It is for the places where PyTorch has no hook. `replacement` gets the original function, and
    then the call's arguments. Every thread calls it, so it must check whose call it is.
    """

    def __init__(self, owner: object, name: str, replacement: Callable[..., Any]) -> None:
        self._owner, self._name, self._replacement = owner, name, replacement
        self._open_blocks, self._lock, self._undo = 0, threading.Lock(), ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._open_blocks:
                replaced = self._in_place_of(getattr(self._owner, self._name))
                self._undo.enter_context(mock.patch.object(self._owner, self._name, replaced))
            self._open_blocks += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._open_blocks -= 1
            if not self._open_blocks:
                self._undo.close()

    def _in_place_of(self, original: Any) -> Any:
        @wraps(original)
        def replaced(*args: Any, **kwargs: Any) -> Any:
            return self._replacement(original, *args, **kwargs)

        return replaced


class ValuePatch(Patch):
    """For a class or a value. `replacement` gets the original, and returns its stand-in."""

    def _in_place_of(self, original: Any) -> Any:
        return self._replacement(original)


class DispatchMode(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Sees each low-level operation, after autograd and just before its kernel."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first operation imports the compiler, which takes seconds

    def __enter__(self) -> Any:
        _NEW_TENSOR.__enter__()
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        _NEW_TENSOR.__exit__()

    def dispatch(self, operation: Any, args: Any, kwargs: Any, is_compiled: bool) -> Any:
        """`is_compiled` says that the caller is inside a function given to `torch.compile`."""
        raise NotImplementedError

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Otherwise torch.compile would spend minutes on compiling ulpscope itself.
        compiler = _frames.set_eval_frame(None)
        if compiler:
            _count_a_compiled_frame()
        try:
            return self.dispatch(func, args, kwargs or {}, compiler is not None)
        finally:
            _frames.set_eval_frame(compiler)


def _count_a_compiled_frame() -> None:
    """With fullgraph=True, newer releases raise unless they have counted one."""
    if count := getattr(_frames, "set_fullgraph_compiled_frame_count", None):
        found = count(-1)
        count(found or 1)


class Interceptor:
    """Catches chosen operations above autograd, in one thread, wherever they are called from.

    A function mode would miss calls made inside other torch functions, and would turn off the
    fast path of transformer layers. This uses a dispatch key that PyTorch leaves unused.
    """

    def __init__(self, key_name: str) -> None:
        self._name, self._key = key_name, _C._parse_dispatch_key(key_name)
        self._handler: ContextVar[Handler | None] = ContextVar(key_name, default=None)
        self._libraries: list[Any] = []  # a registration lasts as long as its library
        self._caught: set[Any] = set()
        self._lock = threading.Lock()

    @contextmanager
    def catching(
        self, operations: Iterable[Any], handler: Handler, *, is_on: bool = True
    ) -> Iterator[None]:
        """If not `is_on`, it catches only in those parts of the block where it is `switched_on`."""
        with self._lock:
            self._register(set(operations) - self._caught)
        token = self._handler.set(handler)
        try:
            with self.switched_on() if is_on else nullcontext():
                yield
        finally:
            self._handler.reset(token)

    def switched_on(self) -> AbstractContextManager[object]:
        guard: AbstractContextManager[object] = _C._IncludeDispatchKeyGuard(self._key)
        return guard

    def _register(self, operations: set[Any]) -> None:
        library: Any = torch.library
        if not self._libraries:
            self._libraries = [library.Library("_", "IMPL"), library.Library("aten", "IMPL")]
            self._libraries[0].fallback(library.fallthrough_kernel, self._name)
        for operation in operations:
            self._libraries[1].impl(operation, partial(self._kernel, operation), self._name)
        self._caught |= operations

    def _kernel(self, operation: Any, /, *args: Any, **kwargs: Any) -> Any:
        compiler = _frames.set_eval_frame(None)
        try:
            with _C._ExcludeDispatchKeyGuard(_C.DispatchKeySet(self._key)):
                handler = self._handler.get()
                return handler(operation, args, kwargs) if handler else operation(*args, **kwargs)
        finally:
            _frames.set_eval_frame(compiler)


# An operation passes through the first before the second.
AUTOCAST_CALLS = Interceptor("TESTING_ONLY_GenericMode")
WHOLE_CALLS = Interceptor("TESTING_ONLY_GenericWrapper")

for _entry in (DispatchMode.__torch_dispatch__, Interceptor._kernel):
    _skip = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT)
    _frames.set_code_exec_strategy(_entry.__code__, _skip)


@cache
def autocast_operations() -> list[Any]:
    """Those that autocast treats specially on the CPU or on CUDA."""
    lists = map(_C._dispatch_get_registrations_for_dispatch_key, ("AutocastCPU", "AutocastCUDA"))
    names = [name[6:].partition(".") for each in lists for name in each if name[:6] == "aten::"]
    return [getattr(getattr(torch.ops.aten, name), form or "default") for name, _, form in names]


is_any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled


def is_off_for_cuda(tool: Any) -> bool:
    """Whether an autocast block or a `GradScaler` was made for CUDA, and is turned off."""
    device = tool.device if isinstance(tool, torch.autocast) else tool._device
    return device == "cuda" and not tool._enabled


def without_cpu_autocast() -> AbstractContextManager[object]:
    keys = _C.DispatchKeySet(_KEYS.AutocastCPU)
    guard: AbstractContextManager[object] = _C._ExcludeDispatchKeyGuard(keys)
    return guard


def unseen_by_modes() -> AbstractContextManager[object]:
    """In the block, no dispatch mode sees this thread's operations."""
    guard: AbstractContextManager[object] = torch._C._DisableTorchDispatch()
    return guard


@contextmanager
def in_this_thread_only(mode: DispatchMode) -> Iterator[None]:
    """`with mode:` also sets process-wide flags, which overlapping threads would leave set."""
    _push_mode(mode)
    try:
        yield
    finally:
        _pop_mode()


def _new_tensor(new: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Under a dispatch mode, PyTorch can't make a subclass of Tensor, such as a causal bias."""
    with ExitStack() as undo:
        while isinstance(_get_current_dispatch_mode(), DispatchMode):
            undo.enter_context(_pop_mode_temporarily())
        return new(*args, **kwargs)


_NEW_TENSOR = Patch(torch.Tensor, "__new__", _new_tensor)


def awaits_a_subclass(types: Iterable[type]) -> bool:
    """Whether a subclass among a function mode's `types` has yet to have its say in the call."""
    return any(each is not torch.Tensor for each in types) and _C._is_torch_function_enabled()


def active_modes() -> tuple[int, int]:
    """How many dispatch modes and function modes this thread is inside."""
    return torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()


def forms_of(name: str) -> list[Any]:
    """Every overload of the operation with this name."""
    packet = getattr(torch.ops.aten, name, None)
    return [getattr(packet, form) for form in packet.overloads()] if packet else []


@cache
def plain_form(operation: Any) -> Any:
    """For an in-place or `out=` form, the one that returns a new tensor. Otherwise itself."""

    def inputs(form: Any) -> list[tuple[str, str]]:
        return [(x.name, str(x.type)) for x in form._schema.arguments if x.name != "out"]

    if operation.namespace == "aten" and operation._schema.is_mutable:
        for form in forms_of(operation.overloadpacket.__name__.removesuffix("_")):
            is_plain = not form._schema.is_mutable and len(form._schema.returns) == 1
            if is_plain and inputs(form) == inputs(operation):
                return form
    return operation


@cache
def _has_kernel(operation: Any, key: Any) -> bool:
    name = operation.name()
    return bool(
        _C._dispatch_has_kernel(name) and _C._dispatch_has_kernel_for_dispatch_key(name, key)
    )


@cache
def is_composite(operation: Any) -> bool:
    """Whether PyTorch defines this operation in terms of others, as `linear` is by `addmm`."""
    return _has_kernel(operation, _KEYS.CompositeImplicitAutograd)


def run_in_parts(composite: Any, *args: Any, **kwargs: Any) -> Any:
    return composite._op_dk(_KEYS.CompositeImplicitAutograd, *args, **kwargs)


def run_portable_kernel(operation: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a kernel that all devices share, so that a mode sees the operations that it calls."""
    key = _KEYS.CompositeExplicitAutograd
    if not _has_kernel(operation, key):
        key = _KEYS.CompositeExplicitAutogradNonFunctional
    return operation._op_dk(key, *args, **kwargs)


_cuda: Any = torch.cuda
is_cuda_initialised: Callable[[], bool] = _cuda.is_initialized
has_real_gpu: Callable[[], int] = cache(_cuda.device_count)  # a virtual GPU does not hide it
# True in a process that was forked after CUDA was in use.
ignores_cuda_seeds: Callable[[], bool] = _cuda._is_in_bad_fork


def last_queued_seed() -> Any:
    """Until CUDA is initialised: the last seed, or the last thing that `queue_seed` was given."""
    if not (calls := _cuda._lazy_seed_tracker.get_calls()):
        return None
    call = calls[-1][0]
    return inspect.getclosurevars(call).nonlocals["seed"] if inspect.isfunction(call) else call


def queue_seed(call: Callable[[], None]) -> None:
    _cuda._lazy_seed_tracker.queue_seed(call, [])


@contextmanager
def queued_seeds_preserved() -> Iterator[None]:
    found = dict(vars(_cuda._lazy_seed_tracker))
    try:
        yield
    finally:
        vars(_cuda._lazy_seed_tracker).update(found)


def count_queued_state_changes() -> int:
    """The calls of `torch.cuda.set_rng_state`, `seed` and `seed_all` that wait for CUDA."""
    names = (getattr(call, "__qualname__", "") for call, _ in _cuda._queued_calls)
    return sum(name.startswith(("set_rng_state.", "seed.", "seed_all.")) for name in names)


@contextmanager
def _never_entered() -> Iterator[None]:
    yield


def is_inside_fork_rng() -> bool:
    """An open block shows only as one more reference to that function than an unused one has."""
    functions = torch.random.fork_rng, _never_entered
    forks, unused = (sys.getrefcount(inspect.unwrap(each)) for each in functions)
    return forks > unused


def may_have_used_fork_rng() -> bool:
    """Whether any call may have been made since `forget_fork_rng`. In PyTorch 2.11, always.

    A call leaves its device's module in a cache. So if a new call misses it, there was no other.
    """
    cache, accelerator = torch.get_device_module, torch.accelerator.current_accelerator()
    kinds, misses = {"cuda", accelerator.type if accelerator else "cuda"}, cache.cache_info().misses
    for kind in kinds:
        with torch.random.fork_rng(enabled=False, device_type=kind):
            pass
    if cache.cache_info().misses < misses + len(kinds):
        return True
    forget_fork_rng()
    return False


forget_fork_rng = torch.get_device_module.cache_clear


def holds_own_values(tensor: torch.Tensor) -> bool:
    """False for stand-ins, such as the compiler's fake tensors and those inside `vmap`."""
    if _C._functorch.is_functorch_wrapped_tensor(tensor) or tensor._is_zerotensor():
        return False
    return type(tensor) is torch.Tensor or not _C._dispatch_keys(tensor).has(_KEYS.Python)


def shares_memory(tensor: torch.Tensor, values: Iterable[Any]) -> bool:
    """Whether another tensor among the values lies in this one's storage."""
    others = (x for x in values if isinstance(x, torch.Tensor) and x is not tensor)
    return any(_C._is_alias_of(tensor, other) for other in others)


def is_fused_layer(operation: Any) -> bool:
    """Whether it is the fast path of one of PyTorch's transformer layers."""
    return operation._name in _LAYERS


def kernel_made_of_parts(operation: Any, args: Any, with_layers: bool) -> Callable[..., Any] | None:
    """The operation's kernel, if it only calls other operations, which a mode can then see."""
    name = operation._name
    if not (is_composite(operation) or name in (*_LAYERS, _DISTANCES)):
        return None
    tensors = [each for each in args if isinstance(each, torch.Tensor)]
    if not all(map(holds_own_values, tensors)):
        return None  # a subclass, such as a jagged tensor, has its own way with the operation
    if name == _DISTANCES:
        return partial(run_portable_kernel, operation)
    if any(each.is_nested for each in tensors):
        key = _KEYS.NestedTensorCPU if with_layers and name in _NESTED_LAYERS else None
    elif name in _LAYERS:
        key = _KEYS.CPU if with_layers else None
    else:
        key = _KEYS.CompositeImplicitAutograd
    is_for_cpu = key != _KEYS.CompositeImplicitAutograd
    if key is None or (is_for_cpu and not tensors[0].is_cpu):
        return None
    if name == "aten::linear" and not is_for_cpu:
        return partial(_with_tracked_views, operation)
    return partial(operation._op_dk, key)


def _with_tracked_views(operation: Any, *args: Any, **kwargs: Any) -> Any:
    """`linear` picks mm or bmm by whether a view of its weight requires a gradient."""
    with _C._SetExcludeDispatchKeyGuard(_KEYS.ADInplaceOrView, False):
        return run_in_parts(operation, *args, **kwargs)


def attention_backends_in_order() -> list[int]:
    """As `sdpa_kernel(..., set_priority=True)` left them: values of `SDPBackend`."""
    return list(_C._get_sdp_priority_order())


def attention_in_parts(*args: Any, **kwargs: Any) -> Any:
    """PyTorch's math backend, which is two matrix products and a softmax."""
    return torch._scaled_dot_product_attention_math(*args, **kwargs)[0]


def backward_pass_number() -> int:
    """Each backward pass has its own. Outside any, it is -1."""
    return int(torch._C._current_graph_task_id())


def in_backward_pass() -> bool:
    return backward_pass_number() != -1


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


COMPILED_PART = "_orig_mod"  # the name under which torch.compile's wrapper holds a module


def is_compiled(module: nn.Module) -> bool:
    """Whether torch.compile wraps the module or its forward, or `module.compile()` was called."""
    is_forward_wrapped = hasattr(module.forward, "_torchdynamo_orig_callable")
    return COMPILED_PART in module._modules or is_forward_wrapped or compiles_its_hooks(module)


def compiles_its_hooks(module: nn.Module) -> bool:
    return getattr(module, "_compiled_call_impl", None) is not None


def viewed_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def compiled_original(function: object) -> object | None:
    """What `torch.compile` was given, if it returned this function."""
    return getattr(function, "_torchdynamo_orig_callable", None)


def is_torch_machinery(kind: type) -> bool:
    """Whether its objects belong to PyTorch's compiler or dispatcher, and not to any one model."""
    return kind.__module__.startswith(("torch._", "torch.fx.", "torch.export.", "torch.library"))


def gradient_hooks(tensor: torch.Tensor) -> list[dict[int, Any]]:
    """The tables that `register_hook` and `register_post_accumulate_grad_hook` have made."""
    tables = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return [each for each in tables if each is not None]


def scripted_attributes(module: Any) -> list[str]:
    """The names of the attributes and children that TorchScript keeps in C++ for this module."""
    if not (kind := vars(module).get("_concrete_type")):
        return []
    return [*kind.get_attributes(), *(name for name, _ in kind.get_modules())]


def version_of(tensor: torch.Tensor) -> int | None:
    """Autograd's count of the writes to it, which a tensor made in inference mode lacks."""
    try:
        return tensor._version
    except RuntimeError:
        return None


def set_version(tensor: torch.Tensor, version: int | None) -> None:
    """A backward pass fails if the count has changed since the forward pass."""
    _C._autograd._unsafe_set_version_counter((tensor,), (version,))


@cache
def written_arguments(operation: Any) -> list[tuple[int, str]]:
    """The position and the name of each argument that the operation may write to."""
    return [
        (position, each.name)
        for position, each in enumerate(operation._schema.arguments)
        # Batch norm updates its statistics, though its schema does not say so.
        if (each.alias_info and each.alias_info.is_write) or each.name.startswith("running_")
    ]


def is_in_place(operation: Any) -> bool:
    return bool(operation._schema.is_mutable)


def unseen_by_functions() -> AbstractContextManager[object]:
    """In the block, no function mode sees this thread's calls."""
    guard: AbstractContextManager[object] = torch._C.DisableTorchFunction()
    return guard


def as_subclass(tensor: torch.Tensor, kind: type[torch.Tensor]) -> torch.Tensor:
    """The public method would give a view, and a model's weights are not views."""
    return torch.Tensor._make_subclass(kind, tensor)


# What a virtual GPU needs.
parse_to = _C._nn._parse_to
constructors: Callable[[], set[Any]] = _device._device_constructors  # they take the default device
tensor_text: Callable[..., str] = torch._tensor_str._str
PACKINGS = torch._pack_padded_sequence, torch._pad_packed_sequence
CUDA_IS_INITIALISED = torch.cuda, "_initialized"  # a checkpoint reads it directly
GROUP_BY_DEVICE = _C, "_group_tensors_by_device_and_dtype"
BACKWARD_PASS = torch.autograd, "_engine_run_backward"
CUSTOM_GRADIENT = torch.autograd.function.BackwardCFunction, "apply"
SAVED_TENSOR_HOOKS = _C._autograd, "_push_saved_tensors_default_hooks"
_is_wrapped = _C._functorch.is_functorch_wrapped_tensor
_storage_address = _C._storage_address
in_functional_transform: Callable[[], bool] = _C._are_functorch_transforms_active
_PLAIN_TENSORS, _LISTS = {torch.Tensor, nn.Parameter}, {list, tuple, torch.Size}
_PLAIN_VALUES = {int, float, bool, str, slice, type(None), type(...), torch.dtype}
COMPILER = "torch._dynamo"
_SPARSE_PARTS = {
    torch.sparse_coo: ("_values", "_indices"),
    **dict.fromkeys(
        (torch.sparse_csr, torch.sparse_bsr), ("values", "crow_indices", "col_indices")
    ),
    **dict.fromkeys(
        (torch.sparse_csc, torch.sparse_bsc), ("values", "ccol_indices", "row_indices")
    ),
}


def storages_of(tensor: torch.Tensor) -> list[torch.UntypedStorage]:
    """The CPU's memory behind a tensor of any kind, such as a sparse one or one inside `vmap`."""
    with _C.DisableTorchFunction():
        while _is_wrapped(tensor):
            tensor = _C._functorch.get_unwrapped(tensor)
        if not tensor.is_cpu:
            return []
        if _C._has_storage(tensor):
            return [tensor.untyped_storage()]
        with unseen_by_modes(), _C._DisableFuncTorch(), torch.no_grad():
            parts = _SPARSE_PARTS.get(tensor.layout, ())
            return [getattr(tensor, part)().untyped_storage() for part in parts]


class Storages:
    """A weak set of storages, kept by address, so that it is quick to ask about a tensor."""

    def __init__(self) -> None:
        self._kept: dict[int, weakref.ref[torch.UntypedStorage]] = {}

    def add(self, storage: torch.UntypedStorage) -> None:
        if (address := storage._cdata) not in self._kept:
            self._kept[address] = weakref.ref(storage, partial(self._kept.pop, address))

    def put(self, tensor: torch.Tensor, is_in: bool = True) -> None:
        if is_in and _C._has_storage(tensor) and _storage_address(tensor) in self._kept:
            return  # a view, or a result in place
        for storage in storages_of(tensor):
            if is_in:
                self.add(storage)
            else:
                self._kept.pop(storage._cdata, None)

    def __contains__(self, storage: torch.UntypedStorage) -> bool:
        return storage._cdata in self._kept

    def holds(self, tensor: torch.Tensor) -> bool:
        if _C._has_storage(tensor) and not _is_wrapped(tensor):
            return _storage_address(tensor) in self._kept
        return any(each in self for each in storages_of(tensor)[:1])

    def surely_lacks(self, values: Iterable[Any]) -> bool:
        """A quick look, for every call of a program. Anything unusual among the values is a no."""
        for value in values:
            kind = type(value)
            if kind in _PLAIN_TENSORS:
                try:
                    if _storage_address(value) in self._kept:
                        return False
                except NotImplementedError:  # it has no storage of its own
                    return False
            elif kind not in _PLAIN_VALUES and not (kind in _LISTS and self.surely_lacks(value)):
                return False
        return True


@cache
def argument_names(operation: Any) -> list[str]:
    return [each.name for each in operation._schema.arguments]


def chosen_default_device() -> torch.device | None:
    """The device of `torch.set_default_device`, or of an open `with torch.device(...)`."""
    lowest = _C._get_function_stack_at(0) if _C._len_torch_function_stack() else None
    return lowest.device if isinstance(lowest, _device.DeviceContext) else None


def run_inside(mode: DispatchMode, function: Any, args: Any, kwargs: Any) -> Any:
    """Call the function inside this dispatch mode, which may be on already."""
    is_on = mode in map(_C._get_dispatch_stack_at, range(_C._len_torch_dispatch_stack()))
    with WHOLE_CALLS.switched_on():
        if is_on:
            return function(*args, **kwargs)
        with in_this_thread_only(mode):
            return function(*args, **kwargs)


def run_outside(mode: DispatchMode, function: Any, args: Any, kwargs: Any) -> Any:
    """Call the function without this dispatch mode, if that is the innermost one."""
    # With no mode left, `torch.compile` would start to compile the function.
    if _frames.get_eval_frame_callback():
        _count_a_compiled_frame()
    elif _C._len_torch_dispatch_stack():
        innermost = _C._pop_torch_dispatch_stack(None)  # quicker than looking first
        try:
            if innermost is mode:
                return function(*args, **kwargs)
        finally:
            _C._push_on_torch_dispatch_stack(innermost)
    return function(*args, **kwargs)


@contextmanager
def inside(mode: Any) -> Iterator[None]:
    """Turn a function mode on, unless it is on already. It is off in a call that it handles."""
    modes: Any = overrides
    with ExitStack() as undo:
        if _C._is_torch_function_all_disabled():
            undo.enter_context(_C._EnableTorchFunction())
        if mode not in modes._get_current_function_mode_stack():
            undo.enter_context(mode)
        yield


@contextmanager
def outside(function_mode: object, dispatch_mode: object = None) -> Iterator[None]:
    """Leave each of these modes for the block, if it is the innermost of its kind."""
    modes: Any = overrides
    with ExitStack() as undo:
        if modes._get_current_function_mode() is function_mode:
            undo.enter_context(modes._pop_mode_temporarily())
        if dispatch_mode and _get_current_dispatch_mode() is dispatch_mode:
            undo.enter_context(_pop_mode_temporarily())
        yield
