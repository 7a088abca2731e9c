"""One output's own sum, step by step."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd

from ulpscope.arithmetic.formats import TF32, round_to
from ulpscope.arithmetic.plans import Plan
from ulpscope.arithmetic.reference import fused_multiply_add, trace_step
from ulpscope.arithmetic.schedule import PADDING, schedule_of
from ulpscope.errors import InputError
from ulpscope.traces.events import Event

_PLACE_COLUMNS = ["slice", "lane", "step"]


@dataclass(frozen=True)
class Dissection:
    terms: pd.DataFrame  # in the order added
    steps: pd.DataFrame  # each step's running total, and the error that it added
    bias: float
    exact: float
    exact_of_rounded_inputs: float
    result: float

    @property
    def input_rounding_error(self) -> float:
        return self.exact_of_rounded_inputs - self.exact

    @property
    def accumulation_error(self) -> float:
        """From the steps, the joining of partial sums, the bias and the output's rounding."""
        return self.result - self.exact_of_rounded_inputs


@np.errstate(invalid="ignore")
def dissect(event: Event, index: int) -> Dissection:
    """Follow the output at this flat index through its plan. The event must have its tensors."""
    plan, output = event.plan, event.results[0]
    if not 0 <= index < output.numel():
        raise InputError(f"the output's index must be from 0 to {output.numel() - 1}, not {index}")
    found = event.call.terms_of(event.operands, index) if event.call and plan else None
    if found is None:
        raise InputError("no plan reproduces this call, so its steps are not known")
    given, bias = found
    rounded = round_to(given, TF32, plan.rounding) if plan.uses_tf32 else given
    # Float64 holds each product of float32 values exactly.
    products = rounded.astype(np.float64).prod(axis=0)

    block = plan.core.block if plan.core else 1
    order, bounds, _ = schedule_of(plan, block)
    places, steps = [], []
    for chain, (start, end) in enumerate(pairwise(bounds)):
        total = bias if chain == 0 and plan.bias == "first" else 0.0
        taken = [[t for t in step if t != PADDING] for step in order[start:end].reshape(-1, block)]
        for number, terms in enumerate(filter(None, taken)):
            where, before = (*_slice_and_lane(plan, chain), number), total
            if plan.core:
                a, b = rounded[:, terms].tolist()
                total = trace_step(a, b, total, plan.core).result
            else:
                total = fused_multiply_add(products[terms[0]], 1, total)
            places += [(term, *where) for term in terms]
            steps.append((*where, total, -_exact_sum(*products[terms], before, -total)))

    table = pd.DataFrame(places, columns=["term", *_PLACE_COLUMNS])
    columns = {"input": given[0]}
    if len(given) == 2:
        columns |= {"weight": given[1], "rounded_input": rounded[0], "rounded_weight": rounded[1]}
        columns["product"] = products
    return Dissection(
        table.assign(**{name: each[table["term"]].astype(float) for name, each in columns.items()}),
        pd.DataFrame(steps, columns=[*_PLACE_COLUMNS, "total", "error"]),
        bias,
        _exact_sum(*given.astype(np.float64).prod(axis=0), bias),
        _exact_sum(*products, bias),
        float(output.reshape(-1)[index]),
    )


def _slice_and_lane(plan: Plan, chain: int) -> tuple[int, int]:
    """Chains are numbered through the splits, outermost first. Count slices and lanes apart."""
    numbers, places = [0, 0], np.unravel_index(chain, plan.parts or 1)
    for split, count, part in zip(plan.splits, plan.parts, places, strict=False):
        numbers[bool(split.lanes)] = numbers[bool(split.lanes)] * count + int(part)
    return numbers[0], numbers[1]


def _exact_sum(*addends: float) -> float:
    return math.fsum(addends) if all(map(math.isfinite, addends)) else sum(map(float, addends))
