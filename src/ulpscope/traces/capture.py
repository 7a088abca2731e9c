"""Step in between PyTorch and its kernels, and write what happens into a trace.

Most operations are caught below autograd, where linear, matmul and einsum have all become a few
low-level ones, and where the strides are those that a GPU library would see. By then the CPU has
chosen its own route for some, such as attention, so an emulated GPU catches those above autograd.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from ulpscope import torch_internals
from ulpscope.traces import agreement, gpu_generator, mixing, residence, writes
from ulpscope.traces.calls import Match, Operands, Outputs, all_tensors, is_dense, tensors_among
from ulpscope.traces.events import Event, TensorLayout, Trace
from ulpscope.traces.flags import flushes_denormals
from ulpscope.traces.provenance import Source
from ulpscope.traces.residence import Placement

# Takes an operation's arguments. None leaves them to PyTorch, which also reports invalid ones.
Reader = Callable[..., Match | None]
# Given a match and a way to let PyTorch compute it, returns the output and how it was made.
Performer = Callable[[Match, Callable[[], Any]], tuple[Any, Event]]

EMULATION: ContextVar[Trace | None] = ContextVar("emulation", default=None)


def all_on_gpu() -> Trace | None:
    """The trace of this thread's innermost block, if every tensor in it counts as the GPU's."""
    trace, placement = EMULATION.get(), residence.PLACEMENT.get()
    return None if placement and placement.trace is trace else trace


def emulated_trace() -> Trace | None:
    """As `all_on_gpu`, if that block also does the GPU's arithmetic."""
    trace = all_on_gpu()
    return trace if trace and trace.is_emulated else None


def note_guess(name: str) -> None:
    """Tell this thread's emulation, if any, that a GPU does this in a way that is not known."""
    if (trace := EMULATION.get()) and not trace.is_paused:
        trace.note_guess(name)


@dataclass(frozen=True)
class Table:
    """The operations that are recognised, each under a key such as `aten.mm.default`."""

    # A reader also serves its operation's in-place and `out=` forms.
    readers: Mapping[Any, Reader]
    # How a GPU makes an operation out of others, where the CPU takes another way. Below autograd, a
    # route may return NotImplemented, which leaves the call to PyTorch.
    routes: Mapping[Any, Callable[..., Any]]

    def match(self, operation: Any, args: Any, kwargs: Any) -> Match | None:
        plain = operation if operation in self.readers else torch_internals.plain_form(operation)
        if not (reader := self.readers.get(plain)):
            return None
        if plain is operation:
            return reader(*args, **kwargs)
        target: Tensor = kwargs["out"] if "out" in kwargs else args[0]
        match = reader(*args, **{name: each for name, each in kwargs.items() if name != "out"})
        is_alike = match and target.dtype == tensors_among(match.operands)[0].dtype
        if not (match and is_alike and target.is_floating_point()):
            return None

        def written(plan: Any) -> Tensor:
            value = match.replay(plan)
            if value.shape != target.shape and "out" not in kwargs:
                raise RuntimeError(f"a result of shape {[*value.shape]} can't be written in place")
            if torch_internals.shares_memory(target, args):
                operation(*args, **kwargs)  # PyTorch refuses some overlaps
            if value.shape != target.shape:
                target.resize_(value.shape)
            return target.copy_(value)

        return match._replace(replay=written)

    @cached_property
    def caught_whole(self) -> list[Any]:
        """The operations that PyTorch would take apart before they reach a kernel."""
        return [*filter(torch_internals.is_composite, {*self.readers, *self.routes})]


@contextmanager
def capturing(trace: Trace, table: Table, perform: Performer) -> Iterator[None]:
    """In this thread, hand each call in the table to `perform`, and note every event."""
    capture = Capture(trace, table, perform)
    with ExitStack() as undo:
        if trace.is_emulated:
            for patch in _PATCHES:
                undo.enter_context(patch)
            undo.enter_context(capture.emulating())
        with capture:
            yield


def _foreach_devices(usual: Callable[[], list[str]]) -> list[str]:
    """By default an optimizer updates its weights as one list on a GPU, and singly on the CPU."""
    return [*usual(), "cpu"] if emulated_trace() else usual()


def _run_script(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """On a GPU, TorchScript fuses operations once a function has run a few times."""
    if emulated_trace():
        note_guess("TorchScript")
    return run(*args, **kwargs)


_PATCHES = [
    torch_internals.Patch(*torch_internals.FOREACH_DEVICES, _foreach_devices),
    *(torch_internals.Patch(kind, "__call__", _run_script) for kind in torch_internals.SCRIPTED),
]


class Capture(torch_internals.DispatchMode):
    """With a placement, it takes only what runs on that virtual GPU. Otherwise it takes all."""

    def __init__(
        self, trace: Trace, table: Table, perform: Performer, placement: Placement | None = None
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._trace, self._table, self._perform = trace, table, perform
        self.placement = placement

    @contextmanager
    def emulating(self) -> Iterator[None]:
        """What an emulated GPU needs in this thread, besides the mode itself."""
        token, whole = EMULATION.set(self._trace), partial(self._placed, self._whole)
        try:
            # A virtual GPU switches this on for its own calls, so that the CPU's stay quick.
            caught = self._table.caught_whole
            with torch_internals.WHOLE_CALLS.catching(caught, whole, is_on=not self.placement):
                yield
        finally:
            EMULATION.reset(token)

    def dispatch(self, operation: Any, args: Any, kwargs: Any, is_compiled: bool) -> Any:
        writes.save_before(operation, args, kwargs)
        return self._placed(self._take, operation, args, kwargs, is_compiled)

    def _placed(self, take: Any, operation: Any, args: Any, kwargs: Any, *options: Any) -> Any:
        """Leave the CPU's operations to it, and put the results of the others on the GPU."""
        placement = residence.virtual()
        if not (placement or self.placement):
            return take(operation, args, kwargs, *options)
        with torch_internals.unseen_by_functions():
            if not placement or (self.placement and self.placement is not placement):
                return operation(*args, **kwargs)  # the block has ended, or an inner one is open
            on_gpu = mixing.runs_on_gpu(placement, operation, args, kwargs)
            if self.placement and not on_gpu:
                return operation(*args, **kwargs)
            on_cpu = []
            # One that is made of parts, such as `expand_as`, may return a view of a CPU tensor.
            if torch_internals.is_composite(operation):
                on_cpu = [x for x in all_tensors(args) if not placement.holds(x)]
            output = take(operation, args, kwargs, *options)
            if on_gpu:
                placement.put(output)
            if on_cpu:
                placement.put(on_cpu, on_gpu=False)
            return output

    def _take(self, operation: Any, args: Any, kwargs: Any, is_compiled: bool) -> Any:
        trace = self._trace
        if trace.is_paused:
            return operation(*args, **kwargs)
        if is_compiled and trace.is_emulated:
            # Here the model runs one operation at a time. On a GPU, the compiler fuses them.
            trace.note_guess("torch.compile")
            if agreement.is_random(operation):
                gpu_generator.lose_track()
        if agreement.only_moves_values(operation):  # most of a transformer's operations
            if trace.is_emulated and agreement.overflows_in_a_copy(operation, args):
                trace.note_guess("copy_")
            return operation(*args, **kwargs)
        if trace.is_emulated and flushes_denormals():
            trace.note_guess("torch.set_flush_denormal")  # it acts on the emulator, not on a GPU
        output = self._compute(operation, args, kwargs)
        if not self.placement:
            residence.note_results(args, output)
        elif self.placement.call_is_on_gpu is None and not torch_internals.in_backward_pass():
            # Such code takes the tensors for the CPU's, and makes its own ones there.
            trace.note_guess("TorchScript or C++ code")
        return output

    def _compute(self, operation: Any, args: Any, kwargs: Any) -> Any:
        trace, table = self._trace, self._table
        if match := table.match(operation, args, kwargs):
            return self._make(operation, match, args, kwargs)
        if trace.is_emulated and operation in table.routes:
            with torch_internals.in_this_thread_only(self):
                output = table.routes[operation](*args, **kwargs)
            if output is not NotImplemented:
                return output
        if trace.is_emulated and torch_internals.is_fused_layer(operation):
            trace.note_guess(operation.overloadpacket.__name__)  # a GPU cuts it into other kernels
        # Under inference_mode, linear and conv2d arrive whole.
        if kernel := torch_internals.kernel_made_of_parts(operation, args, trace.is_emulated):
            with torch_internals.in_this_thread_only(self):
                return kernel(*args, **kwargs)
        is_draw = trace.is_emulated and agreement.uses_default_generator(operation, args, kwargs)
        with gpu_generator.seeding_the_cpu() if is_draw and self.placement else nullcontext():
            output = operation(*args, **kwargs)
        if trace.is_emulated and agreement.cuts_at_zero(operation, args) and is_dense(output):
            output.add_(0)  # −0 + 0 is +0
        if is_draw:
            gpu_generator.lose_track()
        self._note_other(operation, args, kwargs, output)
        return output

    def _whole(self, operation: Any, args: Any, kwargs: Any) -> Any:
        trace, table = self._trace, self._table
        if trace.is_paused:
            return operation(*args, **kwargs)
        in_parts = table.routes.get(operation, operation)
        with torch_internals.unseen_by_modes(), torch.no_grad():
            match = table.match(operation, args, kwargs)
            output = match and self._make(operation, match, args, kwargs)
        name = operation.overloadpacket.__name__
        if not match:
            is_wrapped = not all(map(writes.has_plain_storage, tensors_among(args)))
            if is_wrapped and agreement.is_random(operation):
                with _draws_doubted(name):  # inside `vmap` or `grad`, dropout takes the CPU's way
                    return in_parts(*args, **kwargs)
            return in_parts(*args, **kwargs)
        duals: Any = map(unpack_dual, tensors_among(args))
        if any(dual.tangent is not None for dual in duals):  # forward-mode autograd
            trace.note_guess(name)
            return in_parts(*args, **kwargs)
        if not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors_among(args))):
            return output
        # Autograd never saw the call. So let PyTorch make it too, and swap the values in.
        with trace.paused():
            with_values: Any = _WithValues
            tracked = with_values.apply(in_parts(*args, **kwargs), output)
        tracked.register_hook(lambda _: trace.note_guess(f"{name}_backward"))
        return tracked

    def _make(self, operation: Any, match: Match, args: Any, kwargs: Any) -> Any:
        trace = self._trace
        trace.is_paused = True  # `trace.paused()` is too slow to enter for every operation
        try:
            # Copies, since this operation or a later one may work in place.
            kept = match.operands if trace.keeps_tensors else ()
            operands = kept and tuple(x if x is None else _copy(x) for x in kept)
            output, event = self._perform(match, lambda: operation(*args, **kwargs))
            if trace.admits(match.call):
                if trace.keeps_tensors:
                    event.operands = operands
                    event.results = tuple(map(_copy, tensors_among(output)))
                    event.run = match.run or _on_other_operands(operation, kept, args, kwargs)
                self._add(event, operation, args, output)
        finally:
            trace.is_paused = False
        return output

    def _note_other(self, operation: Any, args: Any, kwargs: Any, output: Any) -> None:
        finding = agreement.judge(operation, args, kwargs, output)
        if finding and self._trace.admits((operation.overloadpacket, finding)):
            source = Source.EMULATED if finding == "same" else Source.ESTIMATED
            event = Event(source if self._trace.is_emulated else Source.MEASURED)
            event.uses_atomics = finding == "atomics"
            self._add(event, operation, args, output)

    def _add(self, event: Event, operation: Any, args: Any, output: Any) -> None:
        event.name = operation.overloadpacket.__name__
        event.inputs, event.outputs = _layouts(args), _layouts(output)
        self._trace.add(event)


class _WithValues(torch.autograd.Function):
    """One tensor's values, with another's gradient."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tracked: Tensor, values: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def setup_context(*_: Any) -> None:
        pass

    @staticmethod
    def backward(_: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0], None


@contextmanager
def _draws_doubted(name: str) -> Iterator[None]:
    before = gpu_generator.current()
    yield
    if gpu_generator.current() != before:
        note_guess(name)
        gpu_generator.lose_track()


def _layouts(value: Any) -> tuple[TensorLayout, ...]:
    tensors = [x for x in tensors_among(value) if not x.is_nested]
    return tuple(TensorLayout(tuple(x.shape), x.dtype) for x in tensors)


def _on_other_operands(
    operation: Any, operands: Operands, args: Any, kwargs: Any
) -> Callable[[Operands], Outputs]:
    """The same call, but not in place, as a function of its operands. It holds no tensor."""
    pickers = {id(x): itemgetter(at) for at, x in enumerate(operands)}
    blanks = torch_internals.tree_map_only(Tensor, lambda x: pickers[id(x)], args)
    options = {name: each for name, each in kwargs.items() if name != "out"}

    def run(others: Operands) -> Outputs:
        given = torch_internals.tree_map_only(itemgetter, lambda pick: pick(others), blanks)
        return tuple(tensors_among(torch_internals.plain_form(operation)(*given, **options)))

    return run


def _copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone()
