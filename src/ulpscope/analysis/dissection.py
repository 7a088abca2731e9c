"""One output's own dot product, step by step."""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd

from ulpscope.analysis.inspection import Inspection
from ulpscope.arithmetic.formats import TF32, round_to
from ulpscope.arithmetic.geometry import lower, spread_bias, terms_at
from ulpscope.arithmetic.plans import Plan
from ulpscope.arithmetic.reference import fused_multiply_add, trace_step
from ulpscope.arithmetic.schedule import PADDING, schedule_of
from ulpscope.errors import InputError

_TERM_COLUMNS = ["term", "slice", "lane", "step", "input", "weight"]
_TERM_COLUMNS += ["rounded_input", "rounded_weight", "product"]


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


def dissect(inspection: Inspection, index: int) -> Dissection:
    """Follow the output at this flat index through its plan."""
    plan, geometry, output = inspection.plan, inspection.call.geometry, inspection.output
    if plan is None:
        raise InputError("no plan reproduces this call, so its steps are not known")
    if not 0 <= index < output.size:
        raise InputError(f"the output's index must be from 0 to {output.size - 1}, not {index}")
    place = np.unravel_index(index, output.shape)
    bias = 0.0 if inspection.bias is None else float(spread_bias(geometry, inspection.bias)[place])
    operands = lower(geometry, inspection.input, inspection.weight)
    given = np.concatenate(terms_at(geometry, operands, np.array([index])))
    rounded = round_to(given, TF32, plan.rounding) if plan.uses_tf32 else given
    (inputs, weights), (a, b) = given.tolist(), rounded.tolist()

    block = plan.core.block if plan.core else 1
    order, bounds, _ = schedule_of(plan, block)
    term_rows, step_rows = [], []
    for chain, (start, end) in enumerate(pairwise(bounds)):
        total = bias if chain == 0 and plan.bias == "first" else 0.0
        steps = [[t for t in step if t != PADDING] for step in order[start:end].reshape(-1, block)]
        for number, terms in enumerate(filter(None, steps)):
            where = (*_slice_and_lane(plan, chain), number)
            x, y = [a[t] for t in terms], [b[t] for t in terms]
            before = total
            if plan.core:
                total = trace_step(x, y, total, plan.core).result
            else:
                total = fused_multiply_add(x[0], y[0], total)
            term_rows += [
                (t, *where, inputs[t], weights[t], a[t], b[t], a[t] * b[t]) for t in terms
            ]
            step_rows.append((*where, total, -_exact_sum(x, y, before, -total)))

    return Dissection(
        pd.DataFrame(term_rows, columns=_TERM_COLUMNS),
        pd.DataFrame(step_rows, columns=["slice", "lane", "step", "total", "error"]),
        bias,
        _exact_sum(inputs, weights, bias),
        _exact_sum(a, b, bias),
        float(output[place]),
    )


def _slice_and_lane(plan: Plan, chain: int) -> tuple[int, int]:
    """Chains are numbered through the splits, outermost first. Count slices and lanes apart."""
    counts, terms = [], plan.terms
    for split in plan.splits:
        counts.append(split.parts(terms))
        terms = split.longest_part(terms)
    numbers = [0, 0]
    for split, count, part in zip(
        plan.splits, counts, np.unravel_index(chain, counts or 1), strict=False
    ):
        numbers[bool(split.lanes)] = numbers[bool(split.lanes)] * count + int(part)
    return numbers[0], numbers[1]


def _exact_sum(a: list[float], b: list[float], *others: float) -> float:
    """Float64 holds each product of float32 values exactly, and fsum rounds only once."""
    addends = [*(x * y for x, y in zip(a, b, strict=True)), *others]
    return math.fsum(addends) if all(map(math.isfinite, addends)) else sum(addends)
