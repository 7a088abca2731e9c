"""The evidence that a model's runs on two devices give, beside its judged layers."""

from dataclasses import replace
from functools import cache, partial

from ulpscope.analysis.diagnose import changes as known
from ulpscope.analysis.diagnose.bench import Bench
from ulpscope.analysis.diagnose.checks import NAN_ON_FAST_PATH, unseen_atomics
from ulpscope.analysis.diagnose.layers import Layers, measure_layers
from ulpscope.analysis.diagnose.origin import origin_in
from ulpscope.analysis.diagnose.result import Check
from ulpscope.analysis.diagnose.scores import error_of, is_broken, verdict_of
from ulpscope.analysis.evidence import Evidence, LayerFacts
from ulpscope.analysis.verdicts import Conclusion, Doubt, Verdict, beyond_fp32, severity
from ulpscope.analysis.walk import first
from ulpscope.ops.dot.tf32_guess import least_sure_guess
from ulpscope.text import listed_layers
from ulpscope.torch_internals import is_compiled
from ulpscope.traces.events import ModuleCall
from ulpscope.traces.flags import flag_behind

_ON_THAT_GPU = "To settle it, run this on that GPU."


def gather(bench: Bench, checks: tuple[Check, ...]) -> Evidence:
    on_device, on_cpu = (is_broken(x, error_of(x, bench.truth)) for x in (bench.device, bench.cpu))
    runner = bench.on_cpu if on_cpu and not on_device else bench.on_device
    where = "both devices" if on_cpu and on_device else f"the {runner.device.word} alone"
    origin = cache(partial(origin_in, runner, bench.in_float64, bench.flags))

    failed = {check.name: check.text for check in checks if not check.passed}
    # Runs that don't repeat differ by rounding at least, even if these two happened to agree.
    least: Verdict = "fp32-rounding" if "repeatable" in failed else "identical"
    fast_path = None
    if text := failed.pop("fast-path", None):
        verdict: Verdict = "non-finite" if text == NAN_ON_FAST_PATH else "not-rounding"
        fast_path = Conclusion(verdict, text, cause="fast-path")
    uses_atomics = any(event.uses_atomics for event in bench.layers.trace.events)
    causes = {
        "independent-samples": "samples-mix",
        "repeatable": "atomics" if uses_atomics else None,
    }
    findings = (Conclusion(least, text, cause=causes.get(x, x)) for x, text in failed.items())
    return Evidence(
        steps=bench.layers.steps,
        facts=partial(_facts, bench, bench.layers, False, ""),
        blind_spot=partial(_blind_spot, bench),
        gap=error_of(bench.device, bench.cpu),
        output=max(bench.output, bench.repeat, least, key=severity),
        error=verdict_of(bench.device, bench.truth),
        nan=f"The output has NaN or infinity on {where}." if on_cpu or on_device else "",
        origin_in=lambda step: origin(step.author.name),
        other_fault=fast_path,
        failed_check=next(findings, None),
    )


def with_fix(found: Evidence, bench: Bench, fix: known.Changes, has_gap: bool) -> Evidence:
    """Adds what the search for a fix has shown. `has_gap` is whether there was one to close."""
    layers, remark = bench.layers, ""
    changes = [change for change in fix if change is not known.EVAL] if has_gap else []
    if has_gap and not changes and not found.fault and layers.may_use_tf32 and not bench.is_narrow:
        # A small bug can pass for TF32, until TF32 is off and it is still there.
        flags = known.flags_with(bench.flags, (known.TF32,))
        exact = measure_layers(bench.on_device, bench.on_cpu, bench.in_float64, flags)
        if first(exact.steps, "not-rounding"):
            layers, remark = exact, "That stays with TF32 off."
    if known.AUTOCAST in changes:
        found = replace(found, closed_by="autocast")
    elif changes and all(change.adds_precision for change in changes):
        found = replace(found, closed_by="precision")
    return replace(
        found, steps=layers.steps, facts=partial(_facts, bench, layers, known.EVAL in fix, remark)
    )


def _facts(
    bench: Bench, layers: Layers, eval_cures: bool, remark: str, call: ModuleCall
) -> LayerFacts:
    drew_random = any(step.drew_random for step in layers.steps if step.author == call)
    return LayerFacts(
        kind=type(bench.on_cpu.model.get_submodule(call.name)).__name__,
        drew_random=drew_random,
        training="It draws random numbers in training mode." if drew_random and eval_cures else "",
        remark=remark,
    )


def _blind_spot(bench: Bench, verdict: Verdict) -> Doubt | None:
    """What was guessed or not run, if the verdict rests on it."""
    trace, rows = bench.layers.trace, bench.layers.rows

    def on_a_real_gpu(reason: str) -> Doubt:
        return Doubt(f"But on a real GPU, {reason}.", _ON_THAT_GPU, is_likelier=False)

    if beyond_fp32(verdict):
        flagged = [layer for layer in rows if beyond_fp32(layer.verdict)]
        guesses = [None if x.narrow else least_sure_guess(trace.within(x.name)) for x in flagged]
        if guesses and all(guess and not guess.is_sure for guess in guesses):
            return on_a_real_gpu(f"it is only a guess that {flagged[0].title} uses TF32")
        return None
    if unseen_atomics(bench):
        return Doubt("An emulated GPU can't show by how much.", _ON_THAT_GPU)
    if bench.output == "identical" and not trace.exact:
        names = listed_layers(event.name for event in trace.inexact_events)
        return on_a_real_gpu(f"rounding may differ in {names}")
    left = (event.name for event in trace.inexact_events if not event.call)
    if allowed := [name for name in left if flag_behind(name) in bench.layers.lowered]:
        return on_a_real_gpu(f"{listed_layers(allowed)} may use TF32, which is not emulated there")
    if (guess := least_sure_guess(trace)) and not guess.is_sure:
        return on_a_real_gpu("it is only a guess that these convolutions do not use TF32")
    has_compiled_part = any(map(is_compiled, bench.on_cpu.model.modules()))
    if verdict == "identical" and has_compiled_part and bench.on_device.device.is_gpu:
        return Doubt(
            "But the compiled code was not run.", "To settle it, use trace and diff.", False
        )
    return None
