"""`diagnose`: the runs, the checks and the search for a fix, in order."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ulpscope.analysis import walk
from ulpscope.analysis.causes import conclude
from ulpscope.analysis.diagnose import changes as known
from ulpscope.analysis.diagnose.bench import Bench
from ulpscope.analysis.diagnose.checks import check_fast_path, run_checks, unseen_atomics
from ulpscope.analysis.diagnose.gathering import gather, with_fix
from ulpscope.analysis.diagnose.result import Check, Diagnosis
from ulpscope.analysis.diagnose.scores import error_of
from ulpscope.analysis.diagnose.trials import Trials
from ulpscope.analysis.report import setup
from ulpscope.analysis.runs.bystanders import Survey
from ulpscope.analysis.runs.functions import as_module
from ulpscope.analysis.runs.runner import Runner
from ulpscope.analysis.runs.running import Inputs, announcer, assumptions
from ulpscope.analysis.verdicts import Verdict, beyond_fp32, is_fault, sentences
from ulpscope.devices.base import Device
from ulpscope.devices.catalog import cpu_device, open_device
from ulpscope.ops.dot.tf32_guess import least_sure_guess
from ulpscope.text import listed_layers
from ulpscope.torch_internals import is_compiled
from ulpscope.traces import randomness
from ulpscope.traces.flags import current_flags, flag_words

# PyTorch documents a deterministic CUDA kernel for these. An emulated GPU can't try it.
_HAVE_DETERMINISTIC_KERNELS = {"index_add", "index_add_", "scatter_add", "scatter_add_"}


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

    The model is a module or any function. Whatever a run changes, such as buffers, generators and
    flags, is put back. Raises `InputError` if it can't run.
    """
    given = Inputs(inputs, {**(kwargs or {}), **keyword_inputs})
    model = as_module(model, given)
    return diagnose_on(open_device(str(device)), model, given, timings, announcer("diagnose"))


def diagnose_on(
    target: Device,
    model: nn.Module,
    given: Inputs,
    timings: bool,
    announce: Callable[[str], None] = lambda _: None,
) -> Diagnosis:
    has_fast_path = torch.backends.mha.get_fastpath_enabled()
    with randomness.preserved(target.torch_device), torch.inference_mode(False), torch.no_grad():
        on_cpu = Runner(model, given, cpu_device(), survey=Survey(model, given))
        on_device, in_float64 = replace(on_cpu, device=target), replace(on_cpu, dtype=torch.float64)
        announce("comparing each layer with float64")
        bench = Bench(on_cpu, on_device, in_float64, current_flags())
        announce("checking for causes other than rounding")
        checks = (*run_checks(bench), *(check_fast_path(bench) if has_fast_path else ()))
        return _report(
            bench, checks, timings and target.is_gpu and not target.is_emulated, announce
        )


def _report(
    bench: Bench, checks: tuple[Check, ...], timed: bool, announce: Callable[[str], None]
) -> Diagnosis:
    found, model = gather(bench, checks), bench.on_cpu.model
    failing = found.overflow or found.lost_to_half_precision
    needs_eval = beyond_fp32(bench.repeat) and any(module.training for module in model.modules())
    settled = bench.in_eval_mode() if needs_eval else bench
    trials = Trials(settled, failing.author.name if failing else None, announce)
    # While the model draws random numbers, no change can be told from another.
    is_random = beyond_fp32(settled.repeat) and any(x.drew_random for x in settled.layers.rows)
    changes = () if is_random else trials.smallest_fix()
    fix = (known.EVAL, *changes) if needs_eval and not beyond_fp32(settled.repeat) else changes
    found = with_fix(found, bench, fix, trials.has_gap and not is_random)
    conclusion = conclude(found)
    if conclusion.cause == "fast-path":
        fix = (*fix, known.FAST_PATH)
    if (atomics := set(unseen_atomics(bench))) and atomics <= _HAVE_DETERMINISTIC_KERNELS:
        fix = (*fix, known.DETERMINISTIC)

    before, after = (trials.time(()), trials.time(changes)) if timed and changes else (None, None)
    notes = list(_notes(settled, conclusion.verdict))
    if needs_eval and trials.made:
        notes.append("The settings were tried, and timed, after model.eval().")
    if before and after and (before.busy or after.busy):
        notes.append("Something else was using the GPU, so the timings may be off.")
    code = "\n".join(change.code for change in fix)
    if known.BATCH_OF_ONE in fix and settled.single:
        code = code.replace("{batch_dim}", str(settled.single.dim))
    first = walk.first((x for x in bench.layers.steps if not x.is_given), "reduced-precision")
    return Diagnosis(
        verdict=conclusion.verdict,
        certain=not conclusion.doubt,
        cause=conclusion.cause,
        summary=sentences(conclusion.summary, *_advice(bench, trials, conclusion.verdict, fix)),
        first_layer=first.author.name if first else conclusion.culprit,
        culprit=conclusion.culprit,
        fix=code or None,
        seconds=before.seconds if before else None,
        seconds_with_fix=after.seconds if after else None,
        gap=error_of(bench.device, bench.cpu),
        cpu_error=error_of(bench.cpu, bench.truth),
        device_error=error_of(bench.device, bench.truth),
        checks=checks,
        layers=bench.layers.rows,
        trials=tuple(trials.made.values()),
        notes=tuple(notes),
        model=type(model).__name__,
        source=bench.provenance.source.value,
        device=bench.provenance.device_name,
        environment=setup(bench.on_device.device.environment()),
        flags=flag_words(),
    )


def _advice(bench: Bench, trials: Trials, verdict: Verdict, fix: known.Changes) -> Iterator[str]:
    yield from assumptions(bench.on_device.assumed_autocast)
    shared = [step.author.name for step in bench.layers.steps if step.leaves_float64]
    if shared and not is_fault(verdict):
        yield (
            f"Both devices are far from float64 in {listed_layers(shared)}, whose result depends "
            "on the dtype."
        )
    if not beyond_fp32(verdict) and (allowed := bench.layers.may_use_tf32):
        yield f"TF32 is allowed in {listed_layers(allowed)}, so another GPU may differ more."
    if fix:
        yield f"The fix: {known.label_of(fix)}."
    elif trials.made:
        yield "No setting that was tried closes the gap."
    elif verdict == "reduced-precision" and not trials.has_gap:
        yield "The device is about as close to float64 as the CPU is, so no fix is needed."


def _notes(bench: Bench, verdict: Verdict) -> Iterator[str]:
    device, trace = bench.on_device.device, bench.layers.trace
    yield from device.limitations
    yield "Only the forward pass was checked. For gradients, use trace(backward=True) and diff."
    if device.is_emulated:
        yield (
            "An emulated GPU shows rounding. It cannot show a bug in the real one's kernels, its "
            "atomics or its timings."
        )
    if not trace.exact:
        names = ", ".join(dict.fromkeys(event.name for event in trace.inexact_events))
        yield f"Guessed, or left to the CPU where a GPU may differ: {names}."
    if guess := least_sure_guess(trace):
        yield str(guess)
    if not is_fault(verdict) and bench.batch_changes_bits():
        yield (
            "Rounding gives a sample other bits alone than in this batch. To keep them the same, "
            "run the model in a ulpscope.batch_invariant() block. That is slower, and neither "
            "more accurate nor closer to another device."
        )
    if any(map(is_compiled, bench.on_cpu.model.modules())):
        yield "The model ran uncompiled. To see what torch.compile changes, use trace and diff."
