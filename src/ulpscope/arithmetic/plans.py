"""A plan is the handful of choices that fix every bit of a kernel's output."""

import math
from dataclasses import dataclass
from typing import Literal

from ulpscope.arithmetic.architectures import TensorCore
from ulpscope.arithmetic.formats import TF32, Rounding

# How partial sums 0 to 3 are joined. order: ((0+1)+2)+3. halves: (0+2)+(1+3). pairs: (0+1)+(2+3).
Join = Literal["order", "halves", "pairs"]
# first: it starts the first chain. slice: it is added to that chain's sum.
# last: it is added to the whole sum in float32. rounded: it is added to the rounded output.
BiasPlace = Literal["first", "slice", "last", "rounded"]
# What passes through memory in a half-precision output's dtype, and so is rounded, while slices
# are joined: each slice's sum, or the total so far.
Stored = Literal["slices", "total"]

_JOIN_WORDS = {
    "order": "added in order",
    "halves": "added as a tree, half onto half",
    "pairs": "added as a tree, neighbours first",
}
_ROUNDING_WORDS = {
    "even": "inputs rounded to TF32",
    "away": "inputs rounded to TF32 with ties away from zero",
    "truncate": "inputs cut to TF32",
}
_BIAS_WORDS = {
    "first": "starting from the bias",
    "slice": "bias added to the first slice",
    "last": "bias added last",
    "rounded": "bias added to the rounded result",
}
_STORED_WORDS = {
    "slices": "each slice rounded to the output's format",
    "total": "the total rounded to the output's format after each slice",
}


@dataclass(frozen=True)
class Split:
    """Terms dealt out in runs to several partial sums, each of which starts from zero.

    With `lanes` at 0 every run is a sum of its own, called a slice. Otherwise the runs go
    round that many lanes.
    """

    run: int
    lanes: int = 0
    join: Join = "order"

    def parts(self, terms: int) -> int:
        return self.lanes or math.ceil(terms / self.run)

    def longest_part(self, terms: int) -> int:
        rounds, rest = divmod(terms, self.run * self.parts(terms))
        return rounds * self.run + min(rest, self.run)

    def describe(self, terms: int) -> str:
        if (self.run, self.lanes) == (1, 0):
            return f"products rounded one by one and {_JOIN_WORDS[self.join]}"
        if not self.lanes:
            length = f"up to {self.run}" if terms % self.run else self.run
            return f"{self.parts(terms)} slices of {length} {_JOIN_WORDS[self.join]}"
        taken = "one term" if self.run == 1 else f"{self.run} terms"
        return f"{self.lanes} lanes that take {taken} in turn, {_JOIN_WORDS[self.join]}"


@dataclass(frozen=True)
class Plan:
    """How one output's sum of `channels × taps` products is computed.

    A tap is one position in a convolution's kernel. A matrix product has one tap.
    """

    channels: int
    taps: int = 1
    core: TensorCore | None = None  # None: a chain of float32 fused multiply-adds
    rounding: Rounding = "even"  # of the inputs, on a TF32 core
    # Channels go in tiles of this many, each tap by tap. The last tile is padded with zeros.
    channel_tile: int = 1
    # This many steps share their terms, taking a quarter of a step's worth in turn.
    interleave: int = 1
    splits: tuple[Split, ...] = ()  # outermost first
    # If set, a sum takes its length modulo this tile first, in steps of their own.
    short_tile_first: int = 0
    stored: Stored | None = None
    bias: BiasPlace | None = None

    @property
    def uses_tf32(self) -> bool:
        return self.core is not None and self.core.format == TF32

    @property
    def terms(self) -> int:
        """The length of the sum, padding included."""
        return math.ceil(self.channels / self.channel_tile) * self.channel_tile * self.taps

    @property
    def parts(self) -> list[int]:
        """How many partial sums each split makes of each sum above it."""
        counts, terms = [], self.terms
        for split in self.splits:
            counts.append(split.parts(terms))
            terms = split.longest_part(terms)
        return counts

    def __str__(self) -> str:
        phrases = [self._unit_words()]
        if self.taps > 1 and self.channels > 1:
            phrases.append(self._order_words())
        if self.interleave > 1:
            phrases.append(f"the terms of every {self.interleave} steps interleaved")
        terms = self.terms
        for depth, split in enumerate(self.splits):
            phrases.append(("each made of " if depth else "") + split.describe(terms))
            terms = split.longest_part(terms)
        if self.short_tile_first:
            phrases.append(f"the remainder after tiles of {self.short_tile_first} taken first")
        if self.stored:
            phrases.append(_STORED_WORDS[self.stored])
        if self.bias:
            phrases.append(_BIAS_WORDS[self.bias])
        return ", ".join(phrases)

    def _unit_words(self) -> str:
        if self.core is None:
            return "float32 fused multiply-adds, one product at a time"
        inputs = (
            _ROUNDING_WORDS[self.rounding] if self.uses_tf32 else f"{self.core.format.label} inputs"
        )
        return f"{inputs}, {self.core.block} products a step"

    def _order_words(self) -> str:
        if self.channel_tile == 1:
            return "channel by channel"
        if self.channel_tile < self.channels:
            return f"{self.channel_tile} channels at a time, each tap by tap"
        padded = self.channel_tile > self.channels
        return "tap by tap" + (f" with channels padded to {self.channel_tile}" if padded else "")
