"""From the twins' histories to a result: its tables, its finding and its explanation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from statistics import fmean

import numpy as np
import pandas as pd

from ulpscope.lab import Provenance, Result
from ulpscope.scenarios.training_drift.history import History
from ulpscope.scenarios.training_drift.params import Params
from ulpscope.scenarios.training_drift.twins import MAP_SIDE, Pair
from ulpscope.text import agree_to, counted, listed, number, percent

CLEARLY_MORE = 3  # a few seeds can't tell spreads apart that are closer than this factor


@dataclass(frozen=True)
class Setting:
    """What was trained, and where."""

    params: Params
    pair: Pair
    provenance: Provenance
    on_gpu: bool = True
    has_tf32: bool = True
    notes: tuple[str, ...] = ()

    @property
    def labels(self) -> tuple[str, str]:
        first, second = (setup.label("GPU" if self.on_gpu else "CPU") for setup in self.pair)
        return first, f"{second}, second run" if first == second else second


def gap_in_words(gap: float) -> str:
    """Words that follow "the weights". A gap that a percentage can show is said to be one."""
    return f"differ by {percent(gap)}" if 1e-3 <= gap < 0.5 else agree_to(gap)


def result_so_far(histories: Sequence[History], setting: Setting) -> Result:
    latest, seed = histories[-1], setting.params.seed + len(histories) - 1
    finding = (
        f"So far, with seed {seed}: after {_epochs(latest)} the two runs' weights "
        f"{gap_in_words(latest.last('distance'))}."
    )
    tables = _curve_tables(histories, setting)
    return Result(finding, setting.provenance, _metrics(histories), tables, notes=setting.notes)


def final_result(histories: Sequence[History], setting: Setting) -> Result:
    main = histories[0]
    so_far = result_so_far(histories, setting)
    paragraphs = _cause(main, setting), _growth(histories, setting), _device_or_seed(histories)
    return replace(
        so_far,
        finding=_finding(main, setting),
        tables={**so_far.tables, "solutions": _solutions(main), **_first_weight(main)},
        explanation=tuple(filter(None, paragraphs)),
    )


def _metrics(histories: Sequence[History]) -> dict[str, float | None]:
    main = histories[0]
    metrics = {
        "initial_distance": float(main.curves["distance"][0]),
        "final_distance": main.last("distance"),
        "first_printed_error": main.last("first_error"),
        "second_printed_error": main.last("second_error"),
        "gap_between_twins": _gap_between_twins(histories),
        "gap_between_seeds": _gap_between_seeds(histories),
    }
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


def _gap_between_twins(histories: Sequence[History]) -> float:
    return fmean(abs(each.last("first_error") - each.last("second_error")) for each in histories)


def _gap_between_seeds(histories: Sequence[History]) -> float:
    errors = [each.last("first_error") for each in histories]
    return fmean([abs(one - other) for one, other in combinations(errors, 2)] or [math.nan])


def _curve_tables(histories: Sequence[History], setting: Setting) -> dict[str, pd.DataFrame]:
    distances, curves = [], []
    for seed, history in enumerate(histories, setting.params.seed):
        own = history.curves.assign(seed=seed)
        distances.append(own[["seed", "epoch", "distance"]])
        for side, label in zip(("first", "second"), setting.labels, strict=True):
            scores = {"loss": own[f"{side}_loss"], "printed_error": own[f"{side}_error"]}
            curves.append(pd.DataFrame({"seed": seed, "twin": label, "epoch": own.epoch, **scores}))
    return {
        "distances": pd.concat(distances, ignore_index=True),
        "curves": pd.concat(curves, ignore_index=True),
    }


def _solutions(history: History) -> pd.DataFrame:
    side = np.linspace(0, 1, MAP_SIDE)
    first, difference = np.array([history.first_solution, history.difference], float)
    return pd.DataFrame(
        {
            "x": side.repeat(MAP_SIDE),
            "y": np.tile(side, MAP_SIDE),
            "first": first,
            "second": first + difference,
            "difference": difference,
        }
    )


def _first_weight(history: History) -> dict[str, pd.DataFrame]:
    if not (weight := history.first_weight):
        return {}
    epochs = history.epoch[len(history.epoch) - len(weight.gaps) :]
    facts = {"index": weight.index, "epoch": weight.epoch, "differing": weight.differing}
    facts |= dict(zip(("first", "second"), weight.values, strict=True))  # type: ignore[arg-type]
    return {
        "first-weight": pd.DataFrame([facts]),
        "first-weight-gaps": pd.DataFrame({"epoch": epochs, "gap": np.array(weight.gaps, float)}),
    }


def _epochs(history: History) -> str:
    return counted(history.epoch[-1], "epoch")


def _first_gap(history: History) -> tuple[int, float] | None:
    """The first checkpoint at which the weights differ, and by how much."""
    pairs = zip(history.epoch, history.curves["distance"], strict=True)
    return next(((epoch, gap) for epoch, gap in pairs if gap != 0), None)


def _finding(history: History, setting: Setting) -> str:
    second, final = setting.pair[1], history.last("distance")
    gap = _first_gap(history)
    if gap is None:
        return (
            f"No drift: after {_epochs(history)} the two runs' weights are exactly equal, "
            f"because {_reason_for_no_drift(setting)}."
        )
    epoch, first = gap
    if second.device_generator and epoch == 0:
        return (
            "They never started from the same weights: one seed gives the CPU and the GPU "
            "different random numbers. So these are two unrelated networks, and rounding is not "
            "the cause."
        )
    if not math.isfinite(final):
        return "Training blew up and the weights are no longer finite: try a lower learning rate."
    start = "with only one weight's last bit changed" if second.nudged else "from the same weights"
    opening = f"With seed {setting.params.seed}, the runs started {start}"
    if gap_in_words(first) == gap_in_words(final):  # so a change would not show in the sentence
        return (
            f"{opening}. After {_epochs(history)} their weights {gap_in_words(final)}, much as "
            "when they first differed."
        )
    when = f"After epoch {epoch}" if epoch else "At first"
    return (
        f"{opening}, and the gap {'grew' if final > first else 'shrank'}. {when} their weights "
        f"{gap_in_words(first)}; after {_epochs(history)} they {gap_in_words(final)}."
    )


def _reason_for_no_drift(setting: Setting) -> str:
    first, second = setting.pair
    if not setting.on_gpu and second.on_device:
        return "the chosen device is the CPU, so both had the same generator and arithmetic"
    if first.on_device:
        return "both ran the same GPU routines, which add in a fixed order"
    return "whatever differed in their gradients was too small to change a weight"


def _cause(history: History, setting: Setting) -> str:
    second = setting.pair[1]
    if _first_gap(history) is None:
        return (
            "**Nothing set them apart.** Rounding is not noise: the same operations in the same "
            "order give the same bits."
        )
    if second.device_generator:
        return (
            "**Two random generators.** The user's script moved its networks to the device, and "
            "drew their weights afterwards. The CPU and the GPU each have a generator of their "
            "own, and one seed gives them unrelated numbers."
        )
    if second.nudged:
        return (
            "**The smallest possible change.** One weight was moved to the very next float32. "
            "Both runs are on the CPU."
        )
    if second.tf32 and setting.has_tf32:
        source = "With TF32 allowed, the GPU may round a matmul's inputs from about 7 digits to 3"
    elif second.float64:
        source = "float64 keeps about 16 digits but still rounds, and the runs add in other orders"
    elif second.repeat:
        source = "This device did not repeat itself, so its order of adding must vary"
    else:
        source = "The devices add the same terms in different orders, so they round differently"
    return f"**The first gap is rounding.** {source}."


def _growth(histories: Sequence[History], setting: Setting) -> str:
    """Fresh roundings add up too, so a distance that grew is no proof of amplification."""
    history = histories[0]
    gap, final = _first_gap(history), history.last("distance")
    if gap is None or setting.pair[1].device_generator or not math.isfinite(final):
        return ""
    later = enumerate(histories[1:], setting.params.seed + 1)
    others = [f"{number(each.last('distance'))} with seed {seed}" for seed, each in later]
    return (
        "**Training can amplify it.** Slightly different weights give slightly different "
        "gradients, which move the weights again. This script trains two networks against each "
        f"other, which is especially sensitive. The gap ends at {number(final)} of the weights' "
        "size"
        + (f", and at {listed(others)}. " if others else ". ")
        + "Neither run is the right one."
    )


def _device_or_seed(histories: Sequence[History]) -> str:
    twins, seeds = _gap_between_twins(histories), _gap_between_seeds(histories)
    if not (twins and math.isfinite(twins) and math.isfinite(seeds)):
        return ""
    if twins * CLEARLY_MORE < seeds:
        verdict = "Here the seed matters more than this change."
    elif seeds * CLEARLY_MORE < twins:
        verdict = "Here this change matters more than the seed, but a few seeds can do so by luck."
    else:
        verdict = "So this change acts like another seed."
    return (
        "**Does this change matter more than the seed?** It moves the error that the script "
        f"prints at the end, its *score*, by {number(twins)} on average, and another seed moves it "
        f"by {number(seeds)}. {verdict}"
    )
