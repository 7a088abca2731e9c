"""The plans that are worth trying, in tiers from the simplest up.

Each rule describes a way that kernels are built. None knows of a particular shape.
"""

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

from ulpscope.arithmetic.plans import Join, Split

Splits = tuple[Split, ...]

_CHANNEL_TILES = (4, 8, 16, 32, 64, 128)
_K_TILES = (8, 16, 32, 64, 128)  # the terms that a kernel loads at a time
_JOINS: tuple[Join, ...] = ("order", "halves", "pairs")
_MOST_SLICES = 512
_MOST_TURNS = 128  # thread blocks that take tiles in turn


class Arrangement(NamedTuple):
    """The part of a plan that says which products meet, and in which order."""

    channel_tile: int
    interleave: int = 1
    splits: Splits = ()
    short_tile_first: int = 0


class _Sum(NamedTuple):
    terms: int  # padding included
    block: int  # 1 for a multiply-add chain
    channel_tile: int
    taps: int


def _unsplit(total: _Sum) -> Iterator[Splits]:
    yield ()


def _split_k(total: _Sum) -> Iterator[Splits]:
    """A few thread blocks share a sum, each taking one slice or every n-th tile."""
    yield from _shared(total, 32, 16)


def _fine_split_k(total: _Sum) -> Iterator[Splits]:
    """As `_split_k`, but with up to hundreds of thread blocks sharing the sum."""
    coarse = set(_split_k(total))
    yield from (each for each in _shared(total, _MOST_SLICES, _MOST_TURNS) if each not in coarse)


def _lanes(total: _Sum) -> Iterator[Splits]:
    """Threads share a sum, as in matrix-vector kernels. Each may work in slices."""
    for split in _thread_splits(total, 1024):
        yield (split,)
        if split.run == 1:
            longest = split.longest_part(total.terms)
            yield from ((split, Split(length)) for length in (4, 8, 16, 32) if length < longest)
        elif split.join == "order":
            yield from ((split, Split(length)) for length in (64, 128, 256) if length < split.run)
    if total.block == 1:
        yield from _dot_kernels(total.terms)
        # One kernel for transposed matrices has any number of threads, which take four terms each.
        yield from ((Split(4, lanes, "halves"),) for lanes in range(3, min(total.terms // 4, 65)))


def _sliced_lanes(total: _Sum) -> Iterator[Splits]:
    """Thread blocks share a sum, and each one's threads share its slice."""
    for length in _slice_lengths(total.terms, _MOST_SLICES, (8, 32, 128)):
        for inner in _thread_splits(total._replace(terms=length), 32):
            if inner.join != "pairs":
                yield Split(length), inner


_RULES = (_unsplit, _split_k, _lanes, _fine_split_k, _sliced_lanes)
TIERS = range(len(_RULES))


@lru_cache(maxsize=32)
def arrangements(tier: int, channels: int, taps: int, block: int) -> tuple[Arrangement, ...]:
    """One tier's arrangements, for a unit that takes `block` products a step."""
    rule, found = _RULES[tier], []
    for tile in _channel_tiles(channels, taps):
        # Only the tiled matrix-product kernels of the first tiers order their terms otherwise.
        if rule in (_lanes, _sliced_lanes) and tile not in (1, channels):
            continue
        terms = _round_up(channels, tile) * taps
        for splits in dict.fromkeys(rule(_Sum(terms, block, tile, taps))):
            found.append(Arrangement(tile, 1, splits))
            is_ragged = terms % block or any(each.run % block for each in splits[:1])
            if is_ragged and (taps == 1 or not splits):
                shorts = (length for length in _K_TILES if block <= length < terms)
                found += [Arrangement(tile, 1, splits, length) for length in shorts]
        if rule is _unsplit and block > 1:
            found += [Arrangement(tile, steps) for steps in (2, 4)]
    return tuple(found)


def _channel_tiles(channels: int, taps: int) -> list[int]:
    if taps == 1:
        return [1]
    padded = [_round_up(channels, multiple) for multiple in (2, *_CHANNEL_TILES)]
    tiles = [1, channels, *(tile for tile in _CHANNEL_TILES if tile < channels), *padded]
    return list(dict.fromkeys(tiles))


def _shared(total: _Sum, most_slices: int, most_turns: int) -> Iterator[Splits]:
    terms, block, tile, taps = total
    multiples = _K_TILES if taps > 1 else (1, 4, *_K_TILES)
    # A convolution may also be cut after each tap, or after each tile of channels.
    natural = [length for length in (tile, tile * taps) if taps > 1 and 1 < length < terms]
    lengths = [*natural, *_slice_lengths(terms, most_slices, multiples)]
    yield from ((Split(length),) for length in lengths if block == 1 or length % 4 == 0)
    for run in (*natural, *_K_TILES):
        for lanes in range(2, min(math.ceil(terms / run), most_turns + 1)):
            yield (Split(run, lanes),)


def _thread_splits(total: _Sum, most_lanes: int) -> Iterator[Split]:
    lanes = 2
    while total.block == 1 and lanes < 2 * total.terms and lanes <= most_lanes:
        for run in dict.fromkeys((1, 2, 4, 8, math.ceil(total.terms / lanes))):
            if run * lanes < 2 * total.terms:
                yield from (Split(run, lanes, join) for join in _JOINS[: 1 if lanes == 2 else 3])
        lanes *= 2


def _dot_kernels(terms: int) -> Iterator[Splits]:
    """A thread has one or two rounded products, a block folds its threads, and one adds those."""
    for threads, each in product((32, 64, 128, 256), (2, 1)):
        block = (Split(each, threads, "halves"), Split(1))[:each]
        for join in _JOINS[:2]:
            blocks = Split(each * threads, 0, join)
            yield (blocks, *block) if terms > blocks.run else block
            for lanes in (2, 4, 8):
                if terms > lanes * blocks.run:
                    yield Split(blocks.run, lanes), blocks, *block


def _slice_lengths(terms: int, most_slices: int, multiples: Iterable[int]) -> list[int]:
    """The lengths that come of cutting the terms into n slices and rounding up."""
    shares = {math.ceil(terms / count) for count in range(2, min(terms, most_slices) + 1)}
    lengths = {_round_up(share, multiple) for share in shares for multiple in multiples}
    return sorted((length for length in lengths if 1 < length < terms), reverse=True)


def _round_up(number: int, multiple: int) -> int:
    return math.ceil(number / multiple) * multiple
