"""What a pattern in the gaps is."""

from dataclasses import dataclass
from typing import Literal

# These names are public: one that is given keeps its meaning.
Cause = Literal[
    "missing",
    "shape",
    "transposed",
    "shifted",
    "permuted",
    "flipped-signs",
    "dropout",
    "zeroed",
    "scale",
    "offset",
    "another-formula",
    "constant",
    "uncorrelated",
    "overflow",
    "downcast",
    "random-numbers",
    "tied-indices",
    "near-tie",
    "cancellation",
    "root-of-cancellation",
    "rounded-logits",
    "float64-rounding",
]
# proof: rounding can't make it. bug: rounding seldom does. rounding: a bug seldom does.
# neither: it only describes the gap.
Points = Literal["proof", "bug", "rounding", "neither"]


@dataclass(frozen=True)
class Pattern:
    cause: Cause
    sentence: str  # what the numbers show, and no more
    points_to: Points = "neither"
