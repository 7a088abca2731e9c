"""The same numbers in five orders: a short sum drawn in full, and a long one shuffled."""

import math

import numpy as np
import pandas as pd

from ulpscope.arithmetic import summation
from ulpscope.arithmetic.formats import Floats, ulp
from ulpscope.arithmetic.summation import (
    Numbers,
    compensated_totals,
    each_total,
    error_of_sum,
    totals_by_order,
)
from ulpscope.lab import Device, Progress, Result, Steps, measured_on_cpu, standalone_script
from ulpscope.lab.typed_numbers import shortest
from ulpscope.scenarios.reduction_order.parameters import ORDERS, Params, precision
from ulpscope.scenarios.reduction_order.tree_table import worked_table
from ulpscope.text import counted, number

MEANINGS = {
    "sequence": "keeps one running total. As it grows, each addition rounds more coarsely.",
    "pairwise": "adds neighbours, then pairs of those, so each number meets only a few roundings.",
    "lanes": "deals the numbers out to several running totals, as a CPU's vector unit or a GPU's "
    "threads do, and then joins the totals pairwise.",
    "slices": "cuts the list into runs, sums each from zero and adds those sums in order. GPU "
    "matmuls do this to keep more of the chip busy; K is their name for the sum's length.",
    "compensated": "is Kahan's method. It adds in sequence, but measures each rounding and takes "
    "it off the next number, for four operations a number in place of one.",
}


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
    totals = totals_by_order(terms, params.lanes, params.slices)
    errors = {order: error_of_sum(float(total), terms.tolist()) for order, total in totals.items()}
    nodes = _worked_order(params, terms)
    roundings = nodes["rounding"][params.terms :]
    rounded, error = int(np.count_nonzero(roundings)), errors[params.order]
    answers = len({float(total) for total in totals.values()})

    finding = (
        f"{ORDERS[params.order]}, {rounded} of {counted(len(roundings), 'addition')} had to round, "
        + (
            f"and the total is off by {number(abs(error))}. "
            if error
            else "and the total is exact. "
        )
        + (
            f"The five orders give {answers} different totals."
            if answers > 1
            else "Here all five orders give the same total."
        )
    )
    digits = 17 if params.float64 else 12
    if not rounded:
        moral = "No addition had to round, so none has a label."
    elif params.order == "compensated":
        moral = (
            "Each rounding is taken off the next number, so the labels need not add up to the "
            "error of the total. That correction can itself round."
        )
    else:
        moral = (
            "The labels add up to the error of the total. Roundings up and down partly cancel, so "
            "a worse order can get lucky on a short sum."
        )
    return Result(
        finding,
        measured_on_cpu(),
        metrics={"error": error, "rounded_additions": rounded, "distinct_totals": answers},
        tables={
            "nodes": nodes,
            "totals": pd.DataFrame(
                {
                    "order": ORDERS.values(),
                    "total": [shortest(total.flat[0]) for total in totals.values()],
                    "error": errors.values(),
                }
            ),
        },
        explanation=(
            "Read the tree from the top down. The numbers on top are shown to two digits only. "
            "Each dot or triangle adds the two values above it. A triangle had to round its result "
            f"to {terms.dtype.name}, and its label is how far that moved the result.",
            f"**{ORDERS[params.order]}** {MEANINGS[params.order]}",
            f"To {digits} digits, the exact sum is {math.fsum(terms.tolist()):.{digits}g}, and "
            f"this order gives {nodes['value'].iloc[-1]:.{digits}g}. {moral}",
        ),
    )


def _worked_order(params: Params, terms: Numbers) -> pd.DataFrame:
    trees = {
        "pairwise": summation.pairwise_tree(params.terms),
        "lanes": summation.lanes_tree(params.terms, params.lanes),
        "slices": summation.slices_tree(params.terms, params.slices),
    }
    nodes = worked_table(trees.get(params.order, summation.sequence_tree(params.terms)), terms)
    if params.order == "compensated":
        totals, excesses = compensated_totals(terms)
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
        contrast = f"when they are added {_how(loosest)}, and {number(worst[tightest])} "
        finding = (
            f"The same numbers gave {answers} different totals. The worst error is "
            f"{number(worst[loosest])} "
            + (f"{contrast}{_how(tightest)}." if loosest != tightest else "in all five orders.")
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
            f"{params.count:,} numbers were shuffled {params.shuffles} times, and each shuffle was "
            f"added in five ways. The exact sum is always {exact:.10g}. Neighbouring float32 "
            f"numbers are {number(unit)} apart there: that is one *ULP*."
            + " The numbers are still float32, so a float64 total has 29 bits to spare."
            * params.float64,
            *(
                f"**{label}** {MEANINGS[order]} {_outcome(errors[order], unit)}"
                for order, label in ORDERS.items()
            ),
        ),
        notes=(
            (
                "With mixed signs the sum can end much smaller than the totals on the way. Its ULP "
                "is then small, so the same error counts as more ULPs.",
            )
            if params.data != "positive" and worst.max() > unit
            else ()
        ),
    )


def _outcome(errors: pd.Series, unit: float) -> str:
    worst = errors.abs().max()
    if not worst:
        return "It gave the exact sum every time."
    return (
        f"It gave {counted(errors.nunique(), 'total')}, off by at most {number(worst)} "
        f"({number(worst / unit)} ULPs)."
    )


def _how(order: str) -> str:
    return {"compensated": "with compensation", "slices": "in slices"}.get(
        order, ORDERS[order].lower()
    )


_SCRIPT_BODIES = {
    "tree": """
        import math

        terms = draw_numbers(params.seed, params.data, params.terms)
        terms = terms.astype(np.float64 if params.float64 else np.float32)
        totals = totals_by_order(terms, params.lanes, params.slices)
        report(
            error=error_of_sum(float(totals[params.order]), terms.tolist()),
            distinct_totals=len({float(total) for total in totals.values()}),
        )
    """,
    "many": """
        import math

        values = draw_numbers(params.seed, params.data, params.count)
        columns = shuffled(values, params.seed, params.shuffles)
        columns = columns.astype(np.float64 if params.float64 else np.float32)
        for order, totals in totals_by_order(columns, params.lanes, params.slices).items():
            errors = [error_of_sum(total, values.tolist()) for total in totals.tolist()]
            report(**{f"worst_{order}": max(map(abs, errors))})
    """,
}


def script(params: Params) -> str:
    title, body = "The same numbers, added in five orders.", _SCRIPT_BODIES[params.topic]
    return standalone_script(title, params, body, globals(), needs_gpu=False)
