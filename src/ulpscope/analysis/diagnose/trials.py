"""Flipping one setting at a time, and finding the smallest change that closes the gap."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from ulpscope.analysis import limits
from ulpscope.analysis.diagnose import changes as known
from ulpscope.analysis.diagnose.changes import Change
from ulpscope.analysis.diagnose.result import Trial
from ulpscope.analysis.diagnose.scores import error_of, is_broken, verdict_of
from ulpscope.analysis.measures import is_as_exact_as_cpu
from ulpscope.analysis.runs.runner import Runner, unwrapped
from ulpscope.analysis.runs.running import Inputs
from ulpscope.analysis.verdicts import beyond_fp32, is_fault
from ulpscope.devices.base import Timing
from ulpscope.errors import InputError
from ulpscope.nested import tensors_in
from ulpscope.traces.flags import Flags
from ulpscope.traces.values import is_narrow

Changes = tuple[Change, ...]

_MOST_NAMED = 3  # in a trial's label
# Two runs that add in any order often agree by chance.
_REPEATS = 6


@dataclass(frozen=True)
class Sample:
    """One sample of the batch, and its outputs."""

    dim: int
    batch_size: int
    inputs: Inputs
    cpu: list[Tensor]
    truth: list[Tensor]
    moved: float  # how far its float64 output alone is from that in the batch


class Bench:
    """The model on the CPU, on the device and in float64, with the outputs that they give."""

    def __init__(
        self,
        on_cpu: Runner,
        on_device: Runner,
        in_float64: Runner,
        flags: Flags,
        announce: Callable[[str], None],
    ) -> None:
        self.on_cpu, self.on_device, self.in_float64 = on_cpu, on_device, in_float64
        self.flags, self.announce = flags, announce
        announce("running the model")
        self.cpu = on_cpu.run(flags).value
        if not any(tensor.numel() for tensor in self.cpu):
            raise InputError("model returned no tensor with elements: there is nothing to compare")
        first = on_device.run(flags)
        self.device, self.provenance = first.value, first.provenance
        self.again = on_device.run(flags).value
        self.truth = in_float64.run(flags).value
        state = tensors_in((on_cpu.model, on_cpu.inputs), in_modules=True)
        self.narrow_dtype = next((x.dtype for x in state if is_narrow([x])), None)
        self.is_narrow = is_narrow([*state, *self.cpu])
        # If half precision fails on both devices, agreeing with the CPU is not enough.
        self.must_match_float64 = False
        self.trials: dict[Changes, Trial] = {}
        self._alone: dict[int, Sample | None] = {}

    def in_eval_mode(self) -> "Bench":
        """The same bench after `model.eval()`. This one must not be used again."""
        for runner in (self.on_cpu, self.on_device, self.in_float64):
            runner.model.eval()
        return Bench(self.on_cpu, self.on_device, self.in_float64, self.flags, self.announce)

    def is_closed(self, device: list[Tensor], cpu: list[Tensor], truth: list[Tensor]) -> bool:
        """Whether the device is as exact as the CPU, allowing for a model that amplifies error."""
        error, cpu_error = error_of(device, truth), error_of(cpu, truth)
        if is_broken(device, error):
            return False
        if self.must_match_float64:
            return not is_fault(verdict_of(device, truth))
        if not beyond_fp32(verdict_of(device, cpu)):
            return True
        # Where even the CPU has no digit right, being no worse than it says nothing.
        return cpu_error < limits.UNRELATED_GAP and is_as_exact_as_cpu(error, cpu_error)

    @cached_property
    def has_gap(self) -> bool:
        return not self.is_closed(self.device, self.cpu, self.truth)

    def alone(self, dim: int) -> Sample | None:
        """The last sample along `dim`, run alone. The first step of a sequence would not move."""
        if dim not in self._alone:
            self._alone[dim] = self._run_alone(dim)
        return self._alone[dim]

    def _run_alone(self, dim: int) -> Sample | None:
        if (cut := known.last_sample(self.on_cpu.inputs, dim)) is None:
            return None
        inputs, size = cut
        try:
            cpu = self.on_cpu.but(inputs=inputs).run(self.flags).value
            truth = self.in_float64.but(inputs=inputs).run(self.flags).value
        except InputError:
            return None
        moved = _gap_to_batch(truth, self.truth, size)
        return None if moved is None else Sample(dim, size, inputs, cpu, truth, moved)

    @cached_property
    def _single(self) -> Sample | None:
        samples = filter(None, map(self.alone, (0, 1)))
        return next((each for each in samples if each.moved <= limits.SAME_IN_FLOAT64), None)

    def batch_changes_bits(self) -> bool:
        """Whether an independent sample gets other bits on the device when it runs alone."""
        if not (single := self._single):
            return False
        alone = self.on_device.but(inputs=single.inputs).run(self.flags).value
        return bool(_gap_to_batch(alone, self.device, single.batch_size))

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
        if not device.is_gpu and change in (known.REDUCTIONS, known.NO_CUDNN):
            return "needs a real GPU"
        if change in known.TF32_CHANGES and not device.has_tf32:
            return "this device has no TF32"
        return None

    def _runner_for(self, changes: Changes) -> Runner:
        runner = self.on_device
        if known.FLOAT32 in changes:
            runner = Runner(self.on_cpu.model, runner.inputs, runner.device, torch.float32)
        for layer in (change.layer for change in changes if change.layer):
            runner = Runner(runner.model, runner.inputs, runner.device, share_weights=True)
            known.widen_layer(runner.model.get_submodule(layer), self.narrow_dtype or torch.float32)
        if known.AUTOCAST in changes:
            runner = runner.but(heeds_autocast=False)
        if known.BATCH_OF_ONE in changes and self._single:
            runner = runner.but(inputs=self._single.inputs)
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
        self.announce(f"trying {label}")
        cpu, truth = self.cpu, self.truth
        if known.BATCH_OF_ONE in changes and self._single:
            cpu, truth = self._single.cpu, self._single.truth
        if known.FLOAT32 in changes or (known.AUTOCAST in changes and not self.narrow_dtype):
            cpu = truth  # the CPU's narrow result is no longer the thing to match
        wrapped = known.contiguous if known.CONTIGUOUS in changes else unwrapped
        try:
            result = self._runner_for(changes).run(known.flags_with(self.flags, changes), wrapped)
        except InputError as error:
            return Trial(names, label, skipped=str(error))
        closes = self.has_gap and self.is_closed(result.value, cpu, truth)
        if closes and changes == (known.DETERMINISTIC,):
            closes = self.repeats_with(changes)
        return Trial(
            names,
            label,
            verdict=verdict_of(result.value, cpu),
            gap=error_of(result.value, cpu),
            closes=closes,
            source=result.provenance.source.value,
        )

    @property
    def tf32_switches(self) -> Changes:
        """Those that are on, and that this device heeds."""
        return tuple(change for change in known.TF32_CHANGES if not self._why_not(change))

    def flip_each(self, first: Changes) -> None:
        for change in (*first, *known.FLIPS, *([known.FLOAT32] if self.narrow_dtype else [])):
            self.attempt((change,))

    def smallest_fix(self, *, only_precision: bool) -> Changes | None:
        """TF32 switches first, even several; then any one change; then as few as will do.

        Another layout or batch size may happen to pick a kernel that rounds less. That is luck,
        so where rounding is the cause, `only_precision` leaves those out.
        """
        usable = [changes[0] for changes, trial in self.trials.items() if not trial.skipped]
        if only_precision:
            usable = [x for x in usable if x not in (known.CONTIGUOUS, known.BATCH_OF_ONE)]
        targeted = self.tf32_switches
        singles = [(change,) for change in usable]
        candidates = [*((change,) for change in targeted), targeted, *singles]
        everything = tuple(x for x in usable if x is not known.BATCH_OF_ONE and not x.layer)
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
        first = self.on_device.run(flags).value
        return not any(error_of(self.on_device.run(flags).value, first) for _ in range(_REPEATS))

    def time(self, changes: Changes) -> Timing | None:
        """One forward pass over the whole batch."""
        runner = self._runner_for(changes)
        inputs = runner.placed_inputs()
        passes = self._single.batch_size if known.BATCH_OF_ONE in changes and self._single else 1
        wrapped = known.contiguous if known.CONTIGUOUS in changes else nullcontext
        with wrapped(runner.model) as model, runner.autocasting():
            timing = runner.device.time(
                "diagnose",
                lambda: model(*inputs.args, **inputs.kwargs),
                flags=known.flags_with(self.flags, changes),
            )
        return Timing(timing.value.seconds * passes, timing.value.busy) if timing else None


def _gap_to_batch(alone: list[Tensor], batch: list[Tensor], size: int) -> float | None:
    """How far the last sample's outputs move when it runs alone. None if none is by sample."""
    gaps = [
        error_of([one], [whole[tuple(slice(-length, None) for length in one.shape)]])
        for one, whole in zip(alone, batch, strict=False)
        if one.ndim == whole.ndim and one.numel() * size == whole.numel() > 0
    ]
    return max(gaps, default=None)
