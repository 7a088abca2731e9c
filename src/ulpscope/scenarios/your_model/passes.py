"""A built model's forward passes: on the CPU, in float64, and on the device in each arithmetic."""

import math
from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from ulpscope.analysis.runs.quantisation import has_quantised_parts
from ulpscope.analysis.runs.runner import Runner
from ulpscope.analysis.runs.running import ModelError
from ulpscope.analysis.runs.snapshots import Snapshot
from ulpscope.devices.base import Timing
from ulpscope.lab import Device, Flags, InputError, Progress, Steps, cpu_device
from ulpscope.lab.guesses import Tf32Use, tf32_use
from ulpscope.lab.sizes import MOST_VALUES
from ulpscope.nested import tensors_in
from ulpscope.scenarios.your_model.catalog import Entry, blamed_on
from ulpscope.scenarios.your_model.predictions import gives_scores
from ulpscope.scenarios.your_model.store import kept, store
from ulpscope.scenarios.your_model.watching import (
    Catcher,
    Reached,
    Watcher,
    largest_product,
    main_output,
    real_tokens,
    with_masks_infinite,
)
from ulpscope.service.faults import RunError
from ulpscope.steps import T
from ulpscope.text import number
from ulpscope.traces import randomness
from ulpscope.traces.events import Event, ModuleCall, Trace
from ulpscope.traces.flags import ALL_TF32, DEFAULT_FLAGS, NO_TF32
from ulpscope.traces.values import copied

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class Arithmetic:
    label: str
    flags: Flags = DEFAULT_FLAGS
    autocast: torch.dtype | None = None

    def block(self, device: Device) -> AbstractContextManager[object]:
        if not self.autocast:
            return nullcontext()
        kind = "cuda" if device.is_emulated else device.torch_device.type
        # With the cache, a timing's repeats would leave out the casts of the weights.
        return torch.autocast(kind, self.autocast, cache_enabled=False)


ARITHMETICS = {
    "float32": Arithmetic("Float32: TF32 off", NO_TF32),
    "defaults": Arithmetic("PyTorch's defaults"),
    "tf32": Arithmetic("TF32 everywhere", ALL_TF32),
    "fp16": Arithmetic("FP16 autocast", autocast=torch.float16),
    "bf16": Arithmetic("BF16 autocast", autocast=torch.bfloat16),
}
_AS_IT_IS = ARITHMETICS["defaults"]


@dataclass(frozen=True)
class Pass:
    tensors: list[Tensor]  # all that the model returned
    name: str  # of the one that the page shows
    shape: torch.Size
    output: Tensor  # without its padding
    samples: int  # the length that the first input and the output both begin with, or else 1
    predictions: int  # its rows, if each seems to hold a score for each class, or else 0
    device: Device
    trace: Trace
    events: Mapping[ModuleCall, list[Event]]
    sampled: Mapping[ModuleCall, Tensor]
    random_layers: list[str]
    metric: float | str | None  # a text says why it failed

    @property
    def tf32(self) -> Tf32Use:
        return tf32_use(self.trace, self.device)

    @property
    def tf32_by_layer(self) -> dict[ModuleCall, Tf32Use]:
        own = self.events.items()
        return {layer: tf32_use(replace(self.trace, events=x), self.device) for layer, x in own}

    @property
    def nbytes(self) -> int:
        tensors = *self.tensors, *self.sampled.values()
        return sum(x.numel() * x.element_size() for x in tensors)


@dataclass(eq=False)
class Model:
    entry: Entry
    runner: Runner  # on the CPU
    # The state of the user's objects at rest, and while this setting runs.
    as_loaded: Snapshot
    as_built: Snapshot
    nbytes: int  # of the tensors that it does not share with the file
    # It stands for the model in the keys of its results, which must not keep it alive.
    identity: Hashable = field(default_factory=object)

    def on(self, device: Device, dtype: torch.dtype | None = None) -> Runner:
        return replace(self.runner, device=device, dtype=dtype)

    def on_cpu(self, progress: Progress) -> Steps[Pass]:
        def work() -> Pass:
            """Finding which layer drew random numbers is slow, so first see whether any did."""
            with randomness.preserved(_CPU):
                before = randomness.fingerprint(_CPU)
                ran = self.run(self.runner)
                if randomness.fingerprint(_CPU) == before:
                    return ran
            return self.run(self.runner, watcher=Watcher(looks_for_draws=True))

        return self.kept("cpu", cpu_device(), work, progress)

    def exact(self, progress: Progress) -> Steps[Pass]:
        def work() -> Pass:
            if any(map(has_quantised_parts, self.runner.model.modules())):
                raise RunError("It has quantised layers.")
            return self.run(self.on(cpu_device(), torch.float64))

        try:
            return (yield from self.kept("exact", cpu_device(), work, progress))
        except RunError as error:
            raise InputError(
                f"This model has no float64 form, so there is no exact answer for it. {error}"
            ) from None

    def on_device(self, device: Device, arithmetic: str, progress: Progress) -> Steps[Pass]:
        watcher = Watcher(keeps_output=bool(self.entry.metric))
        work = partial(self.run, self.on(device), ARITHMETICS[arithmetic], watcher)
        return self.kept(arithmetic, device, work, progress)

    def alone(self, size: int, device: Device, arithmetic: str) -> Steps[Pass]:
        """The first sample of a batch of `size`."""

        def work() -> Pass:
            inputs = copied(self.runner.inputs, lambda x: x[:1] if x.shape[:1] == (size,) else x)
            return self.run(replace(self.on(device), inputs=inputs), ARITHMETICS[arithmetic])

        return self.kept(("alone", arithmetic), device, work, Progress(0.7, "Alone"))

    def call_of(
        self, layer: ModuleCall, device: Device, arithmetic: str, progress: Progress
    ) -> Steps[Event | None]:
        """The layer's largest matmul or conv, with the tensors that it had on the device."""

        def work() -> Event | None:
            catcher = Catcher(wanted=layer)
            with suppress(Reached):
                self.run(self.on(device), ARITHMETICS[arithmetic], catcher)
            if event := largest_product(catcher.events.get(layer, [])):
                event.operands = tuple(x if x is None else x.cpu() for x in event.operands)
                event.results = tuple(x.cpu() for x in event.results)
                device.judge_tf32(Trace(device.name, device.is_emulated, events=[event]))
            return event

        return self.kept((arithmetic, layer), device, work, progress)

    def time(self, device: Device, arithmetic: str, progress: Progress) -> Steps[Timing | None]:
        def work() -> Timing | None:
            with ARITHMETICS[arithmetic].block(device):
                return self.on(device).time(ARITHMETICS[arithmetic].flags)

        return self.kept(("time", arithmetic), device, work, progress, pauses=False)

    def kept(
        self,
        name: Hashable,
        device: Device,
        work: Callable[[], T],
        progress: Progress,
        *,
        pauses: bool = True,
    ) -> Steps[T]:
        """Do `work` once, with the user's objects in this setting's state."""

        def as_built() -> T:
            self.as_built.restore()
            try:
                with torch.no_grad():
                    return work()
            except ModelError as error:
                raise RunError(f"The {error}") from None
            finally:
                self.as_loaded.restore()

        return kept((self.identity, device, name), as_built, progress, device, pauses=pauses)

    def forget_runs_on(self, device: Device) -> None:
        for key in [x for x in store() if x[:2] == (self.identity, device)]:
            del store()[key]

    def run(
        self, runner: Runner, arithmetic: Arithmetic = _AS_IT_IS, watcher: Watcher | None = None
    ) -> Pass:
        device, watcher = runner.device, watcher or Watcher()
        watcher.real_tokens = real_tokens(runner.model, runner.inputs.kwargs)
        ran = runner.run(
            arithmetic.flags,
            watcher.start,
            lambda _: arithmetic.block(device),
            watched=runner.dtype is None,
        )
        device.judge_tf32(ran.trace)
        tensors = dict(zip(watcher.names, ran.value, strict=True))
        if (name := main_output(tensors)) is None:
            raise InputError("This model must return a tensor of real floating-point numbers.")
        if (count := tensors[name].numel()) > MOST_VALUES:
            raise InputError(
                f"This model returns {count:,} values, past the limit of {MOST_VALUES:,}. Give it "
                "fewer samples, or return a part of its output."
            )
        shape = tensors[name].shape
        output = with_masks_infinite(watcher.without_padding(tensors[name]))
        first = next((x for x in tensors_in(runner.inputs) if x.ndim), None)
        samples = len(first) if first is not None and shape[:1] == first.shape[:1] else 1
        has_scores = gives_scores(name, shape, ran.trace, runner.model)
        predictions = output.numel() // shape[-1] if has_scores else 0
        notes = device, ran.trace, watcher.events, watcher.sampled, watcher.random_layers
        metric = self._metric_of(watcher)
        return Pass(ran.value, name, shape, output, samples, predictions, *notes, metric)

    def _metric_of(self, watcher: Watcher) -> float | str | None:
        if not (self.entry.metric and watcher.keeps_output):
            return None
        try:
            with blamed_on(self.entry.file, "The metric failed"):
                value = float(self.entry.metric(watcher.output))
        except InputError as error:
            return str(error)
        return (
            value if math.isfinite(value) else f"The metric gave {number(value)}, and is ignored."
        )
