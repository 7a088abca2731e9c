"""`diagnose`: the checks, in order, and the conclusion drawn from them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ulpscope.analysis.diagnose import changes as known
from ulpscope.analysis.diagnose.findings import Check, LayerErrors
from ulpscope.analysis.diagnose.layers import measure_layers
from ulpscope.analysis.diagnose.report import Report
from ulpscope.analysis.diagnose.runner import Inputs, Runner
from ulpscope.analysis.diagnose.scores import error_of, verdict_of
from ulpscope.analysis.diagnose.trials import Bench, Changes
from ulpscope.analysis.verdicts import Verdict, beyond_fp32, severity
from ulpscope.devices.base import Device
from ulpscope.devices.catalog import cpu_device, open_device
from ulpscope.errors import InputError
from ulpscope.text import number
from ulpscope.torch_internals import AnyBatchNorm, AnyDropout
from ulpscope.traces import randomness
from ulpscope.traces.flags import current_flags


def diagnose(
    model: nn.Module,
    /,
    *inputs: Any,
    device: str | torch.device = "auto",
    timings: bool = True,
    kwargs: Mapping[str, Any] | None = None,
    **keyword_inputs: Any,
) -> Report:
    """Find why `model(*inputs, **keyword_inputs)` differs between the CPU and `device`.

    `device` is "auto", "cpu", "cuda[:N]", "mps" or an emulated GPU such as "h100". PyTorch's
    flags are taken as they stand. On a real GPU the fix is timed, unless `timings` is false.
    Keyword inputs that are themselves called device, timings or kwargs go in `kwargs`.

    Only copies are run: the model, its buffers, the inputs, the random state and the flags are
    left as they were. Raises `InputError` if the model cannot be copied or run.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    given = Inputs(inputs, {**(kwargs or {}), **keyword_inputs})
    return diagnose_on(open_device(str(device)), model, given, timings)


def diagnose_on(target: Device, model: nn.Module, given: Inputs, timings: bool) -> Report:
    cpu = cpu_device()
    with randomness.preserved(target.torch_device), torch.inference_mode(False), torch.no_grad():
        bench = Bench(
            Runner(model, given, cpu),
            Runner(model, given, target),
            Runner(model, given, cpu, torch.float64),
            current_flags(),
        )
        return _examine(bench, timings and target.is_gpu and not target.is_emulated)


@dataclass(frozen=True)
class _Evidence:
    output: Verdict  # the device against the CPU
    repeat: Verdict  # the device against itself
    accuracy: Verdict  # the device against float64
    layers: tuple[LayerErrors, ...]
    training: list[str]

    @property
    def random(self) -> list[LayerErrors]:
        return [layer for layer in self.layers if layer.drew_random]

    def first(self, least: Verdict) -> LayerErrors | None:
        return next((x for x in self.layers if severity(x.verdict) >= severity(least)), None)


def _examine(bench: Bench, timed: bool) -> Report:
    model = bench.on_cpu.model
    found = _Evidence(
        output=verdict_of(bench.device, bench.cpu),
        repeat=verdict_of(bench.device, bench.again),
        accuracy=verdict_of(bench.device, bench.truth),
        layers=measure_layers(bench.on_device, bench.on_cpu, bench.in_float64, bench.flags),
        training=[name for name, module in model.named_modules() if _acts_on_training(module)],
    )
    checks = tuple(_checks(found, bench))
    needs_eval = beyond_fp32(found.repeat) and any(module.training for module in model.modules())
    settled = bench.in_eval_mode() if needs_eval else bench
    fix = _find_fix(settled, found, needs_eval)
    first, culprit = found.first("reduced-precision"), _culprit(found, settled, fix)
    verdict, summary = _conclusion(found, culprit, fix)
    if fix:
        summary += f" The fix: {' + '.join(change.label for change in fix)}."
    elif beyond_fp32(verdict):
        summary += " No setting that was tried closes the gap."

    changes = tuple(change for change in fix if change is not known.EVAL)
    before, after = (settled.time(()), settled.time(changes)) if timed and changes else (None, None)
    notes = list(bench.on_device.device.limitations)
    if bench.on_device.device.is_emulated:
        notes.append(
            "An emulated GPU shows rounding. It cannot show a bug in the real one's kernels, its "
            "random numbers, its atomics or its timings."
        )
    if needs_eval and settled.trials:
        notes.append("The settings were flipped, and timed, after model.eval().")
    if before and after and (before.busy or after.busy):
        notes.append("Something else was using the GPU, so the timings may be off.")
    return Report(
        verdict=verdict,
        summary=summary,
        first_layer=first.name if first else None,
        culprit=culprit.name if culprit and severity(verdict) >= severity("not-rounding") else None,
        fix=known.code_for(fix, settled.batch_dim if changes else None) if fix else None,
        seconds=before.seconds if before else None,
        seconds_with_fix=after.seconds if after else None,
        gap=error_of(bench.device, bench.cpu),
        cpu_error=error_of(bench.cpu, bench.truth),
        device_error=error_of(bench.device, bench.truth),
        checks=checks,
        layers=found.layers,
        trials=tuple(settled.trials.values()),
        notes=tuple(notes),
        model=type(model).__name__,
        source=bench.provenance.source.value,
        device=bench.provenance.device_name,
        environment=bench.on_device.device.environment(),
    )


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


def _listed(names: list[str]) -> str:
    unique = [f"'{name}'" if name else "the model itself" for name in dict.fromkeys(names)]
    return ", ".join(unique[:4]) + (f" and {len(unique) - 4} more" if len(unique) > 4 else "")


def _checks(found: _Evidence, bench: Bench) -> Iterator[Check]:
    if found.training:
        text = (
            f"In training mode: {_listed(found.training)}. There, dropout draws masks and batch "
            "norm depends on the batch. For inference, call model.eval()."
        )
        yield Check("training-mode", False, text)
    else:
        yield Check("training-mode", True, "No dropout or batch norm is in training mode.")
    if found.random:
        text = (
            f"Random numbers are drawn in: {_listed([layer.name for layer in found.random])}. "
            "One seed gives other numbers on a GPU than on the CPU."
        )
        yield Check("random-numbers", False, text)
    else:
        yield Check("random-numbers", True, "The forward pass draws from no global generator.")
    if found.repeat == "identical":
        yield Check("repeatable", True, "Two runs on the device gave the same values.")
    else:
        size = "more than float32 rounding" if beyond_fp32(found.repeat) else "float32 rounding"
        gap = number(error_of(bench.device, bench.again))
        yield Check("repeatable", False, f"Two runs on the device differ by {gap}: {size}.")


def _find_fix(bench: Bench, found: _Evidence, after_eval: bool) -> Changes:
    repeat = verdict_of(bench.device, bench.again) if after_eval else found.repeat
    if found.random and beyond_fp32(repeat):
        return ()  # while the model draws random numbers, no flip can be told from another
    bench.flip_each()
    fix: Changes = (known.EVAL,) if after_eval and not beyond_fp32(repeat) else ()
    if bench.has_gap:
        return (*fix, *(bench.smallest_fix() or ()))
    can_flip = not bench.attempt((known.DETERMINISTIC,)).skipped
    if repeat != "identical" and can_flip and bench.repeats_with((known.DETERMINISTIC,)):
        return (*fix, known.DETERMINISTIC)
    return fix


def _by_precision(fix: Changes) -> bool:
    return bool(fix) and all(change in known.PRECISION_CHANGES for change in fix)


def _culprit(found: _Evidence, bench: Bench, fix: Changes) -> LayerErrors | None:
    """The first layer whose error is not rounding. None if more precision closes the gap."""
    if found.random and beyond_fp32(found.repeat):
        return next((x for x in found.random if beyond_fp32(x.verdict)), found.random[0])
    if "non-finite" in (found.output, found.accuracy):
        return found.first("non-finite")
    if _by_precision(fix):
        return None
    if culprit := found.first("not-rounding"):
        return culprit
    if not beyond_fp32(found.output) or any(layer.narrow for layer in found.layers):
        return None
    # A small bug can pass for TF32, until TF32 is off and it is still there.
    layers = found.layers
    if bench.tf32_switches:
        flags = known.flags_with(bench.flags, bench.tf32_switches)
        layers = measure_layers(bench.on_device, bench.on_cpu, bench.in_float64, flags)
    return next((layer for layer in layers if beyond_fp32(layer.verdict)), None)


def _conclusion(found: _Evidence, culprit: LayerErrors | None, fix: Changes) -> tuple[Verdict, str]:
    """The output says how large the gap is. The layers and the fix say what kind it is."""
    first = found.first("reduced-precision")
    if culprit and culprit.drew_random and beyond_fp32(found.repeat):
        return "not-rounding", f"{culprit.title} draws random numbers, so no two runs agree."
    if "non-finite" in (found.output, found.accuracy):
        where = f" It starts in {culprit.title}." if culprit else ""
        return "non-finite", f"The output has NaN or infinity that another run does not.{where}"
    if culprit and beyond_fp32(found.output):
        why = "does not look like rounding"
        if culprit.verdict == "reduced-precision":
            why = "stays with TF32 off: a bug, unless it lowers the precision itself"
        return "not-rounding", (
            f"From identical inputs, {culprit.title} adds an error of {number(culprit.added)} "
            f"that {why}."
        )
    if culprit and found.accuracy == "not-rounding":
        return "not-rounding", (
            f"The CPU and the device agree, but both leave float64 at {culprit.title}: its code "
            "depends on the dtype, or is numerically unstable."
        )
    if not beyond_fp32(found.output):
        text = "The outputs are identical."
        if found.output != "identical":
            text = "The outputs differ by float32 rounding alone."
        if first:
            text += f" {first.title} is less exact, but that opens no gap in the output."
        if found.repeat != "identical":
            return "fp32-rounding", f"{text} Two runs on the device differ slightly."
        return found.output, text
    amplified = " The model amplifies that." if found.output == "not-rounding" else ""
    if first:
        count = len({layer.name for layer in found.layers if beyond_fp32(layer.verdict)})
        others = f", the first of {count} such layers" if count > 1 else ""
        return "reduced-precision", (
            f"{first.title} adds an error of {number(first.added)}, as TF32, FP16 or BF16 "
            f"would{others}.{amplified}"
        )
    if _by_precision(fix):
        return "reduced-precision", "No one layer stands out, but more precision closes the gap."
    if fix or found.repeat == "not-rounding":
        return "not-rounding", "No one layer stands out, yet the gap is not float32's rounding."
    return "fp32-rounding", "No layer adds more than float32 rounding, but the model amplifies it."
