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
        "Padding, the filler that gives a batch's prompts one length, adds only zeros. But it "
        "moves the other terms of each sum along, so they are added in another order."
    ),
    "batch": "A batch changes each matmul's shape, for which a library may add in another order.",
    "cache": (
        "The **KV cache** keeps what attention needs of earlier tokens, so that a step computes "
        "one row. Without it, each step computes every row again, in larger shapes."
    ),
    "attention": (
        "Attention, which mixes in the earlier tokens, can run as one step (*fused*), or as three "
        "that each round their result (*eager*)."
    ),
    "dtype": "BF16 rounds each value to two or three digits, and float32 to about seven.",
}


def as_result(found: Comparison, params: Params, notes: tuple[str, ...] = ()) -> Result:
    compared = _compared(found)
    differing = sum(step.differing or 0 for step in compared)
    flip = _flip(found)
    if found.as_chat:
        notes += ("The model had nothing to add to this text, so it was sent as a chat message.",)
    if found.is_blank:
        notes += ("The model wrote only its end marker. Try the start of a sentence.",)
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
        explanation=(_cause(found, params), _outcome(found, params)),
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
            f"but {second} {other}. Rounding tipped the choice."
        )
    same = (
        f"{'With the fix, the' if is_fixed(params) else 'The'} text is the same {one} and {other}"
    )
    if not gap:
        logits = len(found.steps) * found.vocabulary
        return f"{same}, and so is every one of the {logits:,} scores behind it."
    return f"{same}. Rounding moves its scores by up to {number(gap)}, but tips no choice."


def _cause(found: Comparison, params: Params) -> str:
    cause, gap = _CAUSES[params.change], _largest_gap(found)
    if not gap and is_fixed(params):
        return f"{cause} With the fix that can't matter: every sum is added in one fixed order."
    if not gap:
        return f"{cause} Here that changed no score, but only by luck."
    digits = "two or three" if params.dtype == "bf16" else "about seven"
    if params.change != "dtype":
        cause += f" {DTYPE_LABELS[params.dtype]}, the model's dtype, keeps {digits} digits."
    cause += f" So a token's score (its *logit*) differs by up to {number(gap)}, among all tokens."
    if params.change not in FIXABLE:
        cause += " This is more than an order of adding, so `batch_invariant()` is no fix for this."
    return cause


def _outcome(found: Comparison, params: Params) -> str:
    flip, token = _flip(found), found.first_differing_token
    if flip is None or flip.gap is None:
        least = min(step.margin for step in found.steps)
        ties = sum(step.margin == 0 for step in found.steps)
        closest = f"The top choice's smallest lead here is {number(least)}."
        if ties:
            closest = f"The first run has {counted(ties, 'exact tie')}, with a lead of 0."
        if not _largest_gap(found):
            closest += " With equal scores, even the closest call goes the same way."
            if found.float64_parts_at:
                closest += (
                    f" Agreeing is not being right: at token {found.float64_parts_at}, float64, "
                    "with 16 digits, would choose another token than both runs did."
                )
            return closest
        return f"{closest} Rounding never overturned a lead, but in a longer text it may."
    what = f"the top choice led by {number(flip.margin)}, and rounding took off {number(flip.gap)}"
    if flip.margin == 0:
        what = f"the first run has an exact tie, which rounding breaks by {number(flip.gap)}"
    elif flip.gap == flip.margin:
        what += ", leaving a tie, which goes to the token listed first"
    verdict = "With float64's 16 digits, the model writes a third token there"
    if found.float64_choice is not None:
        choice = run_names(params)[found.float64_choice]
        verdict = f"With float64's 16 digits, the model chooses as it does {choice}"
    return f"At token {token}, {what}. Every later word builds on that one. {verdict}."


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
