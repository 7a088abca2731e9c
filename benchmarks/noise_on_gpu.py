"""Does a floor that was measured on the CPU admit what a real GPU gives?

Run `python -m benchmarks.noise_on_gpu [SEED]` from the clone's root, on a CUDA GPU, with
torchvision installed. Each SEED gives other weights and inputs. It exits 1 if a target is missed.
With `--opinfo`, it sweeps PyTorch's own samples for each operation instead, which needs expecttest.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import warnings
from collections import Counter, defaultdict

import torch

import ulpscope
from benchmarks import noise_cases
from benchmarks.measuring import Table
from ulpscope.torch_internals import tree_map_only
from ulpscope.traces.flags import ALL_TF32, NO_TF32, applied

ADMITTED, REFUSED, UNTESTABLE, NOT_RUN = "admitted", "refused", "nothing can be tested", "not run"
SAMPLES_OF_EACH = 6
# A GPU draws other random numbers, and leaves other junk in memory that was never written.
NOT_FUNCTIONS = (
    "rand empty dropout normal uniform bernoulli multinomial cauchy exponential geometric rrelu "
    "lowrank jiterator fractional"
)


def outcome_of(function, inputs):
    """The outcome, the floor over the GPU's gap if there is one, and what the check said."""
    floor = ulpscope.noise(function, *inputs)
    actual = function(
        *tree_map_only((torch.Tensor, torch.nn.Module), lambda x: x.to("cuda"), inputs)
    )
    if floor.measured.is_untestable:
        return UNTESTABLE, None, ""
    found = ulpscope.compare(floor.output, actual, noise=floor)
    # The band is four floors wide.
    ratios = [step.allowed / 4 / step.gap for step in found.band if step.gap]
    try:
        floor.check(actual)
    except AssertionError as error:  # such as a result that is NaN throughout
        return UNTESTABLE if str(error).startswith("Nothing") else REFUSED, None, found.summary
    return ADMITTED, statistics.median(ratios) if ratios else None, ""


def run_case(numbered):
    number, seed = numbered
    case = noise_cases.cases()[number]
    function, inputs = case.build(1000 * seed + number)
    with applied(ALL_TF32 if case.precision == "tf32" else NO_TF32):
        try:
            return number, *outcome_of(function, inputs)
        except (ulpscope.InputError, RuntimeError) as error:
            return number, NOT_RUN, None, str(error)


def operations():
    from torch.testing._internal.common_methods_invocations import op_db

    usable = (
        x for x in op_db if all(torch.float32 in x.supported_dtypes(d) for d in ("cpu", "cuda"))
    )
    return [x for x in usable if not any(word in x.name for word in NOT_FUNCTIONS.split())]


def run_operation(number):
    info, outcomes, message = operations()[number], Counter(), ""
    torch.manual_seed(number)
    samples = list(info.sample_inputs("cpu", torch.float32))
    for sample in samples[:: len(samples) // SAMPLES_OF_EACH + 1]:
        inputs = [sample.input, list(sample.args), dict(sample.kwargs)]
        try:
            outcome, _, said = outcome_of(lambda x, args, more: info.op(x, *args, **more), inputs)
        except Exception as error:  # such as an empty result, or an index that must stay on the CPU
            outcome, said = NOT_RUN, ""
            message = message or str(error) * ("is empty" not in str(error))
        outcomes[outcome] += 1
        message = said or message
    return info.full_name, outcomes, message


def start_worker():
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False  # PyTorch's test helpers freeze the flags
    warnings.simplefilter("ignore")
    sys.stderr = open(os.devnull, "w")  # noqa: SIM115


def in_parallel(function, items):
    with multiprocessing.get_context("spawn").Pool(
        len(os.sched_getaffinity(0)), start_worker
    ) as pool:
        yield from pool.imap_unordered(function, items)


def sweep():
    total, failing = Counter(), []
    for name, outcomes, message in in_parallel(run_operation, range(len(operations()))):
        total += outcomes
        failing += [name] * bool(outcomes[REFUSED])
        if message:
            print(f"{name}: {dict(outcomes)}: {message[:300]}", flush=True)
    print(f"{len(operations())} operations, {dict(total)}\nRefused: {', '.join(sorted(failing))}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int, nargs="?", default=0)
    parser.add_argument("--opinfo", action="store_true")
    arguments = parser.parse_args()
    if arguments.opinfo:
        return sweep()
    cases, counts, ratios = noise_cases.cases(), defaultdict(Counter), defaultdict(list)
    order = sorted(
        range(len(cases)), key=lambda at: cases[at].group not in ("Gradients", "Networks")
    )
    for number, outcome, ratio, message in in_parallel(
        run_case, [(x, arguments.seed) for x in order]
    ):
        case = cases[number]
        counts[case.group][outcome] += 1
        is_float32 = case.precision == "fp32" and "autocast" not in case.name
        ratios[case.group] += [ratio] * bool(ratio and is_float32)
        print(
            f"{case.group}, {case.name}, {case.precision}: "
            f"{outcome} {ratio or 0:.1f} {message[:400]}",
            flush=True,
        )
    for group, count in counts.items():
        print(
            f"{group}: {dict(count)}, floor over gap {statistics.median(ratios[group] or [0]):.1f}"
        )
    total, table = sum(counts.values(), Counter()), Table()
    judged = total.total() - total[UNTESTABLE]
    table.row(
        "The GPU's output is admitted",
        f"{total[ADMITTED]} of {judged}",
        "at least 99%",
        total[ADMITTED] >= 0.99 * judged,
    )
    median = statistics.median(x for each in ratios.values() for x in each)
    table.row(
        "Median floor over the GPU's gap, in float32", f"{median:.1f}", "under 10", median < 10
    )
    return int(not table.all_met)


if __name__ == "__main__":
    sys.exit(main())
