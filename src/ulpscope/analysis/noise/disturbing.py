"""Running code with every rounding disturbed, as in Monte Carlo arithmetic.

Each inexact result is moved by about as much as another device's could differ. A sum's inputs are
moved too, since its error follows its terms, which may be far larger than its result.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Protocol
from zlib import crc32

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ulpscope import torch_internals
from ulpscope.analysis import limits
from ulpscope.analysis.allowance import coarsest, precision_of
from ulpscope.analysis.limits import STEP
from ulpscope.analysis.noise import operations
from ulpscope.analysis.past import Past, Pasts, merged
from ulpscope.analysis.verdicts import Precision
from ulpscope.arithmetic.nudging import nudge
from ulpscope.ops.tensors import memory_order
from ulpscope.torch_internals import in_backward_pass, tree_map_only, unseen_by_modes
from ulpscope.traces import agreement
from ulpscope.traces.calls import all_tensors
from ulpscope.traces.flags import cpu_precisions, tf32_allowed
from ulpscope.traces.writes import has_plain_storage, save_before, written_tensors

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_ODD = 0x9E3779B1  # any large odd number spreads a count over all the bits of a seed
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_LEAVING_PYTORCH = ("numpy", "__array__", "__dlpack__", "data_ptr")


class Observer(Protocol):
    def before(self, operation: Any, args: Any, kwargs: Any) -> None: ...
    def after(self, operation: Any, results: list[Tensor]) -> None: ...


@dataclass
class Disturbance:
    """One run's settings, and the past of each value that it makes."""

    seed: int
    strength: float = 1.0  # 0 only watches
    precision: Precision | None = None  # it replaces the flags, but a coarser dtype still counts
    observer: Observer | None = None
    pasts: Pasts = field(default_factory=Pasts)
    is_in_recurrent_layer: bool = False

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
        name, pasts = getattr(func, "__name__", ""), self._run.pasts
        if name == "tolist":
            pasts.put(None, pasts.of(args[0]))
        elif name in _LEAVING_PYTORCH and args[0].is_floating_point():
            work = f"code outside PyTorch, reached through {name.strip('_')}()"
            unseen = Past(precision=precision_of(args[0].dtype), unseen=frozenset([work]))
            # Code that asks for an address, such as a Triton kernel, may write its result there.
            pasts.put(args[0] if name == "data_ptr" else None, pasts.of(args[0]) | unseen)
        # On a CPU, a recurrent layer may become plain matmuls. On a GPU it has a flag of its own.
        self._run.is_in_recurrent_layer = name in _RECURRENT
        try:
            return func(*args, **(kwargs or {}))
        finally:
            self._run.is_in_recurrent_layer = False


class _Operations(torch_internals.DispatchMode):
    def __init__(self, run: Disturbance) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._run = run

    def dispatch(self, operation: Any, args: Any, kwargs: Any, is_compiled: bool) -> Any:
        run, name = self._run, operations.name_of(operation)
        if kernel := torch_internals.kernel_made_of_parts(operation, args, with_layers=False):
            with self:  # under inference_mode, linear and conv2d arrive whole
                output = kernel(*args, **kwargs)
        elif name in operations.WITH_A_MATMUL_INSIDE:
            with self:
                output = torch_internals.run_portable_kernel(operation, *args, **kwargs)
        elif operation.is_view:
            output = operation(*args, **kwargs)
        else:
            save_before(operation, args, kwargs)
            with torch_internals.unseen_by_functions():
                output = self._followed(operation, args, kwargs)
        with torch_internals.unseen_by_functions():
            if name in operations.WITH_JUMPS:
                run.pasts.put(output, run.pasts.of(output) | Past(has_jumps=True))
            elif name == "lift_fresh":  # a tensor that is made from an array or from numbers
                run.pasts.put(output, run.pasts.of(output) | run.pasts.outside)
        return output

    def _followed(self, operation: Any, args: Any, kwargs: Any) -> Any:
        """Runs the operation, and hands its operands' past on to its results."""
        run = self._run
        operands = all_tensors([*args, *kwargs.values()])
        past = merged(
            map(run.pasts.of, [] if operations.takes_only_a_shape(operation) else operands)
        )
        if run.observer:
            with unseen_by_modes():
                run.observer.before(operation, args, kwargs)
        is_exact = operations.kind_of(operation) == "exact"
        output, past = (self._exact if is_exact else self._inexact)(operation, args, kwargs, past)
        results = results_of(operation, args, kwargs, output)
        for each in (*results, *written_tensors(operation, args, kwargs)):
            run.pasts.put(each, past)
        if isinstance(output, int | float):  # as from item()
            run.pasts.put(output, past)
        if run.observer:
            with unseen_by_modes():
                run.observer.after(operation, results)
        return output

    def _exact(self, operation: Any, args: Any, kwargs: Any, past: Past) -> tuple[Any, Past]:
        """Such an operation rounds alike on every device, but it may meet a tie."""
        run, name = self._run, operations.name_of(operation)
        dtype = kwargs.get("dtype") if name == "_to_copy" else None
        if agreement.is_random(operation):
            past = replace(past, has_draws=True)
        elif dtype and past.roundings:
            past |= Past(precision=precision_of(dtype))
        if run.strength and not torch_internals.written_arguments(operation):
            if name in operations.TO_WHOLE or dtype in (torch.int32, torch.int64):
                args = _snapped_to_whole(args[0], run.strength), *args[1:]
            elif name in operations.WITH_TIES and not kwargs.get("stable"):
                return _with_ties_reordered(operation, args, kwargs, run.seed), past
        return operation(*args, **kwargs), past

    def _inexact(self, operation: Any, args: Any, kwargs: Any, past: Past) -> tuple[Any, Past]:
        run, kind, name = self._run, operations.kind_of(operation), operations.name_of(operation)
        floats = [each for each in args if _is_nudgeable(each)]
        stored = coarsest(precision_of(each.dtype) for each in floats)
        product = self._kind_of_product(name, past) if kind == "product" and floats else None
        working = _working_format(stored, product, run.precision)
        terms = operations.terms_of(operation, args) if floats else 1
        # No seed depends on a count of calls, or unrelated work would change this result's floor.
        seed = crc32(f"{run.seed} {name} {[each.shape for each in floats]}".encode())

        if run.strength and kind != "one-step":
            args = self._with_inputs_moved(operation, args, working, terms, seed)
        is_half = stored in ("fp16", "bf16") and not torch_internals.is_in_place(operation)
        if is_half and name in operations.ADDED_IN_FLOAT32:
            wide = operation(*tree_map_only(Tensor, widened, args), **kwargs)
            output = tree_map_only(Tensor, lambda x: x.to(floats[0].dtype), wide)
        else:
            output = operation(*args, **kwargs)
        results = [x for x in results_of(operation, args, kwargs, output) if _is_nudgeable(x)]
        if operation.namespace != "aten":
            past |= Past(unseen=frozenset([str(operation.overloadpacket)]))
        if not results:
            return output, past

        if run.strength:
            if kind == "compound" and operation.namespace == "aten":
                self._vary_own_error(operation, args, kwargs, results)
            size = _error_of_result(results[0], working, terms, is_product=bool(product))
            # With one seed for every call, a weight could be nudged back after each update.
            for turn, result in enumerate(results, past.roundings + 1):
                if not _is_whole(result):
                    self._nudged(result, size, seed + turn * _ODD)
        return output, past | Past(
            roundings=past.roundings + 1,
            precision=coarsest((working, precision_of(results[0].dtype))),
            longest_sum=operations.length_of_sum(operation, args, results[0]),
            products=frozenset([product] if product and stored == "fp32" else []),
            has_backward_pass=in_backward_pass(),
        )

    def _kind_of_product(self, name: str, past: Past) -> str:
        """As PyTorch's precision flags name it."""
        if "convolution" in name:
            return "conv"
        is_its_gradient = "rnn" in past.products and in_backward_pass()
        return "rnn" if self._run.is_in_recurrent_layer or is_its_gradient else "matmul"

    def _with_inputs_moved(
        self, operation: Any, args: Any, working: Precision, terms: int, seed: int
    ) -> tuple[Any, ...]:
        is_product = operations.kind_of(operation) == "product"
        written = {at for at, _ in torch_internals.written_arguments(operation)}
        places = operations.factors_of(operation) if is_product else range(len(args))
        chosen = [
            at
            for at in places
            if at not in written and _is_nudgeable(args[at]) and not _is_whole(args[at])
        ]
        if is_product and chosen and STEP[working] > _step_of(args[chosen[0]]):
            size = STEP[working] / 2  # every factor is rounded to the narrower format
        else:
            size, chosen = _error_of_adding(working, terms), chosen[:1]  # one input is enough
        return tuple(
            self._nudged(x.clone(), size, seed + at) if at in chosen else x
            for at, x in enumerate(args)
        )

    def _vary_own_error(
        self, operation: Any, args: Any, kwargs: Any, results: list[Tensor]
    ) -> None:
        """A kernel may cancel inside, as GELU's 1 + erf does. A wider run shows what that cost."""
        if torch_internals.is_in_place(operation) or precision_of(results[0].dtype) == "fp64":
            return
        with suppress(RuntimeError, TypeError, ValueError):  # not every kernel has a wider form
            wide_args, wide_kwargs = tree_map_only(Tensor, widened, (args, kwargs))
            output = operation(*wide_args, **wide_kwargs)
            exact = [x for x in results_of(operation, args, kwargs, output) if _is_nudgeable(x)]
            factor = self._run.strength * (1 if self._run.seed % 2 else -1)
            for result, truth in zip(results, exact, strict=True):
                if result.shape == truth.shape:
                    error = truth.sub_(result).nan_to_num_(0, 0, 0).to(result.dtype)
                    result.add_(error, alpha=factor)

    def _nudged(self, tensor: Tensor, size: float, seed: int) -> Tensor:
        """Moves the tensor in place by up to `size` of each value, and by about a step at least."""
        real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        step, is_half = _step_of(real), real.element_size() == 2
        reach = self._run.strength * max(size / step, limits.HALF_REACH if is_half else 1)
        with unseen_by_modes():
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


def _working_format(stored: Precision, product: str | None, given: Precision | None) -> Precision:
    """The coarsest format that any device may use. The function may have set the flags itself."""
    if given not in (None, "tf32"):
        return coarsest((stored, given or "fp64"))
    if not product or stored != "fp32":
        return stored
    on_the_cpu = cpu_precisions().get(product)
    if not given and on_the_cpu == "bf16":
        return "bf16"
    return "tf32" if given or on_the_cpu == "tf32" or tf32_allowed(product) else stored


def _error_of_adding(working: Precision, terms: int) -> float:
    """It is relative. Sums are kept in float32 at least, and their errors add up at random."""
    step = min(STEP[working], STEP["fp32"])
    return math.sqrt(terms) * step * limits.STEPS_PER_ADDITION if terms > 1 else 0.0


def _error_of_result(result: Tensor, working: Precision, terms: int, *, is_product: bool) -> float:
    error = _error_of_adding(working, terms)
    if is_product and STEP[working] > STEP["fp32"]:
        error += terms / limits.TENSOR_CORE_BLOCK * STEP["fp32"]
    if working != "tf32" and STEP[working] > _step_of(result):
        error += STEP[working] / 2  # the other side may store it in that format
    return error


def _snapped_to_whole(tensor: Tensor, strength: float) -> Tensor:
    """A disturbed 2.9999998 must still become 3."""
    if not (_is_nudgeable(tensor) and tensor.is_floating_point()):
        return tensor
    whole = tensor.round()
    reach = limits.NEAR_WHOLE * strength * min(_step_of(tensor), STEP["fp32"])
    return whole.where((tensor - whole).abs() <= reach * whole.abs(), tensor)


def _with_ties_reordered(operation: Any, args: Any, kwargs: Any, seed: int) -> Any:
    """Equal values come out in another order if they go in in another."""
    has_indices = operation is not torch.ops.aten.median.default
    if not (has_indices and args[0].ndim and has_plain_storage(args[0])):
        return operation(*args, **kwargs)
    position = 2 if operations.name_of(operation) in ("topk", "kthvalue") else 1
    dim = args[position] if len(args) > position else kwargs.get("dim", -1)
    length = args[0].shape[dim]
    # Reversing swaps every pair, but leaves the middle one of three in place. Shuffling moves it.
    order = np.arange(length)[::-1] if seed % 2 else np.random.default_rng(seed).permutation(length)
    places = torch.tensor(order.copy(), device=args[0].device)
    values, indices = operation(args[0].index_select(dim, places), *args[1:], **kwargs)
    return values, places[indices]


def widened(tensor: Tensor) -> Tensor:
    """A copy in the next wider format."""
    if not _is_nudgeable(tensor):
        return tensor
    dtype = torch.float32 if tensor.element_size() == 2 else torch.float64
    return tensor.to(dtype.to_complex() if tensor.is_complex() else dtype, copy=True)


def results_of(operation: Any, args: Any, kwargs: Any, output: Any) -> list[Tensor]:
    """What the operation returned, or else what it wrote to."""
    if output is None:
        return written_tensors(operation, args, kwargs)
    return all_tensors(output if isinstance(output, tuple | list) else [output])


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
