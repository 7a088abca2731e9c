"""`diagnose`: the runs, the checks and the search for a fix, in order."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ulpscope.analysis.diagnose import changes as known
from ulpscope.analysis.diagnose.checks import NAN_ON_FAST_PATH, check_fast_path, run_checks
from ulpscope.analysis.diagnose.conclusion import Evidence, conclude
from ulpscope.analysis.diagnose.layers import measure_layers
from ulpscope.analysis.diagnose.non_finite import find_non_finite
from ulpscope.analysis.diagnose.result import Check, Diagnosis, Trial
from ulpscope.analysis.diagnose.scores import error_of, verdict_of
from ulpscope.analysis.diagnose.trials import Bench, Changes
from ulpscope.analysis.report import setup
from ulpscope.analysis.runs.functions import as_module
from ulpscope.analysis.runs.runner import Runner, fast_path, uncompiled
from ulpscope.analysis.runs.running import Inputs, announcer
from ulpscope.analysis.verdicts import Conclusion, Doubt, Verdict, beyond_fp32, is_fault, severity
from ulpscope.devices.base import Device
from ulpscope.devices.catalog import cpu_device, open_device
from ulpscope.ops.dot.tf32_guess import least_sure_guess
from ulpscope.torch_internals import is_compiled
from ulpscope.traces import randomness
from ulpscope.traces.flags import current_flags, flag_words


def diagnose(
    model: Callable[..., Any],
    /,
    *inputs: Any,
    device: str | torch.device = "auto",
    timings: bool = True,
    kwargs: Mapping[str, Any] | None = None,
    **keyword_inputs: Any,
) -> Diagnosis:
    """Find why `model(*inputs, **keyword_inputs)` differs between the CPU and `device`.

    `device` is "auto", "cpu", "cuda[:N]", "mps" or an emulated GPU such as "h100". PyTorch's
    flags are taken as they stand. On a real GPU the fix is timed, unless `timings` is false.
    Keyword inputs that are themselves called device, timings or kwargs go in `kwargs`.

    Only copies are run: the model, its buffers, the inputs, the random state and the flags are
    left as they were. The model is a module or any function. Raises `InputError` if it can't run.
    """
    model, given = as_module(model, Inputs(inputs, {**(kwargs or {}), **keyword_inputs}))
    return diagnose_on(open_device(str(device)), model, given, timings, announcer("diagnose"))


def diagnose_on(
    target: Device,
    model: nn.Module,
    given: Inputs,
    timings: bool,
    announce: Callable[[str], None] = lambda _: None,
) -> Diagnosis:
    cpu, has_fast_path = cpu_device(), torch.backends.mha.get_fastpath_enabled()
    with (
        randomness.preserved(target.torch_device),
        torch.inference_mode(False),
        torch.no_grad(),
        uncompiled(),
        fast_path(False),
    ):
        # One copy of the weights serves every run that is on the CPU.
        on_cpu = Runner(model, given, cpu)
        is_on_cpu = target.torch_device.type == "cpu"
        on_device = Runner(on_cpu.model, given, target, share_weights=is_on_cpu)
        in_float64 = Runner(on_cpu.model, given, cpu, torch.float64, share_weights=True)
        bench = Bench(on_cpu, on_device, in_float64, current_flags(), announce)
        report = _examine(
            bench, timings and target.is_gpu and not target.is_emulated, has_fast_path
        )
    if not any(map(is_compiled, model.modules())):
        return report
    note = "The model ran uncompiled. To see what torch.compile changes, use trace and diff."
    if report.verdict == "identical" and report.certain and target.is_gpu:
        doubt = Doubt(
            "But the compiled code was not run.", "To settle it, use trace and diff.", False
        )
        unsure = Conclusion(report.verdict, report.summary, doubt=doubt)
        report = replace(report, summary=unsure.summary, certain=False)
    return replace(report, notes=(*report.notes, note))


def _examine(bench: Bench, timed: bool, has_fast_path: bool) -> Diagnosis:
    model = bench.on_cpu.model
    bench.announce("comparing each layer with float64")
    layers = measure_layers(bench.on_device, bench.on_cpu, bench.in_float64, bench.flags)
    found = Evidence(
        output=verdict_of(bench.device, bench.cpu),
        repeat=_repeat(bench),
        accuracy=verdict_of(bench.device, bench.truth),
        layers=layers,
        non_finite=find_non_finite(bench, layers),
    )
    bench.announce("checking for causes other than rounding")
    checks = (*run_checks(bench, layers), *(check_fast_path(bench) if has_fast_path else ()))
    needs_eval = beyond_fp32(found.repeat) and any(module.training for module in model.modules())
    settled = bench.in_eval_mode() if needs_eval else bench
    fix = _find_fix(settled, found, needs_eval)
    conclusion, fix = _with_checks(conclude(found, settled, fix), fix, checks)
    summary = conclusion.summary
    if fix:
        summary += f" The fix: {' + '.join(change.label for change in fix)}."
    elif beyond_fp32(conclusion.verdict) and (settled.has_gap or conclusion.culprit is not None):
        summary += " No setting that was tried closes the gap."
    if assumed := bench.on_device.assumed_autocast:
        summary += (
            f" This takes the autocast block around the call for CUDA's, enabled, in {assumed}."
        )

    changes = tuple(change for change in fix if change not in (known.EVAL, known.FAST_PATH))
    before, after = (settled.time(()), settled.time(changes)) if timed and changes else (None, None)
    notes = list(_notes(settled, found, conclusion.verdict))
    if needs_eval and settled.trials:
        notes.append("The settings were flipped, and timed, after model.eval().")
    if before and after and (before.busy or after.busy):
        notes.append("Something else was using the GPU, so the timings may be off.")
    first = found.first("reduced-precision")
    return Diagnosis(
        verdict=conclusion.verdict,
        certain=not conclusion.doubt,
        cause=conclusion.cause,
        summary=summary,
        first_layer=first.name if first else conclusion.culprit,
        culprit=conclusion.culprit,
        fix=known.code_for(fix, settled.batch_dim if changes else None) if fix else None,
        seconds=before.seconds if before else None,
        seconds_with_fix=after.seconds if after else None,
        gap=error_of(bench.device, bench.cpu),
        cpu_error=error_of(bench.cpu, bench.truth),
        device_error=error_of(bench.device, bench.truth),
        checks=checks,
        layers=layers.rows,
        trials=tuple(_in_hindsight(x, conclusion, settled) for x in settled.trials.values()),
        notes=tuple(notes),
        model=type(model).__name__,
        source=bench.provenance.source.value,
        device=bench.provenance.device_name,
        environment=setup(bench.on_device.device.environment()),
        flags=flag_words(),
    )


def _in_hindsight(trial: Trial, conclusion: Conclusion, bench: Bench) -> Trial:
    """A trial's outputs can't tell amplified rounding from a fault, but the layers can."""
    if not trial.verdict or trial.verdict == "non-finite":
        return trial
    gravest: Verdict = conclusion.verdict
    if trial.closes:
        is_narrow = bench.is_narrow and known.FLOAT32.name not in trial.changes
        gravest = "reduced-precision" if is_narrow else "fp32-rounding"
    elif is_fault(gravest) or not is_fault(trial.verdict):
        return trial
    return replace(
        trial, verdict=min(trial.verdict, max(gravest, "fp32-rounding", key=severity), key=severity)
    )


def _repeat(bench: Bench) -> Verdict:
    """A NaN that comes back in the same places is a repeat too."""
    is_same = not (error_of(bench.device, bench.again) or error_of(bench.again, bench.device))
    return "identical" if is_same else verdict_of(bench.device, bench.again)


def _find_fix(bench: Bench, found: Evidence, after_eval: bool) -> Changes:
    repeat = _repeat(bench) if after_eval else found.repeat
    if found.random and beyond_fp32(repeat):
        return ()  # while the model draws random numbers, no flip can be told from another
    particular: list[known.Change] = []
    failing = found.loses_accuracy.name if found.loses_accuracy else None
    if found.non_finite:
        failing = found.non_finite.culprit if found.non_finite.cause == "overflow" else None
    bench.must_match_float64 = failing is not None
    if failing and bench.narrow_dtype:
        particular.append(known.layer_in_float32(failing, bench.narrow_dtype))
    made = (layout.dtype for event in found.layers.trace.events for layout in event.outputs)
    if not bench.narrow_dtype and any(dtype in (torch.float16, torch.bfloat16) for dtype in made):
        particular.append(known.AUTOCAST)
    bench.flip_each(tuple(particular))
    fix: Changes = (known.EVAL,) if after_eval and not beyond_fp32(repeat) else ()
    if bench.has_gap:
        is_rounding = bench.must_match_float64 or (
            bench.is_narrow and not found.first("not-rounding")
        )
        return (*fix, *(bench.smallest_fix(only_precision=is_rounding) or ()))
    can_flip = not bench.attempt((known.DETERMINISTIC,)).skipped
    if repeat != "identical" and can_flip and bench.repeats_with((known.DETERMINISTIC,)):
        return (*fix, known.DETERMINISTIC)
    return fix


def _with_checks(
    found: Conclusion, fix: Changes, checks: tuple[Check, ...]
) -> tuple[Conclusion, Changes]:
    """Two of the checks find what no comparison of layers can."""
    failed = {check.name: check.text for check in checks if not check.passed}
    if "fast-path" in failed and found.culprit is None and found.verdict != "non-finite":
        summary = "The transformer's fused fast path opens a gap that its own layers do not."
        found, fix = Conclusion("not-rounding", summary, cause="fast-path"), (*fix, known.FAST_PATH)
        if failed["fast-path"] == NAN_ON_FAST_PATH:
            found = replace(found, verdict="non-finite", finding=NAN_ON_FAST_PATH)
    if text := failed.get("independent-samples"):
        found = replace(
            found, finding=f"{found.finding} {text}", cause=found.cause or "samples-mix"
        )
    return found, fix


def _notes(bench: Bench, found: Evidence, verdict: Verdict) -> Iterator[str]:
    device, trace = bench.on_device.device, found.layers.trace
    yield from device.limitations
    yield "Only the forward pass was checked. For gradients, use trace(backward=True) and diff."
    if device.is_emulated:
        yield (
            "An emulated GPU shows rounding. It cannot show a bug in the real one's kernels, its "
            "random numbers, its atomics or its timings."
        )
    if not trace.exact:
        names = ", ".join(dict.fromkeys(event.name for event in trace.inexact_events))
        yield f"Guessed, or left to the CPU where a GPU may differ: {names}."
    if guess := least_sure_guess(trace):
        yield str(guess)
    if verdict not in ("not-rounding", "non-finite") and bench.batch_changes_bits():
        yield (
            "Rounding gives a sample other bits alone than in this batch. To keep them the same, "
            "run the model in a ulpscope.batch_invariant() block. That is slower, and neither "
            "more accurate nor closer to another device."
        )
