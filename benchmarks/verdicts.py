"""How often `compare` is right about bugs and harmless changes in pretrained models.

Run `python -m benchmarks.verdicts` from the clone's root. It exits 1 if a target is missed. With
`--held-out`, it uses models, outputs and bugs that the rules were not tuned on.
"""

import argparse
import sys
from collections import Counter
from dataclasses import dataclass

import torch

import ulpscope
from benchmarks import held_out, planted, pretrained
from benchmarks.measuring import Table
from ulpscope.analysis.compare import Comparison
from ulpscope.analysis.measures import is_as_exact_as_cpu, relative_l2

BUG, TINY_BUG = "Bugs", "Bugs within float32 rounding"
FLOAT32, NARROW = "Harmless, in float32", "Harmless, in TF32, FP16 or BF16"
ANSWERS = ("Rounding", "Can't tell", "Not rounding")


@dataclass(frozen=True)
class Case:
    name: str
    truth: str
    told: Comparison  # given the precision
    untold: Comparison


def answer(comparison):
    is_fault = comparison.verdict in ("not-rounding", "non-finite")
    return ANSWERS[2 * is_fault if comparison.certain else 1]


def cases_of(model, subject, bugs, harmless, views):
    plain = subject.run()
    exact = planted.Change(model, "float64", "", torch.nn.Module.double).output(subject)
    for change in (*bugs, *harmless):
        changed = change.output(subject)
        for view_name, view in views.items():
            a, b = view(plain), view(changed)
            truth = FLOAT32 if change.precision == "fp32" else NARROW
            if change in bugs:
                # Float64, not `compare`, says whether a bug did more than rounding does.
                errors = (relative_l2(each, view(exact)) for each in (b, a))
                truth = TINY_BUG if is_as_exact_as_cpu(*errors) else BUG
            told = ulpscope.compare(a, b, precision=change.precision)
            yield Case(f"{model}, {view_name}: {change.name}", truth, told, ulpscope.compare(a, b))


def tuned_cases():
    for model in pretrained.REPOSITORIES:
        bugs, harmless = (
            [each for each in changes if each.model == model]
            for changes in (planted.BUGS, planted.HARMLESS)
        )
        yield from cases_of(model, pretrained.load(model), bugs, harmless, {"output": lambda x: x})


def held_out_cases():
    for model in held_out.REPOSITORIES:
        subject = held_out.load(model)
        bugs = held_out.bugs(model, subject.model)
        yield from cases_of(model, subject, bugs, held_out.harmless(), held_out.VIEWS)


def tolerances_that_pass(cases):
    """How many of the offered tolerances hold on other inputs, and how many were offered."""
    offered = {case.name: case.told.assert_close for case in cases if case.told.assert_close}
    passed = total = 0
    for model in pretrained.REPOSITORIES:
        subject = pretrained.load(model, draw=1)
        plain = subject.run()
        for change in (each for each in planted.HARMLESS if each.model == model):
            # An identical result gets a test of equality, which claims no margin.
            if (call := offered.get(f"{model}, output: {change.name}")) and "rtol=0," not in call:
                total += 1
                try:
                    exec(call, {"torch": torch, "a": plain, "b": change.output(subject)})
                    passed += 1
                except AssertionError:
                    print(f"Fails on other inputs: {model}: {change.name}: {call}")
    return passed, total


def print_confusion(cases):
    print(f"| Truth | `precision` | {' | '.join(ANSWERS)} |\n|---|---|---|---|---|")
    for label, field in (("given", "told"), ("not given", "untold")):
        counts = Counter((case.truth, answer(getattr(case, field))) for case in cases)
        for truth in (BUG, TINY_BUG, FLOAT32, NARROW):
            if any(row := [counts[truth, each] for each in ANSWERS]):
                print(f"| {truth} | {label} | {' | '.join(map(str, row))} |")
    print()
    for case in cases:
        if answer(case.told) != ANSWERS[2 * (case.truth == BUG)]:
            print(f"{case.name} ({case.truth}): {case.told.headline}")
    print()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--held-out", action="store_true")
    is_held_out = parser.parse_args().held_out
    cases = list(held_out_cases() if is_held_out else tuned_cases())
    print_confusion(cases)
    passed, offered = (0, 0) if is_held_out else tolerances_that_pass(cases)

    table = Table()
    cleared = sum(case.truth == BUG and answer(case.told) == "Rounding" for case in cases)
    table.row('Bugs cleared with `precision="fp32"`', cleared, "0", not cleared)
    for label, field in (("given", "told"), ("not given", "untold")):
        answers = [(case.truth, answer(getattr(case, field))) for case in cases]
        accused = sum(each in ((FLOAT32, ANSWERS[2]), (NARROW, ANSWERS[2])) for each in answers)
        table.row(f"Harmless changes called a bug, precision {label}", accused, "0", not accused)
        unsure = sum(each == "Can't tell" for _, each in answers)
        # Most held-out bugs are small enough for BF16 rounding, so only the precision can decide.
        has_target = field == "told" or not is_held_out
        target, met = "at most a fifth" * has_target, 5 * unsure <= len(cases) or not has_target
        table.row(f"Can't tell, precision {label}", f"{unsure} of {len(cases)}", target, met)
    if offered:
        result = f"{passed} of {offered}"
        table.row("Tolerances that hold on other inputs", result, "all", passed == offered)
    return int(not table.all_met)


if __name__ == "__main__":
    sys.exit(main())
