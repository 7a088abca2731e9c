"""The same numbers in five orders: a short sum drawn in full, and a long one shuffled."""

import math
from fractions import Fraction

import numpy as np
import pandas as pd

from ulpscope.arithmetic.formats import Floats, ulp
from ulpscope.arithmetic.summation import Numbers, compensated_steps, each_total, error_of_sum
from ulpscope.arithmetic.trees import Tree, reveal
from ulpscope.lab import Device, Progress, Result, Steps, measured_on_cpu, standalone_script
from ulpscope.lab.rulers import ruler_around
from ulpscope.lab.typed_numbers import shortest
from ulpscope.scenarios.reduction_order.parameters import ORDERS, Params, precision
from ulpscope.scenarios.reduction_order.three import WHY_DEVICES_DIFFER
from ulpscope.scenarios.reduction_order.tree_table import worked_table
from ulpscope.text import counted, number, right_to

MEANINGS = {
    "sequence": "one running total. The larger it grows, the more each addition loses.",
    "pairwise": "neighbours, then pairs of those. Each number meets only a few roundings.",
    "lanes": "the numbers are dealt out like cards to several running totals, which are joined at "
    "the end. CPUs and GPUs do this to add many numbers at once.",
    "slices": "each stretch of the list is summed alone, and then those sums are added. GPUs do "
    "this in matmuls, and call it split-K.",
    "compensated": "one by one, but each rounding is measured and taken off the next number. This "
    "is Kahan's method, and is four times the work.",
}
_MIXED_SIGNS = (
    "With mixed signs, the sum can end far smaller than the totals on the way. Its float32 steps "
    "are then small, so the same error counts as more of them."
)


def draw_numbers(seed: int, data: str, count: int) -> Floats:
    rng = np.random.default_rng(seed)
    values = rng.random(count) if data == "positive" else rng.standard_normal(count)
    if data == "wide":
        values *= 2.0 ** rng.integers(-10, 11, count)
    return values.astype(np.float32)


def shuffled(values: Floats, seed: int, shuffles: int) -> Floats:
    """One arrangement in each column."""
    rng = np.random.default_rng([seed, 1])
    return np.array([rng.permutation(values) for _ in range(shuffles)]).T.copy()


def run(params: Params, device: Device) -> Steps[Result]:
    return _one_tree(params) if params.topic == "tree" else _many_shuffles(params)


def _one_tree(params: Params) -> Steps[Result]:
    yield Progress(0, "Adding")
    terms = draw_numbers(params.seed, params.data, params.terms).astype(precision(params))
    totals = dict(each_total(terms, params.lanes, params.slices))
    errors = {order: error_of_sum(float(total), terms.tolist()) for order, total in totals.items()}
    nodes = _worked_order(params, terms)
    roundings = nodes["rounding"][params.terms :]
    rounded, error = int(np.count_nonzero(roundings)), errors[params.order]
    answers = len({float(total) for total in totals.values()})

    outcome = f"off by {number(abs(error))}" if error else "exact"
    finding = (
        f"When the numbers are added {ORDERS[params.order].lower()}, {rounded} of the "
        f"{counted(len(roundings), 'addition')} had to round, and the total is {outcome}. "
    )
    if answers > 1:
        finding += f"Five orders of adding give {answers} different totals."
    else:
        finding += "Here all five orders give the same total."
    digits = 17 if params.float64 else 12
    if not rounded:
        moral = "No addition had to round, so none has a label."
    elif params.order == "compensated":
        moral = (
            "Each rounding is taken off the next number, so the labels need not add up to the "
            "error of the total. That correction can itself round."
        )
    else:
        moral = "The labels add up to the difference. Roundings up and down partly cancel."
    return Result(
        finding,
        measured_on_cpu(),
        metrics={"error": error, "rounded_additions": rounded, "distinct_totals": answers},
        tables={
            "nodes": nodes,
            "ruler": _roughest_addition(params, terms, nodes),
            "totals": pd.DataFrame(
                {
                    "order": ORDERS.values(),
                    "total": [shortest(total.flat[0]) for total in totals.values()],
                    "error": errors.values(),
                }
            ),
        },
        explanation=(
            f"**{ORDERS[params.order]}:** {MEANINGS[params.order]}",
            f"To {digits} digits, the exact sum is {math.fsum(terms.tolist()):.{digits}g}, and "
            f"this order gives {nodes['value'].iloc[-1]:.{digits}g}. {moral}",
            WHY_DEVICES_DIFFER,
        ),
    )


def tree_of(order: str, params: Params, terms: int) -> Tree:
    """The order's tree, revealed as a device's is. With corrections, it is still one by one."""
    shape = "sequence" if order == "compensated" else order
    tree = reveal(lambda rows: dict(each_total(rows.T, params.lanes, params.slices))[shape], terms)
    assert tree is not None
    return tree


def _roughest_addition(params: Params, terms: Numbers, nodes: pd.DataFrame) -> pd.DataFrame:
    worst = nodes.iloc[params.terms + int(nodes["rounding"][params.terms :].abs().argmax())]
    stored = terms.dtype.type(worst["value"])
    return ruler_around(Fraction(float(stored)) - Fraction(worst["rounding"]), stored)


def _worked_order(params: Params, terms: Numbers) -> pd.DataFrame:
    nodes = worked_table(tree_of(params.order, params, params.terms), terms)
    if params.order == "compensated":
        totals, excesses = map(np.array, zip(*compensated_steps(terms), strict=True))
        corrected = terms[1:] - excesses[:-1]
        additions = ~nodes["is_term"]
        nodes.loc[additions, "value"] = totals[1:].tolist()
        nodes.loc[additions, "text"] = [shortest(total) for total in totals[1:]]
        nodes.loc[additions, "rounding"] = [
            error_of_sum(float(after), [float(before), float(term)])
            for before, term, after in zip(totals[:-1], corrected, totals[1:], strict=True)
        ]
    return nodes


def _many_shuffles(params: Params) -> Steps[Result]:
    values = draw_numbers(params.seed, params.data, params.count)
    exact = math.fsum(values.tolist())
    remainder, unit = error_of_sum(exact, values.tolist()), float(ulp(exact))
    yield Progress(0, "Shuffling")
    columns = shuffled(values, params.seed, params.shuffles)
    # The float32 errors set the chart's axis, so that it stays put when float64 is switched on.
    errors_by_precision = []
    dtypes: list[type[np.floating]] = [np.float32, precision(params)]
    for dtype in dict.fromkeys(dtypes):
        yield Progress(0.5, "Adding")
        totals = {}
        for order, total in each_total(columns.astype(dtype), params.lanes, params.slices):
            totals[order] = total
            yield Progress(0.5, "Adding")
        errors_by_precision.append(
            pd.DataFrame({o: t.astype(np.float64) - exact + remainder for o, t in totals.items()})
        )
    errors = errors_by_precision[-1]
    worst = errors.abs().max()
    loosest, tightest = str(worst.idxmax()), str(worst.idxmin())
    answers = len(np.unique(errors))

    if answers > 1:
        accuracy = right_to(worst[loosest] / max(abs(exact), unit))
        finding = f"The same {params.count:,} numbers gave {answers} different totals. " + (
            f"Added {ORDERS[loosest].lower()}, the worst is off by {number(worst[loosest])}: it is "
            f"{accuracy}. Added {ORDERS[tightest].lower()}, the worst is off by "
            f"{number(worst[tightest])}."
            if loosest != tightest
            else f"The worst is off by {number(worst[loosest])} in all five orders."
        )
    else:
        outcome = f"is off by {number(worst.max())}" if worst.max() else "is exact"
        finding = (
            f"In {precision(params).__name__}, every order and every shuffle gives the same "
            f"total, which {outcome}."
        )
    counts = errors.rename(columns=ORDERS).melt(var_name="order", value_name="error").value_counts()
    table = counts.rename("shuffles").reset_index()
    return Result(
        finding,
        measured_on_cpu(),
        metrics={
            "distinct_totals": answers,
            "ulp": unit,
            "worst_float32": float(errors_by_precision[0].abs().to_numpy().max()),
            **{f"worst_{order}": float(size) for order, size in worst.items()},
        },
        tables={"totals": table.assign(ulps=table["error"] / unit)},
        explanation=(
            f"The list was shuffled {params.shuffles} times, and each shuffle was added in five "
            f"ways. The exact sum is always {exact:.10g}.",
            *(f"**{label}:** {MEANINGS[order]}" for order, label in ORDERS.items()),
        ),
        notes=(_MIXED_SIGNS,) if params.data != "positive" and worst.max() > unit else (),
    )


_SCRIPT_BODIES = {
    "tree": """

        terms = draw_numbers(params.seed, params.data, params.terms)
        terms = terms.astype(np.float64 if params.float64 else np.float32)
        totals = dict(each_total(terms, params.lanes, params.slices))
        report(
            error=error_of_sum(float(totals[params.order]), terms.tolist()),
            distinct_totals=len({float(total) for total in totals.values()}),
        )
    """,
    "many": """

        values = draw_numbers(params.seed, params.data, params.count)
        columns = shuffled(values, params.seed, params.shuffles)
        columns = columns.astype(np.float64 if params.float64 else np.float32)
        for order, totals in each_total(columns, params.lanes, params.slices):
            errors = [error_of_sum(total, values.tolist()) for total in totals.tolist()]
            report(**{f"worst_{order}": max(map(abs, errors))})
    """,
}


def script(params: Params) -> str:
    title, body = "The same numbers, added in five orders.", _SCRIPT_BODIES[params.topic]
    return standalone_script(title, params, body, globals(), needs_gpu=False)
