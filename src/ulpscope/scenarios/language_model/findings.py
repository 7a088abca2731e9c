"""A comparison in words and tables."""

import json

import pandas as pd
from msgspec.structs import asdict

from ulpscope.lab import Result
from ulpscope.scenarios.language_model.params import (
    DTYPE_LABELS,
    FIXABLE,
    Params,
    is_fixed,
    run_labels,
    run_names,
)
from ulpscope.scenarios.language_model.records import Bin, Comparison, Step
from ulpscope.scenarios.language_model.stored import stored_costs
from ulpscope.text import counted, listed, number

_QUOTED_TOKENS = 3

_CAUSES = {
    "padding": (
        "Padding is masked, so it adds only zeros to attention's sums. But it moves each real "
        "term to another place in them, and the batch changes every other shape too."
    ),
    "batch": (
        "A batch gives each matrix product more rows. A library may pick another kernel for the "
        "new shape, and that kernel may add in another order."
    ),
    "cache": (
        "The **KV cache** keeps what attention needs of earlier tokens, so that a step computes "
        "one row. Without it, each step computes every row again, in larger shapes."
    ),
    "attention": (
        "Fused attention is one kernel. Eager attention is a matrix product, a softmax and another "
        "product, and rounds after each."
    ),
    "dtype": "BF16 rounds each value to two or three digits, and float32 to about seven.",
}


def as_result(found: Comparison, params: Params, notes: tuple[str, ...] = ()) -> Result:
    compared = _compared(found)
    differing = sum(step.differing or 0 for step in compared)
    flip = _flip(found)
    if found.unvouched:
        notes += (f"batch_invariant() can't vouch for {listed(found.unvouched)} in this model.",)
    return Result(
        finding=_finding(found, params),
        provenance=found.provenance,
        metrics={
            "first_differing_token": found.first_differing_token,
            "margin_at_flip": flip.margin if flip else None,
            "gap_at_flip": flip.gap if flip else None,
            "tokens_compared": len(compared),
            "differing_logits": differing,
            "max_logit_gap": _largest_gap(found),
            "first_rms_error": found.rms_errors and found.rms_errors[0],
            "second_rms_error": found.rms_errors and found.rms_errors[1],
        },
        tables=_tables(found, params),
        explanation=(_greedy(found), _cause(found, params), _outcome(found, params)),
        notes=notes,
    )


def as_partial_result(found: Comparison, params: Params) -> Result:
    name, text = run_names(params)[1], _quoted("".join(found.texts[1]))
    finding = f"So far, {name}, the model has written {text}."
    return Result(finding, found.provenance, tables=_tables(found, params))


def _compared(found: Comparison) -> list[Step]:
    return [step for step in found.steps if step.gap is not None]


def _flip(found: Comparison) -> Step | None:
    return found.steps[found.first_differing_token - 1] if found.first_differing_token else None


def _largest_gap(found: Comparison) -> float:
    return max(step.largest_gap or 0.0 for step in found.steps)


def _quoted(text: str) -> str:
    """Line breaks and control characters are spelled out."""
    return f"“{json.dumps(text.strip(' '), ensure_ascii=False)[1:-1]}”"


def _finding(found: Comparison, params: Params) -> str:
    (one, other), gap = run_names(params), _largest_gap(found)
    if token := found.first_differing_token:
        opening = "Even with the fix, the" if is_fixed(params) else "The"
        first, second = (
            _quoted("".join(text[token - 1 :][:_QUOTED_TOKENS]) + "…") for text in found.texts
        )
        return (
            f"{opening} texts part at token {token}: the model writes {first} {one}, "
            f"but {second} {other}."
        )
    same = (
        f"{'With the fix, the' if is_fixed(params) else 'The'} text is the same {one} and {other}"
    )
    if not gap:
        logits = len(found.steps) * found.vocabulary
        return f"{same}, and so is every one of the {logits:,} logits behind it."
    return f"{same}. Its logits differ by up to {number(gap)}, but no choice flipped."


def _greedy(found: Comparison) -> str:
    return (
        f"At each step the model gives each of its {found.vocabulary:,} tokens a score, called a "
        "**logit**, and greedy decoding writes the token with the highest. The **margin** is that "
        "token's lead over its rival in the first run. The rival is the runner-up, or else the "
        "token that the second run chose. The **gap** is how much of that lead the second run "
        "takes away, and is negative if the lead grows. It concerns those two logits only: others "
        "can move further. Where the gap passes the margin, the rival wins. Where the two are "
        "equal there is a tie, which goes to the token that comes first in the vocabulary."
    )


def _cause(found: Comparison, params: Params) -> str:
    cause, gap = _CAUSES[params.change], _largest_gap(found)
    if not gap and is_fixed(params):
        return (
            f"{cause} With the fix that can't matter: each kernel is called at one fixed shape, "
            "and attention adds in an order that padding does not disturb."
        )
    if not gap:
        return (
            f"{cause} Here that changed no logit. This is luck, and no guarantee: another model, "
            "batch size, dtype or device may get kernels that add in different orders."
        )
    if origin := found.origin:
        cause += (
            f" At token {origin.token}, one operation's output first differs, by at most "
            f"{number(origin.largest_gap)}."
        )
    cause += (
        f" The difference is handed on, and over the run the logits differ by up to {number(gap)}."
    )
    if params.change not in FIXABLE:
        cause += " This is more than an order of adding, so `batch_invariant()` is no fix for this."
    return cause


def _outcome(found: Comparison, params: Params) -> str:
    flip, token = _flip(found), found.first_differing_token
    if flip is None or flip.gap is None:
        least = min(step.margin for step in found.steps)
        ties = sum(step.margin == 0 for step in found.steps)
        closest = f"The smallest margin here is {number(least)}."
        if ties:
            closest = f"The first run has {counted(ties, 'exact tie')}, with a margin of 0."
        if not _largest_gap(found):
            closest += " With equal logits, even the closest call goes the same way."
            if found.float64_parts_at:
                closest += (
                    f" Agreeing is not being right: at token {found.float64_parts_at}, the model "
                    "in float64 would choose another token than both runs did."
                )
            return closest
        return f"{closest} The gap never passed the margin, but in a longer text it may."
    what = f"the margin is {number(flip.margin)} and the gap is {number(flip.gap)}"
    if flip.margin == 0:
        what = f"the first run has an exact tie, which a gap of {number(flip.gap)} breaks"
    elif flip.gap == flip.margin:
        what += ", which leaves a tie that the rival wins"
    verdict = "In float64 the model writes a third token there"
    if found.float64_choice is not None:
        verdict = (
            f"In float64 the model chooses as it does {run_names(params)[found.float64_choice]}"
        )
    return (
        f"At token {token}, {what}. From then on the runs read different text, so there is "
        f"no gap to draw. {verdict}."
    )


def _costs() -> pd.DataFrame:
    rows = [
        (str(cost.provenance), dtype, invariant, seconds[dtype])
        for cost in stored_costs()
        for invariant, seconds in ((False, cost.usual), (True, cost.fixed))
        for dtype in DTYPE_LABELS
    ]
    return pd.DataFrame(rows, columns=["source", "dtype", "invariant", "seconds_per_token"])


def _tables(found: Comparison, params: Params) -> dict[str, pd.DataFrame]:
    labels, origin = run_labels(params), found.origin
    texts = [
        (label, token, text)
        for label, pieces in zip(labels, found.texts, strict=True)
        for token, text in enumerate(pieces, 1)
    ]
    steps = [
        {
            "token": token,
            "text": text,
            "flips": token == found.first_differing_token,
            **asdict(step),
        }
        for token, (text, step) in enumerate(zip(found.texts[0], found.steps, strict=True), 1)
    ]
    tables = {
        "texts": pd.DataFrame(texts, columns=["run", "token", "text"]),
        "steps": pd.DataFrame(steps),
        "costs": _costs(),
        "errors": pd.DataFrame(map(asdict, found.errors), columns=list(Bin.__struct_fields__)),
    }
    if origin:
        place = {name: value for name, value in asdict(origin).items() if name != "operations"}
        tables["origin"] = pd.DataFrame([place])
        tables["plans"] = pd.DataFrame(
            [
                (label, each.call, each.plan or "", each.source, "; ".join(each.kernels))
                for label, operations in zip(labels, origin.operations, strict=True)
                for each in operations
            ],
            columns=["run", "call", "plan", "source", "kernels"],
        )
    return tables
