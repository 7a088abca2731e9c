"""Walk along two runs, and ask of each gap whether the gaps before it and rounding explain it.

Between two moments, only one module's own code runs. So the first gap that is too large names the
innermost module at fault. Gradients are walked in the same way, from the output back.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from ulpscope.analysis.diff.gaps import (
    AMPLIFICATION,
    STEPS,
    TensorGap,
    coarsest,
    is_reduced,
    own_rounding,
    precision_of,
    without_worst,
)
from ulpscope.analysis.diff.pairing import Keys, Moment, Pairing
from ulpscope.analysis.diff.setups import has_other_weights, is_set_up_otherwise
from ulpscope.analysis.measures import FP32_LIMIT, ratio
from ulpscope.analysis.runs.contents import Weight
from ulpscope.analysis.verdicts import Precision, Verdict
from ulpscope.traces.events import ModuleCall

# Why a gap above its allowance is no fault:
# cancelled: both sides are zero but for rounding. tie: a few elements fell on the other side of a
# threshold. healed: the gap is gone after the next module or an enclosing one.
Excuse = Literal["cancelled", "tie", "healed"]

_FEW = 4  # elements that may meet a tie in a tensor of any size
_PLAIN_GAP = 1e-2  # two tensors that hold different things are further apart than this
_HEALED = 1e-3


@dataclass(frozen=True)
class Step:
    """One tensor that both runs made, and how it was judged."""

    author: ModuleCall  # whose own code made it
    backward: bool
    keys: Keys
    found: TensorGap
    gap: float
    inherited: float
    allowed: float
    limit: float  # above this, the gap is a fault: usually `allowed`
    precision: Precision
    is_new: bool  # it was not merely handed on
    excuse: Excuse | None = None

    @property
    def is_suspect(self) -> bool:
        return self.gap > self.limit and not self.excuse

    @property
    def verdict(self) -> Verdict:
        if self.is_suspect:
            return "non-finite" if self.found.clashes else "not-rounding"
        if not self.gap:
            return "identical"
        is_coarse = is_reduced(self.precision) and self.gap > FP32_LIMIT
        return "reduced-precision" if is_coarse else "fp32-rounding"


class Walk:
    def __init__(self, pairing: Pairing) -> None:
        self.pairing = pairing
        self.steps: list[Step] = []
        self.inherited = self.forward_gap = 0.0
        self.has_gradients = self._may_have_missed_a_tie = False
        self._seen: set[Keys] = set()
        # The largest values that each call has been handed, in this direction.
        self._terms: dict[ModuleCall, float] = {}

    def forward(self) -> None:
        for moment in self.pairing.moments:
            own, caller = moment.a.of, moment.caller
            author, reader = (own, caller) if moment.a.leaving else (caller, own)
            for keys in moment.tensors:
                self._visit(keys, author, reader, backward=False)
        self.forward_gap = self.inherited

    def backward(self) -> None:
        pairing, self._terms, self.has_gradients = self.pairing, {}, True
        weights: dict[ModuleCall, list[tuple[Weight, Keys]]] = {}
        for module in pairing.modules:
            for _, a, b in pairing.weights(module):
                if a and b and a.gradient and b.gradient and a.shape == b.shape:
                    weights.setdefault(pairing.call_of(module), []).append(
                        (a, (a.gradient, b.gradient))
                    )
        # A weight that two modules share has its whole gradient only after the earlier one.
        entries = [moment.a.of for moment in reversed(pairing.moments) if not moment.a.leaving]
        last = {keys: call for call in entries for _, keys in weights.get(call, ())}
        for moment in reversed(pairing.moments):
            own, caller = moment.a.of, moment.caller
            author, reader = (caller, own) if moment.a.leaving else (own, caller)
            for keys in moment.gradients:
                self._visit(keys, author, reader, backward=True)
            for weight, keys in () if moment.a.leaving else weights.get(own, ()):
                if last[keys] == own:
                    self._visit_weight(keys, weight, moment)

    def _visit(
        self, keys: Keys, author: ModuleCall | None, reader: ModuleCall | None, *, backward: bool
    ) -> None:
        if not self.pairing.overlap.fits(*keys) or (found := self.pairing.gap(keys)) is None:
            return
        step = author and self._judge(keys, found, found.relative, author, backward)
        if step:
            self.steps.append(step)
        self._seen.add(keys)
        if backward and not self._may_have_missed_a_tie:
            self._may_have_missed_a_tie = self._is_sample_behind_threshold(keys)
        if step and step.excuse == "healed":
            return
        # Values far from zero that vary little lose their low bits in the next subtraction.
        lost = STEPS[self._stored_in(keys)] * (found.offset - 1) / AMPLIFICATION
        self.inherited = max(
            self.inherited, min(found.felt, 2.0), min(lost, 1) * (found.offset > 16)
        )
        if reader and not found.is_whole:
            self._terms[reader] = max(self._terms.get(reader, 0), found.size)

    def _is_sample_behind_threshold(self, keys: Keys) -> bool:
        """A gradient that has passed a ReLU or a maximum is zero in many places."""
        traces = zip((self.pairing.a, self.pairing.b), keys, strict=True)
        if not any(trace.contents.wholes[key].is_sampled for trace, key in traces):
            return False
        values = self.pairing.overlap.shared(*keys)[0]
        return 0 < int(values.double().count_nonzero()) < 0.9 * values.numel()

    def _visit_weight(self, keys: Keys, weight: Weight, entry: Moment) -> None:
        """A weight's gradient is a sum, whose error follows its terms even if they cancel."""
        if not self.pairing.overlap.fits(*keys) or (found := self.pairing.gap(keys)) is None:
            return
        share = min(ratio(found.size, self._expected_size(weight, entry)), 1) if found.size else 1
        gap = found.relative if found.clashes else found.relative * share
        self.steps.append(self._judge(keys, found, gap, entry.a.of, True))

    def _expected_size(self, weight: Weight, entry: Moment) -> float:
        """Of an element of the weight's gradient, if its terms had random signs."""
        calls, call = self.pairing.calls[0], entry.a.of
        if (output := calls.output(call)) is None:
            return 0.0
        shape = calls.contents.wholes[output].shape
        first = self.pairing.gap(entry.tensors[0]) if entry.tensors else None
        channels = next((n for n in (*weight.shape[:1], *weight.shape[-1:]) if n in shape[1:]), 1)
        factor = first.size if first and len(weight.shape) > 1 else 1.0
        if first and first.is_whole:  # an embedding, of which few rows are used
            channels = math.prod(weight.shape)
        return self._terms.get(call, 0) * factor * math.sqrt(ratio(math.prod(shape), channels))

    def _stored_in(self, keys: Keys) -> Precision:
        tensors = self.pairing.a.values[keys[0]], self.pairing.b.values[keys[1]]
        return coarsest(precision_of(each.dtype) for each in tensors)

    def _judge(
        self, keys: Keys, found: TensorGap, gap: float, author: ModuleCall, backward: bool
    ) -> Step:
        code, is_new = self.pairing.code[author], keys not in self._seen
        precision = coarsest((code.precision, self._stored_in(keys)))
        # The errors of layers that could not be compared add up unseen.
        unseen = math.sqrt(max(code.unseen_layers, 1))
        limit = allowed = (AMPLIFICATION * self.inherited + own_rounding(precision)) * unseen
        if gap and not backward and is_set_up_otherwise(self.pairing, author.name):
            # With a known reason for a gap, there is less need to wait for a large one.
            limit = (
                2 * self.inherited + min(own_rounding(precision), 8 * STEPS[precision])
            ) * unseen
        step = Step(
            author, backward, keys, found, gap, self.inherited, allowed, limit, precision, is_new
        )
        return replace(step, excuse=self._excuse(step)) if step.is_suspect else step

    def _excuse(self, step: Step) -> Excuse | None:
        found = step.found
        if not step.backward and self.pairing.outputs_are_equal:
            return "healed"
        if not step.backward and any(self._heals(step, x) for x in self._later_outputs(step)):
            return "healed"
        if found.clashes or has_other_weights(self.pairing, step.author.name):
            return None
        if self.pairing.code[step.author].drew_random:
            return None
        noise = (own_rounding(step.precision) + self.inherited) * self._terms.get(step.author, 0)
        if not found.is_whole and found.size * found.relative <= noise and found.size <= 16 * noise:
            return "cancelled"
        # An element that was tipped outside the sample shows only once a later layer has spread it.
        if self._may_have_missed_a_tie and step.gap <= 4 * math.sqrt(self.forward_gap):
            return "tie"
        # In the forward pass, a few wrong values are as likely to be a bug at an edge.
        can_tie = step.backward or found.is_whole
        return "tie" if can_tie and self.is_in_few_elements(step) else None

    def is_in_few_elements(self, step: Step) -> bool:
        """The larger the gap before a ReLU, a maximum or an argmax, the more elements it tips."""
        found, before = step.found, self.forward_gap if step.backward else step.inherited
        tipped = _FEW + int(found.total * min(AMPLIFICATION * before, 0.1))
        if not before or not (found.is_whole or found.total > 8 * _FEW):
            return False
        if found.is_whole:
            return found.differing <= tipped
        return without_worst(*self.pairing.overlap.shared(*step.keys), tipped) <= step.allowed

    def _later_outputs(self, step: Step) -> Iterator[list[TensorGap]]:
        """Of the modules that enclose the step, and of those that take its tensor first."""
        pairing = self.pairing
        readers = pairing.readers.get(step.keys, ())
        for call in (*readers, *pairing.calls[0].enclosing(step.author)):
            if moment := pairing.exits.get(call):
                yield [gap for keys in moment.tensors if (gap := pairing.gap(keys))]

    def _heals(self, step: Step, outputs: list[TensorGap]) -> bool:
        """As when a norm is folded into the conv before it, or a mask is written otherwise."""
        if all(each.is_whole for each in outputs):
            return False
        left = max(each.felt for each in outputs)
        is_small = left <= min(step.allowed, _HEALED * min(step.gap, 1))
        return step.gap > _PLAIN_GAP and is_small
