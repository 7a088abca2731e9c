"""What a virtual GPU's tensors say about their device, and how they get there and back.

This works above autograd, on the calls that a program makes. Their arithmetic is done below it.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ulpscope import torch_internals
from ulpscope.devices import autocast
from ulpscope.devices.virtual_cuda import CUDA, CudaGenerator, as_device, refuse
from ulpscope.torch_internals import in_functional_transform
from ulpscope.traces import residence
from ulpscope.traces.calls import all_tensors, tensors_among
from ulpscope.traces.mixing import type_name
from ulpscope.traces.residence import Placement

_T: Any = Tensor
_CPU = torch.device("cpu")
_MOVE = "ulpscope_move"  # marks a step of a backward pass that changes device
# What a tensor on the GPU answers.
_ANSWERS = {
    _T.device.__get__: CUDA,
    _T.is_cuda.__get__: True,
    _T.is_cpu.__get__: False,
    _T.get_device: 0,
    torch.get_device: 0,
}
# These are most of a model's calls, and are passed on at once.
_SAME_ON_ANY_DEVICE = {_T.shape.__get__, _T.dtype.__get__, _T.ndim.__get__, _T.size, _T.dim}
_BACKWARD_PASSES = Tensor.backward, torch.autograd.backward, torch.autograd.grad
# Given a tensor and no device, these stay on its device. Other constructors take the default one.
_CONVERSIONS = ("tensor", "as_tensor", "asarray", "sparse_")


class Tensors(TorchFunctionMode):
    def __init__(self, placement: Placement) -> None:
        super().__init__()
        self.placement = placement

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        placement, kwargs = self.placement, kwargs or {}
        if func in _SAME_ON_ANY_DEVICE:
            return func(*args, **kwargs)
        if not (func in _NEED_A_LOOK or placement.call_is_on_gpu or in_functional_transform()):
            # Most calls on the CPU end here, so this path is kept short.
            lacks = placement.card.storages.surely_lacks
            if lacks(args) and (
                not kwargs or (_PLACING.isdisjoint(kwargs) and lacks(kwargs.values()))
            ):
                return torch_internals.run_outside(placement.dispatch_mode, func, args, kwargs)
        if residence.virtual() is not placement:  # an inner block is open, or this one has ended
            return func(*args, **kwargs)
        if func in _ANSWERS and placement.holds(args[0]):
            return _ANSWERS[func]
        if types and torch_internals.awaits_a_subclass(types):
            return NotImplemented  # it goes first, and the calls that it makes come here
        if func in _SPECIAL:
            return _SPECIAL[func](self, func, *args, **kwargs)
        if func in _BACKWARD_PASSES:
            return func(*args, **kwargs)  # each of its steps runs where its own tensors are
        if kwargs.get("pin_memory"):
            return _pin(self, func, self.call(func, args, kwargs | {"pin_memory": False}))
        return self.call(func, args, kwargs)

    def call(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Run it on the device that it names, or else where its tensors are."""
        device, holds = kwargs.get("device"), self.placement.holds
        if device is None and func in torch_internals.constructors() and kwargs.get("out") is None:
            device = torch_internals.chosen_default_device()
            if device is None and not func.__name__.startswith(_CONVERSIONS):
                device = _CPU
            elif device is None:
                given = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
                device = CUDA if any(map(holds, given)) else _CPU
        if device is None:
            places = [*map(holds, all_tensors((*args, *kwargs.values())))]
            on_gpu = any(places)
            if on_gpu and not all(places) and func != _T.data.__set__:
                args = [*map(self._with_gradient_sent_home, args)]
            return self._run(func, args, kwargs, on_gpu)
        device = as_device(device)
        if device.type not in ("cpu", "cuda"):
            return func(*args, **kwargs)
        on_gpu = device.type == "cuda"
        if on_gpu and not func.__name__.startswith(_CONVERSIONS):  # as in `empty_like`
            args = [torch.empty_like(x, device=_CPU) if _is_meta(x) else x for x in args]
        args = [self.moved(x, on_gpu) if isinstance(x, Tensor) else x for x in args]
        # A conversion may share an array's memory, so its result is moved afterwards.
        is_converted = func in (torch.as_tensor, torch.asarray) and not tensors_among(args)
        output = self._run(func, args, kwargs | {"device": _CPU}, on_gpu and not is_converted)
        return self.moved(output, on_gpu) if isinstance(output, Tensor) else output

    def _run(self, func: Any, args: Any, kwargs: Any, on_gpu: bool) -> Any:
        placement = self.placement
        found = placement.call_is_on_gpu, placement.generator
        try:
            placement.call_is_on_gpu = on_gpu
            if on_gpu and args and type(args[-1]) is CudaGenerator:  # as in `poisson(x, own)`
                args, kwargs = args[:-1], kwargs | {"generator": args[-1]}
            if (generator := kwargs.get("generator")) is not None:
                _check_generator(generator, on_gpu)
                if on_gpu:
                    placement.generator, kwargs = generator, kwargs | {"generator": None}
            if not on_gpu:
                # Under any dispatch mode, PyTorch computes a few operations in another way.
                return torch_internals.run_outside(placement.dispatch_mode, func, args, kwargs)
            if not torch_internals.is_any_autocast_enabled():
                return torch_internals.run_inside(placement.dispatch_mode, func, args, kwargs)
            with autocast.for_call_on_gpu():
                return torch_internals.run_inside(placement.dispatch_mode, func, args, kwargs)
        except NotImplementedError as error:
            missing = re.match("Could not run '(.+?)' with arguments from the '.*CPU'", str(error))
            if missing and on_gpu:
                refuse(f"the kernel of {missing[1]}, which has none for the CPU")
            raise
        finally:
            placement.call_is_on_gpu, placement.generator = found

    def moved(self, tensor: Tensor, on_gpu: bool) -> Tensor:
        """The tensor if it is there already, and otherwise a copy whose gradient goes back."""
        if self.placement.holds(tensor) == on_gpu:
            return tensor
        with self.placement.trace.paused():
            copy = tensor.to(_CPU, copy=True)
        self.placement.put(copy, on_gpu)
        return self._sending_gradient(copy, not on_gpu)

    def _with_gradient_sent_home(self, value: Any) -> Any:
        """A number on the CPU may take part in a call on the GPU. Its gradient is the CPU's."""
        is_tracked = isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()
        if is_tracked and not self.placement.holds(value) and not value.ndim:
            return self._sending_gradient(value.view(()), False)
        return value

    def _sending_gradient(self, tensor: Tensor, to_gpu: bool) -> Tensor:
        def send(gradients: Any, _: object) -> Any:
            if gradients[0] is None or not residence.virtual():
                return None
            return (gradients[0].to(CUDA if to_gpu else _CPU),)

        node: Any = tensor.grad_fn
        if node:
            node.register_hook(send)
            node.metadata[_MOVE] = True
        return tensor


def may_reach_gpu(outputs: Any) -> bool:
    """Whether a backward pass from these meets a move, a leaf on the GPU or a custom gradient."""
    if not all(isinstance(x, Tensor) and not residence.is_on_gpu(x) for x in outputs):
        return True
    waiting, seen = [x.grad_fn for x in outputs], {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
            leaf = getattr(node, "variable", None)
            if is_custom or _MOVE in node.metadata or residence.is_on_gpu(leaf):
                return True
            waiting += [each for each, _ in node.next_functions]
    return False


def _is_meta(value: Any) -> bool:
    """Such a tensor can't be moved, but it can give its shape to a new one."""
    return isinstance(value, Tensor) and value.is_meta


def _check_generator(generator: Any, on_gpu: bool) -> None:
    if isinstance(generator, CudaGenerator) != on_gpu:
        wanted, found = ("cuda", "cpu") if on_gpu else ("cpu", "cuda")
        raise RuntimeError(f"Expected a '{wanted}' device type for generator but found '{found}'")


def _parse_to(mode: Tensors, _: object, *args: Any, **kwargs: Any) -> Any:
    """The device, dtype, `non_blocking` and memory format in the arguments of `to`."""
    if args and isinstance(other := args[0], Tensor):
        args = CUDA if mode.placement.holds(other) else other.device, other.dtype, *args[1:]
    elif args and type(args[0]) is int:
        args = as_device(args[0]), *args[1:]
    if kwargs.get("device") is not None:
        kwargs["device"] = as_device(kwargs["device"])
    return torch_internals.parse_to(*args, **kwargs)


def _to(mode: Tensors, _: object, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    copy = kwargs.pop("copy", False)
    if len(args) > 2 and type(args[-1]) is type(args[-2]) is bool:
        args, copy = args[:-1], args[-1]
    device, dtype, _, layout = _parse_to(mode, None, *args, **kwargs)
    if device is not None and as_device(device).type in ("cpu", "cuda"):
        tensor, device = mode.moved(tensor, device.type == "cuda"), _CPU
    options = {"memory_format": layout} if layout else {}
    return mode.call(Tensor.to, (tensor, device, dtype, False, copy), options)


def _cuda(
    mode: Tensors, _: object, tensor: Tensor, device: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if (device := as_device(CUDA if device is None else device)).type != "cuda":
        raise RuntimeError("Invalid device, must be cuda device")
    return _to(mode, None, tensor, device, None, *args, **kwargs)


def _cpu(mode: Tensors, _: object, tensor: Tensor, **options: Any) -> Any:
    return _to(mode, None, tensor, _CPU, **options)


def _type_as(mode: Tensors, _: object, tensor: Tensor, other: Tensor) -> Any:
    return _to(mode, None, tensor, other)


def _type(mode: Tensors, func: Any, tensor: Tensor, dtype: Any = None, *_: Any, **__: Any) -> Any:
    if dtype is None:
        return type_name(tensor, mode.placement.holds(tensor))
    if not isinstance(dtype, torch.dtype):
        name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
        tensor, dtype = mode.moved(tensor, ".cuda." in name), name.replace(".cuda.", ".")
    return mode.call(func, (tensor, dtype), {})


def _write(mode: Tensors, func: Any, target: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`copy_` and assignment may cross devices, and a gradient must then find its way back."""
    on_gpu = mode.placement.holds(target)
    values = [mode.moved(x, on_gpu) if getattr(x, "requires_grad", False) else x for x in args]
    return mode.call(func, (target, *values), kwargs)


def _to_numpy(mode: Tensors, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if mode.placement.holds(tensor) and not kwargs.get("force"):
        raise TypeError(
            "can't convert cuda:0 device type tensor to numpy. "
            "Use Tensor.cpu() to copy the tensor to host memory first."
        )
    return func(mode.moved(tensor, False), *args, **kwargs)


def _print(mode: Tensors, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not mode.placement.holds(tensor) or (args and (args[0] or not tensor.ndim)):
        return func(tensor, *args, **kwargs)  # `format` shows a number by itself
    with mode, mode.placement.trace.paused():  # PyTorch's own printer then asks for the device
        return str(tensor) if args else torch_internals.tensor_text(tensor, **kwargs)


def _pin(mode: Tensors, _: object, tensor: Tensor, *__: Any) -> Any:
    if mode.placement.holds(tensor):
        kind = type_name(tensor, True)
        raise RuntimeError(f"cannot pin '{kind}' only dense CPU tensors can be pinned")
    if not _is_pinned(mode, None, tensor):
        tensor = tensor.clone()
        mode.placement.card.pinned.put(tensor)
    return tensor


def _is_pinned(mode: Tensors, _: object, tensor: Tensor, *__: Any) -> bool:
    return mode.placement.card.pinned.holds(tensor)


def _with_lengths_on_cpu(mode: Tensors, func: Any, *args: Any, **kwargs: Any) -> Any:
    if residence.is_on_gpu(args[1]):
        raise RuntimeError("'lengths' argument should be a 1D CPU int64 tensor, but got cuda:0")
    data, lengths = mode.call(func, args, kwargs)
    return data, mode.moved(lengths, False)


def _name_device(_: object, func: Any, *args: Any, **kwargs: Any) -> Any:
    """A bare index means a GPU, even in a build of PyTorch that has no CUDA."""
    return func("cuda", *args) if args and type(args[0]) is int else func(*args, **kwargs)


def _gradient(mode: Tensors, func: Any, tensor: Tensor) -> Any:
    """A gradient that is all zeros may have been made from no tensor, and so on no device."""
    gradient = func(tensor)
    if mode.placement.holds(tensor):
        mode.placement.put(gradient)
    return gradient


def _called_directly(mode: Tensors, func: Any, *args: Any, **kwargs: Any) -> Any:
    """A norm's rule covers its public function, which hides the statistics and may pick cuDNN."""
    if any(map(residence.is_on_gpu, args)):
        mode.placement.trace.note_guess(func.__name__)
    return mode.call(func, args, kwargs)


def _meshgrid(mode: Tensors, func: Any, *args: Any, **kwargs: Any) -> Any:
    """It only makes views, so no low-level operation sees its tensors together."""
    if len({*map(mode.placement.holds, all_tensors(args))}) > 1:
        raise RuntimeError("meshgrid expects all tensors to have the same device")
    return mode.call(func, args, kwargs)


def _split(mode: Tensors, func: Any, *args: Any, **kwargs: Any) -> Any:
    if any(map(residence.is_on_gpu, args[1:])):
        raise RuntimeError("tensor_split expected tensor_indices_or_sections to be on cpu")
    return mode.call(func, args, kwargs)


_SPECIAL: dict[Any, Callable[..., Any]] = {
    torch.device: _name_device,
    torch_internals.parse_to: _parse_to,
    _T.grad.__get__: _gradient,
    Tensor.to: _to,
    Tensor.cuda: _cuda,
    Tensor.cpu: _cpu,
    Tensor.type_as: _type_as,
    Tensor.type: _type,
    **dict.fromkeys((Tensor.copy_, Tensor.__setitem__), _write),
    **dict.fromkeys((Tensor.numpy, Tensor.__array__), _to_numpy),
    **dict.fromkeys((Tensor.__repr__, Tensor.__format__), _print),
    **dict.fromkeys((torch.native_batch_norm, torch.native_layer_norm), _called_directly),
    torch.meshgrid: _meshgrid,
    **dict.fromkeys((torch.tensor_split, Tensor.tensor_split), _split),
    Tensor.pin_memory: _pin,
    Tensor.is_pinned: _is_pinned,
    **dict.fromkeys(torch_internals.PACKINGS, _with_lengths_on_cpu),
}
# These functions, and any call with these options, may involve the GPU though no tensor is there.
_NEED_A_LOOK = {*_SPECIAL, *_BACKWARD_PASSES, *torch_internals.constructors()}
_PLACING = {"device", "pin_memory"}
