"""Building a user's model, and its forward passes. Both are kept, within a bound on memory."""

from collections.abc import Callable, Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor
from torch.nn.parameter import is_lazy

from ulpscope.analysis.runs.bystanders import Survey
from ulpscope.analysis.runs.functions import as_module
from ulpscope.analysis.runs.quantisation import has_quantised_parts
from ulpscope.analysis.runs.runner import Runner
from ulpscope.analysis.runs.running import Inputs, ModelError
from ulpscope.devices.base import Timing
from ulpscope.lab import Device, Flags, InputError, Progress, Steps, cpu_device
from ulpscope.lab.sizes import MOST_VALUES
from ulpscope.nested import tensors_in
from ulpscope.scenarios.your_model.catalog import Entry, blamed_on
from ulpscope.scenarios.your_model.turns import in_turn
from ulpscope.scenarios.your_model.watching import (
    Catcher,
    Reached,
    Watcher,
    largest_product,
    main_output,
)
from ulpscope.service.faults import RunError
from ulpscope.service.settings import read_settings
from ulpscope.steps import T
from ulpscope.text import number
from ulpscope.traces import randomness
from ulpscope.traces.events import Event, ModuleCall, Trace
from ulpscope.traces.flags import ALL_TF32, DEFAULT_FLAGS, NO_TF32

_CPU = torch.device("cpu")
_LEAST_BYTES = 2**20  # that anything kept counts as, for its Python objects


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
    output: Tensor
    trace: Trace
    events: Mapping[ModuleCall, list[Event]]
    sampled: Mapping[ModuleCall, Tensor]
    random_layers: list[str]
    metric: float | str | None  # a text says why it failed


@dataclass(frozen=True, eq=False)
class Model:
    entry: Entry
    runner: Runner  # on the CPU
    identity: Hashable

    def on(self, device: Device, dtype: torch.dtype | None = None) -> Runner:
        return replace(self.runner, device=device, dtype=dtype)

    def on_cpu(self, progress: Progress) -> Steps[Pass]:
        def work() -> Pass:
            before = randomness.fingerprint(_CPU)
            ran = self._pass(self.runner, _AS_IT_IS, Watcher())
            if randomness.fingerprint(_CPU) == before:
                return ran
            return self._pass(self.runner, _AS_IT_IS, Watcher(asks_for_draws=True))

        return self.kept("cpu", cpu_device(), work, progress)

    def exact(self, progress: Progress) -> Steps[Pass]:
        work = partial(self._pass, self.on(cpu_device(), torch.float64), _AS_IT_IS, Watcher())
        try:
            if any(map(has_quantised_parts, self.runner.model.modules())):
                raise RunError("It has quantised layers.")
            return (yield from self.kept("exact", cpu_device(), work, progress))
        except RunError as error:
            raise InputError(
                f"This model has no float64 form, so there is no exact answer for it. {error}"
            ) from None

    def on_device(self, device: Device, arithmetic: str, progress: Progress) -> Steps[Pass]:
        watcher = Watcher(keeps_output=bool(self.entry.metric))
        work = partial(self._pass, self.on(device), ARITHMETICS[arithmetic], watcher)
        return self.kept(arithmetic, device, work, progress)

    def call_of(
        self, layer: ModuleCall, device: Device, arithmetic: str, progress: Progress
    ) -> Steps[Event | None]:
        """The layer's largest matmul or conv, with the tensors that it had on the device."""

        def work() -> Event | None:
            catcher = Catcher(wanted=layer)
            with suppress(Reached):
                self._pass(self.on(device), ARITHMETICS[arithmetic], catcher)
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

        return in_turn(work, progress, device.torch_device, pauses=False)

    def kept(
        self, name: Hashable, device: Device, work: Callable[[], T], progress: Progress
    ) -> Steps[T]:
        """A real GPU is asked every time, so that "Measure again" measures."""

        def retold() -> T:
            try:
                with torch.no_grad():
                    return work()
            except ModelError as error:
                raise RunError(f"The {error}") from None

        if device.is_gpu and not device.is_emulated:
            return in_turn(retold, progress, device.torch_device)
        return _kept((self.identity, name, device), retold, progress, pauses=True)

    def _pass(self, runner: Runner, arithmetic: Arithmetic, watcher: Watcher) -> Pass:
        device = runner.device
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
        notes = ran.trace, watcher.events, watcher.sampled, watcher.random_layers
        return Pass(ran.value, name, tensors[name], *notes, self._metric_of(watcher))

    def _metric_of(self, watcher: Watcher) -> float | str | None:
        if not (self.entry.metric and watcher.keeps_output):
            return None
        try:
            with blamed_on(self.entry.file, "The metric failed"):
                return float(self.entry.metric(watcher.output))
        except InputError as error:
            return str(error)


def built(entry: Entry, params: Any) -> Steps[Model]:
    settings = {name: getattr(params, name) for name in entry.controls}

    def build() -> Model:
        with blamed_on(entry.file, "The model could not be built"):
            returned = entry.function(**{n: entry.arguments[n][x] for n, x in settings.items()})
        is_pair = isinstance(returned, tuple | list) and len(returned) == 2
        if not (is_pair and callable(returned[0])):
            raise InputError(f"{params.model} must return two things: a model, and its input.")
        given = _as_inputs(returned[1])
        model = as_module(returned[0], given)
        runner = Runner(model, given, cpu_device(), survey=Survey(model, given))
        made = Model(entry, runner, object())
        if (size := _bytes_in(made)) > _store().maxsize:
            raise InputError(
                f"This model and its input take {number(size / 1e9)} GB, past the limit of "
                f"{number(_store().maxsize / 1e9)} GB (ULPSCOPE_MODEL_MEMORY)."
            )
        return made

    # Libraries change PyTorch's settings while they load a model, so this must not pause.
    key = entry, repr(settings)
    return _kept(key, build, Progress(0, "Building the model"), pauses=False)


def _as_inputs(given: object) -> Inputs:
    if isinstance(given, Mapping):
        return Inputs((), dict(given))
    return Inputs(given if type(given) is tuple else (given,), {})


def _kept(key: Hashable, work: Callable[[], T], progress: Progress, *, pauses: bool) -> Steps[T]:
    store = _store()

    def once() -> T:
        """Another visitor may have asked for the same while this one waited."""
        value: T = store[key] if key in store else work()
        with suppress(ValueError):  # it is larger than the whole store
            store[key] = value
        return value

    if key in store:
        return store[key]  # type: ignore[no-any-return]
    return (yield from in_turn(once, progress, _CPU, pauses=pauses))


@cache
def _store() -> LRUCache[Hashable, Any]:
    return LRUCache(read_settings().model_memory * 1e9, _bytes_in)


def _bytes_in(value: object) -> int:
    if isinstance(value, Model):
        model = value.runner.model
        value = *model.parameters(), *model.buffers(), value.runner.inputs
    elif isinstance(value, Pass):
        value = *value.tensors, *value.sampled.values()
    tensors = (x for x in tensors_in(value) if not is_lazy(x))
    return _LEAST_BYTES + sum(x.numel() * x.element_size() for x in tensors)
