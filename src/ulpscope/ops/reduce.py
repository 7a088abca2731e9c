"""Short sums over one dimension that is not the last, where one thread makes each output.

`sums.py` has the rule for any sum. These few are also recorded, and can be shown term by term.
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ulpscope.arithmetic.formats import FORMATS
from ulpscope.arithmetic.joining import ending_of, join_chains
from ulpscope.arithmetic.plans import Plan, Split
from ulpscope.arithmetic.schedule import schedule_of
from ulpscope.ops import tensors
from ulpscope.ops.rule import filled
from ulpscope.ops.tensors import DTYPES, Shape, to_array
from ulpscope.traces import calls
from ulpscope.traces.calls import Clues, Entry, Fit, KnownGpu, Match, Outputs, Planned

# From this length PyTorch may share one sum between threads, in an order that no plan describes.
_LONG_SUM = 64
# CUDA keeps four totals in each thread. A CPU may keep one, or start a new one every 16 terms.
_ORDERS = ((Split(1, 4),), (), (Split(16),))


class SumPlan(Plan):
    def _unit_words(self) -> str:
        return "float32 additions"


@dataclass(frozen=True)
class SumCall(calls.RecordedCall):
    shape: Shape  # (outer, terms, inner): the middle dimension is summed
    dtype: str = "fp32"
    is_usual: bool = True  # its alignment and flags are those that recordings are made with

    def __str__(self) -> str:
        return f"sum of {tensors.shape_text(self.shape)}, {FORMATS[self.dtype].label}"

    def plan_on(self, gpu: KnownGpu) -> Planned:
        return Planned(SumPlan(self.shape[1], splits=_ORDERS[0]), gpu.follows_known_rules)

    @np.errstate(all="ignore")
    def replay(self, plan: Plan, operands: Any) -> Outputs:
        values, (order, bounds, joins) = to_array(operands[0]), schedule_of(plan, 1)
        totals = np.zeros((len(bounds) - 1, self.shape[0], self.shape[2]), np.float32)
        for total, (start, end) in zip(totals, pairwise(bounds), strict=True):
            for term in order[start:end]:
                total += values[:, term]
        chains = totals.reshape(len(totals), -1)
        join_chains(chains, chains[0], joins, ending_of(plan.stored, None, FORMATS[self.dtype]))
        return (filled(operands[0].new_empty(totals.shape[1:]), totals[0]),)

    def run(self, operands: Any) -> Outputs:
        return (operands[0].sum(1),)

    def fit_plan(self, operands: Any, outputs: Outputs, clues: Clues) -> Fit:
        wanted = to_array(outputs[0]).ravel()

        def fit(plan: Plan) -> Fit:
            replayed = to_array(self.replay(plan, operands)[0]).ravel()
            return Fit(plan, wanted.size - len(tensors.mismatches(replayed, wanted)))

        fits = (fit(SumPlan(self.shape[1], splits=order)) for order in _ORDERS)
        return max(fits, key=lambda each: each.matched)

    @property
    def is_recordable(self) -> bool:
        return self.is_usual

    def revealing_operands(self, generator: np.random.Generator, device: torch.device) -> Outputs:
        values = torch.from_numpy(generator.standard_normal(self.shape, np.float32))
        return (values.to(device, DTYPES[self.dtype]),)

    def record(self, device: torch.device, clues: Clues) -> Entry:
        # A few outputs would fit any order, so a small call is made on many inputs.
        generator, outputs = np.random.default_rng(0), self.shape[0] * self.shape[2]
        draws = [self.revealing_operands(generator, device) for _ in range(-(-128 // outputs))]
        inputs, results = (torch.cat([x[0] for x in xs]) for xs in (draws, map(self.run, draws)))
        plan, matched = SumCall(tuple(inputs.shape), self.dtype).fit_plan(
            (inputs,), (results,), clues
        )
        return Entry(clues.kernels, plan, False, matched, results.numel())


def read_short_sum(
    input: Tensor, axes: list[int] | None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Match | None:
    name = tensors.shared_dtype(input)
    if not name or not axes or len(axes) > 1 or dtype or not -input.ndim <= axes[0] < input.ndim:
        return None
    axis = axes[0] % input.ndim
    before, count, after = input.shape[:axis], input.shape[axis], input.shape[axis + 1 :]
    if not input.is_contiguous() or count >= _LONG_SUM or math.prod(after) == 1:
        return None
    shape = math.prod(before), count, math.prod(after)
    is_usual = tensors.are_aligned(input) and not tensors.kernels_may_differ(name)
    call, operands = SumCall(shape, name, is_usual), (input.view(shape),)
    summed = (*before, 1, *after) if keepdim else (*before, *after)
    return Match(call, operands, lambda plan: call.replay(plan, operands)[0].view(summed), call.run)
