"""What the rules conclude, before it is put into words."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ulpscope.analysis.verdicts import Verdict

# The rule that decided.
Rule = Literal["equal", "non-finite", "whole", "large", "swamped", "outliers", "pattern", "size"]
# These names are public, and never change.
Cause = Literal[
    "transposed",
    "shifted",
    "permuted",
    "flipped-signs",
    "dropout",
    "scale",
    "offset",
    "another-formula",
    "unrelated-draws",
    "overflow",
    "tied-indices",
    "near-tie",
    "cancellation",
    "fused-multiply-add",
    "stalled-total",
    "root-of-cancellation",
    "rounded-logits",
    "float64-rounding",
]
# Why the evidence can't decide.
Doubt = Literal[
    "integers",
    "near-zero",
    "few",
    "printing",
    "borderline",
    "uneven",
    "stray",
    "magnified",
    "long-sums",
]


@dataclass(frozen=True)
class Pattern:
    cause: Cause
    sentence: str  # what the numbers show


@dataclass(frozen=True)
class Judgement:
    verdict: Verdict  # a best guess, if there is a doubt
    rule: Rule
    doubt: Doubt | None = None
    pattern: Pattern | None = None
    to_size: float = 0.0  # the typical gap against the size of the values
    to_variation: float = 0.0  # and against how much they vary
    outliers: NDArray[np.intp] | None = None  # flat indices

    @property
    def certain(self) -> bool:
        return self.doubt is None

    @property
    def cause(self) -> Cause | None:
        return self.pattern.cause if self.pattern else None
