"""The checks for causes that are not rounding."""

from collections.abc import Iterator
from dataclasses import replace

from torch import nn

from ulpscope.analysis.diagnose.bench import Outputs
from ulpscope.analysis.diagnose.result import Check
from ulpscope.analysis.diagnose.scores import error_of, is_broken, verdict_of
from ulpscope.analysis.limits import SAME_IN_FLOAT64
from ulpscope.analysis.measures import is_as_exact_as_cpu
from ulpscope.analysis.verdicts import beyond_fp32
from ulpscope.text import listed_layers, number
from ulpscope.torch_internals import AnyBatchNorm, AnyDropout

NAN_ON_FAST_PATH = "The transformer's fast path gives NaN or infinity, and its own layers do not."


def run_checks(bench: Outputs) -> Iterator[Check]:
    modules = bench.on_cpu.model.named_modules()
    if training := [name for name, module in modules if _acts_on_training(module)]:
        text = (
            f"In training mode: {listed_layers(training)}. There, dropout draws masks and batch "
            "norm depends on the batch. For inference, call model.eval()."
        )
        yield Check("training-mode", False, text)
    else:
        yield Check("training-mode", True, "No dropout or batch norm is in training mode.")
    if random := bench.random_layers:
        text = (
            f"Random numbers are drawn in: {listed_layers(random)}. "
            "One seed gives other numbers on a GPU than on the CPU."
        )
        yield Check("random-numbers", False, text)
    else:
        yield Check("random-numbers", True, "The forward pass draws from no global generator.")
    yield _repeatable(bench)
    if not random:
        yield from _independent_samples(bench)


def _acts_on_training(module: nn.Module) -> bool:
    """Whether it is a stock layer that is in training mode, and computes something else there."""
    if isinstance(module, AnyDropout):
        acts = module.p > 0
    elif isinstance(module, AnyBatchNorm):
        acts = module.track_running_stats
    elif isinstance(module, nn.RNNBase | nn.MultiheadAttention):
        acts = module.dropout > 0
    else:
        acts = isinstance(module, nn.RReLU)
    return module.training and acts


def unseen_atomics(bench: Outputs) -> list[str]:
    """The operations whose order a real GPU changes from run to run, and an emulated one can't."""
    is_unseen = bench.trace.is_emulated and not bench.flags.deterministic
    return [event.name for event in bench.trace.events if event.uses_atomics and is_unseen]


def _repeatable(bench: Outputs) -> Check:
    if gap := error_of(bench.device, bench.again):
        size = "more than float32 rounding" if beyond_fp32(bench.repeat) else "float32 rounding"
        return Check(
            "repeatable", False, f"Two runs on the device differ by {number(gap)}: {size}."
        )
    if atomics := unseen_atomics(bench):
        text = (
            f"On a real GPU, runs will differ by rounding: {listed_layers(atomics)} adds with "
            "atomics, in an order that changes from run to run."
        )
        return Check("repeatable", False, text)
    where = "emulated runs" if bench.trace.is_emulated else "runs on the device"
    return Check("repeatable", True, f"Two {where} gave the same values.")


def _independent_samples(bench: Outputs) -> Iterator[Check]:
    if not (sample := bench.alone(0)):
        return
    if sample.moved <= SAME_IN_FLOAT64:
        text = "In float64, a sample gives the same output alone as in its batch."
        yield Check("independent-samples", True, text)
        return
    text = (
        "If dimension 0 is the batch, its samples affect each other: run alone, the last one "
        f"moves by {number(sample.moved)}, even in float64."
    )
    if bench.single:
        text += " The model takes dimension 1 for the batch: is batch_first=True missing?"
    yield Check("independent-samples", False, text)


def check_fast_path(bench: Outputs) -> Iterator[Check]:
    """All other runs leave the fused kernels of PyTorch's transformer layers off."""
    parts = bench.on_cpu.model.modules()
    if not any(
        isinstance(x, nn.MultiheadAttention) and x.batch_first and not x.training for x in parts
    ):
        return
    runners = (replace(each, takes_fast_path=True) for each in (bench.on_cpu, bench.on_device))
    cpu, device = (each.run(bench.flags).value for each in runners)
    if any(is_broken(x, 0) for x in (cpu, device)) and not is_broken(bench.device, 0):
        yield Check("fast-path", False, NAN_ON_FAST_PATH)
        return
    gap, without = error_of(device, cpu), error_of(bench.device, bench.cpu)
    text = (
        f"The outputs differ by {number(gap)} with the transformer's fast path, and by "
        f"{number(without)} without it, as in all other figures here."
    )
    yield Check(
        "fast-path",
        not beyond_fp32(verdict_of(device, cpu)) or is_as_exact_as_cpu(gap, without),
        text,
    )
