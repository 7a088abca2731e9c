"""The model on the CPU, on the device and in float64, with the outputs that they give."""

from dataclasses import dataclass, field, replace
from functools import cached_property

from torch import Tensor

from ulpscope.analysis import limits
from ulpscope.analysis.diagnose.changes import EVAL
from ulpscope.analysis.diagnose.layers import measure_layers
from ulpscope.analysis.diagnose.scores import error_of, verdict_of
from ulpscope.analysis.runs.runner import Runner
from ulpscope.analysis.runs.running import Inputs
from ulpscope.analysis.verdicts import Verdict
from ulpscope.errors import InputError
from ulpscope.nested import tensors_in
from ulpscope.traces.events import Trace
from ulpscope.traces.flags import Flags
from ulpscope.traces.values import copied, is_narrow


@dataclass(frozen=True)
class Sample:
    """One sample of the batch, run alone."""

    dim: int
    batch_size: int
    inputs: Inputs
    truth: list[Tensor]  # its output in float64
    moved: float  # how far that is from its float64 output in the batch


@dataclass(eq=False)
class Outputs:
    """What the runs gave, which is all that the checks need."""

    on_cpu: Runner
    on_device: Runner
    in_float64: Runner
    flags: Flags
    cpu: list[Tensor]
    device: list[Tensor]
    again: list[Tensor]  # from a second run on the device
    truth: list[Tensor]
    trace: Trace  # on the device
    random_layers: list[str]  # those that drew random numbers
    _alone: dict[int, Sample | None] = field(default_factory=dict, init=False)

    @cached_property
    def output(self) -> Verdict:
        """The likelier reading of the gap between the device's output and the CPU's."""
        return verdict_of(self.device, self.cpu)

    @cached_property
    def repeat(self) -> Verdict:
        """Likewise between two runs on the device. NaN in the same places is a repeat too."""
        is_same = not (error_of(self.device, self.again) or error_of(self.again, self.device))
        return "identical" if is_same else verdict_of(self.device, self.again)

    def alone(self, dim: int) -> Sample | None:
        """The last sample along `dim`, run alone. The first step of a sequence would not move."""
        if dim not in self._alone:
            self._alone[dim] = self._run_alone(dim)
        return self._alone[dim]

    def _run_alone(self, dim: int) -> Sample | None:
        sizes = [x.shape[dim] for x in tensors_in(self.on_cpu.inputs) if x.ndim > dim]
        if not sizes or sizes[0] < 2:
            return None

        def cut(tensor: Tensor) -> Tensor:
            in_batch = tensor.ndim > dim and tensor.shape[dim] == sizes[0]
            return tensor.narrow(dim, -1, 1).clone() if in_batch else tensor

        inputs = copied(self.on_cpu.inputs, cut)
        try:
            truth = replace(self.in_float64, inputs=inputs).run(self.flags).value
        except InputError:
            return None
        moved = _gap_to_batch(truth, self.truth, sizes[0])
        return None if moved is None else Sample(dim, sizes[0], inputs, truth, moved)

    @cached_property
    def single(self) -> Sample | None:
        """A sample that owes nothing to the rest of its batch."""
        sample = self.alone(0)
        if sample and sample.moved > limits.SAME_IN_FLOAT64:  # the sequence may come first
            sample = self.alone(1)
        return sample if sample and sample.moved <= limits.SAME_IN_FLOAT64 else None

    def batch_changes_bits(self) -> bool:
        """Whether an independent sample gets other bits on the device when it runs alone."""
        if not (single := self.single):
            return False
        alone = replace(self.on_device, inputs=single.inputs).run(self.flags).value
        return bool(_gap_to_batch(alone, self.device, single.batch_size))


class Bench(Outputs):
    """Makes those runs, and measures the error that each layer adds."""

    def __init__(self, on_cpu: Runner, on_device: Runner, in_float64: Runner, flags: Flags) -> None:
        cpu = on_cpu.run(flags).value
        if not any(tensor.numel() for tensor in cpu):
            raise InputError("model returned no tensor with elements: there is nothing to compare")
        first = on_device.run(flags)
        self.provenance = first.provenance
        # Watching a real device can change its kernels, so only an emulated one's run is reused.
        again = None if on_device.device.is_emulated else on_device.run(flags).value
        self.layers = layers = measure_layers(on_device, on_cpu, in_float64, flags)
        outputs = cpu, first.value, again or layers.output, layers.truth
        random = [layer.name for layer in layers.rows if layer.drew_random]
        super().__init__(on_cpu, on_device, in_float64, flags, *outputs, layers.trace, random)
        state = tensors_in((on_cpu.model, on_cpu.inputs), in_modules=True)
        self.narrow_dtype = next((x.dtype for x in state if is_narrow([x])), None)
        self.is_narrow = is_narrow([*state, *self.cpu])

    def in_eval_mode(self) -> "Bench":
        runners = self.on_cpu, self.on_device, self.in_float64
        on_cpu, on_device, in_float64 = (replace(x, edits=(EVAL.code,)) for x in runners)
        return Bench(on_cpu, on_device, in_float64, self.flags)


def _gap_to_batch(alone: list[Tensor], batch: list[Tensor], size: int) -> float | None:
    """How far the last sample's outputs move when it runs alone. None if none is by sample."""
    gaps = [
        error_of([one], [whole[tuple(slice(-length, None) for length in one.shape)]])
        for one, whole in zip(alone, batch, strict=False)
        if one.ndim == whole.ndim and one.numel() * size == whole.numel() > 0
    ]
    return max(gaps, default=None)
