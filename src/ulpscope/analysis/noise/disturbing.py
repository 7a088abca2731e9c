"""Running code with every rounding disturbed, as in Monte Carlo arithmetic.

Each inexact result is moved by about as much as another device's could differ. A sum's inputs are
moved too, since its error follows its terms, which may be far larger than its result.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Protocol
from zlib import crc32

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ulpscope import torch_internals
from ulpscope.analysis.allowance import coarsest, precision_of
from ulpscope.analysis.limits import STEP
from ulpscope.analysis.noise import operations
from ulpscope.analysis.verdicts import Precision
from ulpscope.arithmetic.nudging import nudge
from ulpscope.ops.tensors import memory_order
from ulpscope.torch_internals import tree_map_only
from ulpscope.traces import agreement
from ulpscope.traces.flags import Flags, flag_behind
from ulpscope.traces.writes import has_plain_storage, save_before

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
# Every device rounds a half-precision result once, from float32, so most of theirs are the same.
# With this reach, in steps, a quarter of them move.
_HALF_REACH = 2 / 3
# A tensor core adds this many products at a time, and cuts each such sum toward zero.
_TENSOR_CORE_BLOCK = 8
# A value within this many steps of a whole number is taken to mean it, as in a bucket's index.
_NEAR_WHOLE = 16
_ODD = 0x9E3779B1  # any large odd number spreads a count over all the bits of a seed
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_LEAVING_PYTORCH = ("numpy", "__array__", "__dlpack__", "data_ptr")


class Observer(Protocol):
    def before(self, operation: Any, args: Any, kwargs: Any) -> None: ...
    def after(self, operation: Any, args: Any, results: list[Tensor]) -> None: ...


@dataclass
class Disturbance:
    """One run's settings, and what it met."""

    flags: Flags  # they say where TF32 is allowed
    seed: int
    strength: float = 1.0  # 0 only watches
    precision: Precision | None = None  # instead of the flags, and as well as the dtypes
    observer: Observer | None = None
    formats: set[Precision] = field(default_factory=set)  # that inexact operations worked in
    unseen: dict[str, None] = field(default_factory=dict)  # work whose inside can't be disturbed
    has_recurrence: bool = False
    has_jumps: bool = False

    @contextmanager
    def applied(self) -> Iterator[None]:
        with _Functions(self), _Operations(self):
            yield


class _Functions(TorchFunctionMode):
    """Sees what the low-level operations do not show, and turns off fused transformer layers."""

    def __init__(self, run: Disturbance) -> None:
        super().__init__()
        self._run = run

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, run = getattr(func, "__name__", ""), self._run
        if name in _LEAVING_PYTORCH and args[0].is_floating_point():
            run.unseen[f"code outside PyTorch, reached through {name.strip('_')}()"] = None
        # cuDNN runs a recurrent layer under a flag of its own. Here it becomes plain matmuls.
        was_recurrent, run.has_recurrence = (
            run.has_recurrence,
            run.has_recurrence or name in _RECURRENT,
        )
        result = func(*args, **(kwargs or {}))
        if name in _RECURRENT and not result[0].requires_grad:  # or its backward pass is to come
            run.has_recurrence = was_recurrent
        return result


class _Operations(torch_internals.DispatchMode):
    def __init__(self, run: Disturbance) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._run, self._calls = run, count(1)

    def dispatch(self, operation: Any, args: Any, kwargs: Any, is_compiled: bool) -> Any:
        self._run.has_jumps |= operations.name_of(operation) in operations.WITH_JUMPS
        if kernel := torch_internals.kernel_made_of_parts(operation, args, with_layers=False):
            with self:  # under inference_mode, linear and conv2d arrive whole
                return kernel(*args, **kwargs)
        if operation.is_view:
            return operation(*args, **kwargs)
        save_before(operation, args, kwargs)
        observer = self._run.observer
        with torch_internals.unseen_by_functions(), torch_internals.unseen_by_modes():
            if observer:
                observer.before(operation, args, kwargs)
        with torch_internals.unseen_by_functions():
            is_exact = (
                agreement.only_moves_values(operation) or operations.kind_of(operation) == "exact"
            )
            output = (self._exact if is_exact else self._inexact)(operation, args, kwargs)
            if observer:
                with torch_internals.unseen_by_modes():
                    observer.after(operation, args, results_of(operation, args, kwargs, output))
        return output

    def _exact(self, operation: Any, args: Any, kwargs: Any) -> Any:
        name = operations.name_of(operation)
        first: Any = args[0] if args else None
        if (
            not self._run.strength
            or not _is_nudgeable(first)
            or torch_internals.written_arguments(operation)
        ):
            return operation(*args, **kwargs)
        is_cast = name == "_to_copy" and kwargs.get("dtype") in (torch.int32, torch.int64)
        if name in operations.TO_WHOLE or is_cast:
            whole = first.round()
            reach = (
                _NEAR_WHOLE * self._run.strength * min(torch.finfo(first.dtype).eps, STEP["fp32"])
            )
            args = whole.where((first - whole).abs() <= reach * whole.abs(), first), *args[1:]
        if (
            name in operations.WITH_TIES
            and self._run.seed % 2
            and first.ndim
            and not kwargs.get("stable")
        ):
            # From the other end, equal values come in the other order.
            position = 2 if name == "topk" else 1
            dim = args[position] if len(args) > position else kwargs.get("dim", -1)
            values, indices = operation(first.flip(dim), *args[1:], **kwargs)
            return values, first.shape[dim] - 1 - indices
        return operation(*args, **kwargs)

    def _inexact(self, operation: Any, args: Any, kwargs: Any) -> Any:
        run, kind, name = self._run, operations.kind_of(operation), operations.name_of(operation)
        floats = [at for at, each in enumerate(args) if _is_nudgeable(each)]
        if operation.namespace != "aten":
            run.unseen[str(operation.overloadpacket)] = None
        written = {at for at, _ in torch_internals.written_arguments(operation)}
        working = coarsest(precision_of(args[at].dtype) for at in floats)
        if kind == "product" and working == "fp32" and self._may_use_tf32(name):
            working = "tf32"
        elif run.precision not in (None, "tf32"):
            working = coarsest((working, run.precision or "fp64"))
        terms = operations.terms_of(operation, args) if floats else 1
        # Each of a sum's additions rounds by up to half a step, and those errors add at random.
        adding = math.sqrt(terms) * min(STEP[working], STEP["fp32"]) / 4 * (terms > 1)
        seed = crc32(f"{run.seed} {name} {[args[at].shape for at in floats]}".encode())

        readable = [at for at in floats if at not in written] if run.strength else []
        if kind == "product":
            readable = [at for at in readable if at in operations.factors_of(operation)]
        # Rounding to a narrower format changes every factor. For the order of adding, one will do.
        is_shortened = kind == "product" and floats and STEP[working] > _step_of(args[floats[0]])
        chosen = [at for at in readable if not _is_whole(args[at])][: None if is_shortened else 1]
        if kind != "one-step":
            size = STEP[working] / 2 if is_shortened else adding
            args = tuple(
                self._nudged(x.clone(), size, seed + at) if at in chosen else x
                for at, x in enumerate(args)
            )

        if (
            kind == "product"
            and floats
            and args[floats[0]].element_size() == 2
            and not written
            and name in _WIDENED
        ):
            # Half-precision products add in float32 on a GPU, and many CPUs' own are very slow.
            wide = operation(*tree_map_only(Tensor, widened, args), **kwargs)
            output = tree_map_only(Tensor, lambda x: x.to(args[floats[0]].dtype), wide)
        else:
            output = operation(*args, **kwargs)
        results = [x for x in results_of(operation, args, kwargs, output) if _is_nudgeable(x)]
        if results:
            run.formats.add(coarsest((working, precision_of(results[0].dtype))))
        if not run.strength:
            return output
        if kind == "compound" and results and operation.namespace == "aten":
            self._vary_own_error(operation, args, kwargs, results)
        size = adding
        if kind == "product" and STEP[working] > STEP["fp32"]:
            size += terms / _TENSOR_CORE_BLOCK * STEP["fp32"]
        if working != "tf32" and results and STEP[working] > _step_of(results[0]):
            size += STEP[working] / 2
        for result in results:
            if not _is_whole(result):
                # With one seed for every call, a value could be nudged back after each update.
                self._nudged(result, size, seed + next(self._calls) * _ODD)
        return output

    def _may_use_tf32(self, name: str) -> bool:
        run = self._run
        if run.precision:
            return run.precision == "tf32"
        flag = "rnn_tf32" if run.has_recurrence and run.flags.rnn_tf32 else flag_behind(name)
        return bool(getattr(run.flags, flag or "matmul_tf32"))

    def _vary_own_error(
        self, operation: Any, args: Any, kwargs: Any, results: list[Tensor]
    ) -> None:
        """A kernel may cancel inside, as GELU's 1 + erf does. A wider run shows what that cost."""
        if torch_internals.is_in_place(operation) or results[0].dtype in (
            torch.float64,
            torch.complex128,
        ):
            return
        with suppress(RuntimeError, TypeError, ValueError):  # not every kernel has a wider form
            wide_args, wide_kwargs = tree_map_only(Tensor, widened, (args, kwargs))
            output = operation(*wide_args, **wide_kwargs)
            exact = [x for x in results_of(operation, args, kwargs, output) if _is_nudgeable(x)]
            factor = self._run.strength * (1 if self._run.seed % 2 else -1)
            for result, truth in zip(results, exact, strict=True):
                if result.shape == truth.shape:
                    result.add_(
                        truth.sub_(result).nan_to_num_(0, 0, 0).to(result.dtype), alpha=factor
                    )

    def _nudged(self, tensor: Tensor, size: float, seed: int) -> Tensor:
        """Moves the tensor in place by up to `size` of each value, and by about a step at least."""
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        step, is_half = _step_of(real), real.element_size() == 2
        reach = self._run.strength * max(size / step, _HALF_REACH if is_half else 1)
        with torch_internals.unseen_by_modes():
            work = real.detach().cpu()
            order = memory_order(work)
            flat = work.permute(order).contiguous().view(-1)
            fraction = round(1 / step) - 1
            infinity = 2 ** (8 * real.element_size() - 1) - 1 - fraction
            bits = flat.view(_INTEGERS[real.element_size()]).numpy()
            nudge(bits, fraction, infinity, reach, int(not is_half), seed % 2**32)
            if flat.data_ptr() != real.data_ptr():
                real.detach().permute(order).copy_(flat.view([work.shape[at] for at in order]))
        return tensor


_WIDENED = ("mm", "bmm", "addmm", "baddbmm", "convolution", "convolution_backward")


def widened(tensor: Tensor) -> Tensor:
    """A copy in the next wider format."""
    if not _is_nudgeable(tensor):
        return tensor
    dtype = torch.float32 if tensor.element_size() == 2 else torch.float64
    return tensor.to(dtype.to_complex() if tensor.is_complex() else dtype, copy=True)


def results_of(operation: Any, args: Any, kwargs: Any, output: Any) -> list[Tensor]:
    """What the operation returned, or else what it wrote to."""
    if output is None:
        places = torch_internals.written_arguments(operation)
        output = [args[at] if at < len(args) else kwargs.get(name) for at, name in places]
    return tensors_among(output if isinstance(output, tuple | list) else [output])


def tensors_among(items: Any) -> list[Tensor]:
    """An operation's arguments and results are nested one list deep at most."""
    lists = (x if isinstance(x, tuple | list) else [x] for x in items)
    return [x for each in lists for x in each if isinstance(x, Tensor)]


def _is_nudgeable(value: Any) -> bool:
    if not (isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())):
        return False
    return (
        value.element_size() > 1
        and value.numel() > 0
        and has_plain_storage(value)
        and not value.is_conj()
    )


def _step_of(tensor: Tensor) -> float:
    return float(torch.finfo(tensor.dtype).eps)


def _is_whole(tensor: Tensor) -> bool:
    """Counts, indices and one-hot rows are exact on any device, if the format holds them all."""
    if tensor.is_complex():
        return False
    # Two values usually settle it, and spare a pass over the tensor.
    for corner in (0, -1):
        if tensor[(corner,) * tensor.ndim].item() % 1:
            return False
    return bool(not tensor.frac().any() and tensor.abs().max() * _step_of(tensor) <= 1)
