"""Flipping one setting at a time, and finding the smallest change that closes the gap."""

import copy
import math
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ulpscope.analysis.diagnose import changes as known
from ulpscope.analysis.diagnose.changes import Change
from ulpscope.analysis.diagnose.findings import Trial
from ulpscope.analysis.diagnose.runner import Inputs, Runner
from ulpscope.analysis.diagnose.scores import error_of, verdict_of
from ulpscope.analysis.measures import is_as_exact_as_cpu
from ulpscope.analysis.verdicts import beyond_fp32
from ulpscope.devices.base import Timing
from ulpscope.errors import InputError
from ulpscope.traces.flags import Flags
from ulpscope.traces.values import alike, is_narrow, tensors_in

Changes = tuple[Change, ...]

_MOST_NAMED = 3  # in a trial's label


@dataclass(frozen=True)
class _Sample:
    """One sample of the batch, and its outputs."""

    dim: int
    batch_size: int
    inputs: Inputs
    cpu: list[Tensor]
    truth: list[Tensor]


class Bench:
    """The model on the CPU, on the device and in float64, with the outputs that they give."""

    def __init__(self, on_cpu: Runner, on_device: Runner, in_float64: Runner, flags: Flags) -> None:
        self.on_cpu, self.on_device, self.in_float64 = on_cpu, on_device, in_float64
        self.flags = flags
        self.cpu = on_cpu.run(flags).value
        if not any(tensor.numel() for tensor in self.cpu):
            raise InputError("model returned no tensor with elements: there is nothing to compare")
        first = on_device.run(flags)
        self.device, self.provenance = first.value, first.provenance
        self.again = on_device.run(flags).value
        self.truth = in_float64.run(flags).value
        state = tensors_in((on_cpu.model, on_cpu.inputs), in_modules=True)
        self.is_narrow = is_narrow(state)
        self.trials: dict[Changes, Trial] = {}

    def in_eval_mode(self) -> "Bench":
        """The same bench after `model.eval()`. This one must not be used again."""
        for runner in (self.on_cpu, self.on_device, self.in_float64):
            runner.model.eval()
        return Bench(self.on_cpu, self.on_device, self.in_float64, self.flags)

    def is_closed(self, device: list[Tensor], cpu: list[Tensor], truth: list[Tensor]) -> bool:
        """Whether float32 rounding is all that is left, allowing for a model that amplifies it."""
        error = error_of(device, truth)
        if not beyond_fp32(verdict_of(device, cpu)):
            return math.isfinite(error) or not self.is_narrow  # both sides may have overflowed
        cpu_error = error_of(cpu, truth)
        # Where even the CPU is off by a quarter, being no worse than it says nothing.
        return not self.is_narrow and cpu_error < 1 / 4 and is_as_exact_as_cpu(error, cpu_error)

    @cached_property
    def has_gap(self) -> bool:
        return not self.is_closed(self.device, self.cpu, self.truth)

    @cached_property
    def _single(self) -> _Sample | None:
        # The last sample shows whether `dim` is a batch: the first step of a sequence would pass.
        for dim in (0, 1):
            if (cut := known.last_sample(self.on_cpu.inputs, dim)) is None:
                continue
            inputs, size = cut
            try:
                truth = _with_inputs(self.in_float64, inputs).run(self.flags).value
                cpu = _with_inputs(self.on_cpu, inputs).run(self.flags).value
            except InputError:
                continue
            if _is_last_sample_of(truth, self.truth, size):
                return _Sample(dim, size, inputs, cpu, truth)
        return None

    @property
    def batch_dim(self) -> int | None:
        return self._single.dim if self._single else None

    def _why_not(self, change: Change) -> str | None:
        if change.flag and known.flags_with(self.flags, [change]) == self.flags:
            return "already so"
        if change is known.BATCH_OF_ONE and self._single is None:
            return "no batch of independent samples"
        device = self.on_device.device
        if device.is_emulated and change in (known.REDUCTIONS, known.DETERMINISTIC, known.NO_CUDNN):
            return "needs a real GPU"
        if change in known.TF32_CHANGES and not device.has_tf32:
            return "this device has no TF32"
        return None

    def _runner_for(self, changes: Changes) -> Runner:
        runner = self.on_device
        if known.FLOAT32 in changes:
            runner = Runner(self.on_cpu.model, runner.inputs, runner.device, torch.float32)
        if known.BATCH_OF_ONE in changes and self._single:
            runner = _with_inputs(runner, self._single.inputs)
        return runner

    def attempt(self, changes: Changes) -> Trial:
        if changes not in self.trials:
            self.trials[changes] = self._attempt(changes)
        return self.trials[changes]

    def _attempt(self, changes: Changes) -> Trial:
        names = tuple(change.name for change in changes)
        label = " + ".join(change.label for change in changes)
        if len(changes) > _MOST_NAMED:
            label = f"{len(changes)} of these at once"
        if reason := next(filter(None, map(self._why_not, changes)), None):
            return Trial(names, label, skipped=reason)
        cpu, truth = self.cpu, self.truth
        if known.BATCH_OF_ONE in changes and self._single:
            cpu, truth = self._single.cpu, self._single.truth
        if known.FLOAT32 in changes:
            cpu = truth  # the CPU's narrow result is no longer the thing to match
        wrapped = known.contiguous if known.CONTIGUOUS in changes else nullcontext
        try:
            result = self._runner_for(changes).run(known.flags_with(self.flags, changes), wrapped)
        except InputError as error:
            return Trial(names, label, skipped=str(error))
        return Trial(
            names,
            label,
            verdict=verdict_of(result.value, cpu),
            gap=error_of(result.value, cpu),
            closes=self.has_gap and self.is_closed(result.value, cpu, truth),
            source=result.provenance.source.value,
        )

    @property
    def tf32_switches(self) -> Changes:
        """Those that are on, and that this device heeds."""
        return tuple(change for change in known.TF32_CHANGES if not self._why_not(change))

    def flip_each(self) -> None:
        for change in (*known.FLIPS, *([known.FLOAT32] if self.is_narrow else [])):
            self.attempt((change,))

    def smallest_fix(self) -> Changes | None:
        """TF32 switches first, even several; then any one change; then as few as will do."""
        usable = [changes[0] for changes, trial in self.trials.items() if not trial.skipped]
        targeted = self.tf32_switches
        singles = [(change,) for change in usable]
        candidates = [*singles[: len(targeted)], targeted, *singles[len(targeted) :]]
        everything = tuple(change for change in usable if change is not known.BATCH_OF_ONE)
        for changes in (*candidates, everything):
            if changes and self.attempt(changes).closes:
                for change in reversed(changes):
                    fewer = tuple(each for each in changes if each is not change)
                    if fewer and self.attempt(fewer).closes:
                        changes = fewer
                return changes
        return None

    def repeats_with(self, changes: Changes) -> bool:
        flags = known.flags_with(self.flags, changes)
        first, second = (self.on_device.run(flags).value for _ in range(2))
        return verdict_of(first, second) == "identical"

    def time(self, changes: Changes) -> Timing | None:
        """One forward pass over the whole batch."""
        runner = self._runner_for(changes)
        inputs = runner.placed_inputs()
        passes = self._single.batch_size if known.BATCH_OF_ONE in changes and self._single else 1
        wrapped = known.contiguous if known.CONTIGUOUS in changes else nullcontext
        with wrapped(runner.model) as model:
            timing = runner.device.time(
                "diagnose",
                lambda: model(*inputs.args, **inputs.kwargs),
                flags=known.flags_with(self.flags, changes),
            )
        return Timing(timing.value.seconds * passes, timing.value.busy) if timing else None


def _with_inputs(runner: Runner, inputs: Inputs) -> Runner:
    other = copy.copy(runner)
    other.inputs = inputs
    return other


def _is_last_sample_of(alone: list[Tensor], batch: list[Tensor], size: int) -> bool:
    """Whether running each sample alone would give the batch's outputs, in float64."""
    if len(alone) != len(batch) or not all(
        one.ndim == whole.ndim and one.numel() * size == whole.numel()
        for one, whole in zip(alone, batch, strict=True)
    ):
        return False
    corners = [
        whole[tuple(slice(-length, None) for length in one.shape)]
        for one, whole in zip(alone, batch, strict=True)
    ]
    return alike(alone, corners) and not beyond_fp32(verdict_of(alone, corners))
