"""Random draws from the GPU's own generator. A draw with `generator=` is left to the CPU.

A kernel starts a thread for each value, up to as many as the card can run at once. In each round,
every thread takes four words. So only a draw that is larger than that depends on the card.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ulpscope import torch_internals
from ulpscope.arithmetic import philox
from ulpscope.arithmetic.array_operations import fma
from ulpscope.arithmetic.formats import Floats
from ulpscope.arithmetic.philox import WORDS_PER_CALL, Words
from ulpscope.ops.rule import filled, rounded
from ulpscope.ops.tensors import (
    DTYPE_NAMES,
    Shape,
    are_plain,
    has_no_gaps,
    in_memory_order,
    shape_text,
    shared_dtype,
    to_array,
)
from ulpscope.traces import gpu_generator
from ulpscope.traces.calls import Call, KnownGpu, Match, Planned

aten = torch.ops.aten
_BLOCK = 256  # threads
_WIDE_RANGE = 2**28  # from here on, an integer takes two words
_BERNOULLI_CALLS = 3  # a draw from a tensor of chances reserves three calls, and makes one


class Card(NamedTuple):
    most_threads: int

    def __str__(self) -> str:
        return f"Philox, in up to {self.most_threads:,} threads"

    def threads_for(self, count: int) -> int:
        return min(math.ceil(count / _BLOCK) * _BLOCK, self.most_threads)


@dataclass(frozen=True)
class DrawCall(Call):
    name: str
    shape: Shape
    is_proved: bool

    def __str__(self) -> str:
        return f"{self.name} of {shape_text(self.shape) or 'a number'}"

    def plan_on(self, gpu: KnownGpu) -> Planned:
        return Planned(Card(gpu.most_threads), self.is_proved and gpu.follows_known_rules)


def take_words(calls: int, threads: int, reserved: int | None = None) -> Words:
    """The generator's next words. A kernel may reserve more calls than it makes, or fewer."""
    state = gpu_generator.take(reserved or calls)
    return philox.words(state.seed, state.calls, calls, threads)


def _dealt(
    card: Card, count: int, numbers: Callable[[Words], NDArray[Any]], each: int = WORDS_PER_CALL
) -> NDArray[Any]:
    """Each call gives `each` numbers. All threads' first numbers come first, then their second."""
    threads = card.threads_for(count)
    found = take_words(math.ceil(count / (threads * each)), threads)
    return numbers(found).mT.reshape(-1)[:count]


def _uniform(card: Card, x: Tensor, low: float = 0, high: float = 1) -> Floats:
    start, end = rounded(low, x.dtype), rounded(high, x.dtype)
    shares = _dealt(card, x.numel(), philox.uniform)
    values = rounded(fma(shares, rounded(end - start, x.dtype), start), x.dtype)
    return np.where(values == end, start, values)


def _normal(card: Card, x: Tensor, mean: float = 0, std: float = 1) -> Floats:
    return fma(_dealt(card, x.numel(), philox.normal), std, mean)


def exponential(card: Card, x: Tensor, rate: float = 1) -> Floats:
    return np.asarray(_dealt(card, x.numel(), philox.exponential) * (1 / np.float32(rate)))


def _bernoulli(card: Card, x: Tensor, chance: float = 0.5) -> NDArray[Any]:
    return _dealt(card, x.numel(), philox.uniform) < np.float32(chance)


def _integers(card: Card, x: Tensor, low: int, high: int) -> NDArray[Any]:
    def in_pairs(found: Words) -> NDArray[Any]:
        return found[..., ::2].astype(np.uint64) << 32 | found[..., 1::2]

    if high - low >= _WIDE_RANGE:
        numbers = _dealt(card, x.numel(), in_pairs, each=2)
    else:
        numbers = _dealt(card, x.numel(), lambda found: found)
    return np.asarray(numbers % np.uint64(high - low), np.int64) + low


def drawn_like(x: Tensor, values: NDArray[Any]) -> Tensor:
    """A draw fills a tensor in the order of its memory."""
    output = torch.empty_like(x)
    in_memory_order(output).view(-1).copy_(torch.from_numpy(np.ascontiguousarray(values)))
    return output


def _filling(
    operation: Any, values: Callable[..., NDArray[Any]], target: Tensor, *options: Any,
    generator: torch.Generator | None = None,
) -> Match | None:  # fmt: skip
    is_float = target.is_floating_point() or target.is_complex()
    if generator or not are_plain(target) or None in options:
        return None
    if is_float and target.dtype not in DTYPE_NAMES:
        return None
    if (
        is_float
        and values is _integers
        and max(map(abs, options)) * torch.finfo(target.dtype).eps > 1
    ):
        return None  # PyTorch then moves the bounds to numbers that the dtype has
    try:  # PyTorch checks the options
        operation(
            torch.empty(1, dtype=target.dtype, device="cpu"), *options, generator=torch.Generator()
        )
    except (RuntimeError, ValueError):
        return None

    def draw(card: Card) -> Tensor:
        return target.copy_(drawn_like(target, values(card, target, *options)))

    return as_draw(operation, (target,), draw)


def as_draw(
    operation: Any,
    operands: tuple[Tensor, ...],
    draw: Callable[[Card], Any],
    is_proved: bool = True,
) -> Match:
    """`draw` computes what PyTorch's operation returns."""
    x = operands[0]
    # PyTorch cuts a tensor of 2 GB into parts.
    is_proved &= gpu_generator.current().is_known and x.numel() * x.itemsize < 2**31
    name = operation.overloadpacket.__name__.removeprefix("native_").strip("_")
    call = DrawCall(name, tuple(x.shape), is_proved)
    return Match(call, operands, np.errstate(all="ignore")(draw))


def _read_chances(
    target: Tensor, chances: Tensor, generator: torch.Generator | None = None
) -> Match | None:
    """`bernoulli_` from a tensor of chances. On any card, each thread fills four neighbours."""
    if generator or not shared_dtype(chances) or not are_plain(target, chances):
        return None
    if target.dtype == torch.float64 or target.is_complex():
        return None

    def draw(_: Card) -> Tensor:
        # PyTorch checks the chances.
        torch.empty_like(target).bernoulli_(chances, generator=torch.Generator())
        found = take_words(1, math.ceil(target.numel() / WORDS_PER_CALL), _BERNOULLI_CALLS)
        shares = philox.uniform(found).reshape(-1)[: target.numel()].reshape(target.shape)
        return target.copy_(torch.from_numpy(np.asarray(shares <= to_array(chances))))

    return as_draw(aten.bernoulli_.Tensor, (target, chances), draw, target.is_contiguous())


def _read_dropout(input: Tensor, chance: float, train: bool | None) -> Match | None:
    if not shared_dtype(input) or train is False or not 0 <= chance < 1:
        return None
    # A thread takes as many neighbours as it can load at once, if that leaves none over.
    run = math.gcd(16 // input.itemsize, input.numel(), input.storage_offset())
    run, kept = run if has_no_gaps(input) else 1, np.float32(1 - chance)

    def draw(card: Card) -> tuple[Tensor, Tensor]:
        output, mask = torch.empty_like(input), torch.empty_like(input, dtype=torch.bool)
        if run == 1:
            keeps = _dealt(card, input.numel(), philox.uniform) < kept
            mask.copy_(torch.from_numpy(keeps).view(input.shape))
        else:
            keeps = _shares_in_runs(card, input.numel(), run) < kept
            in_memory_order(mask).view(-1).copy_(torch.from_numpy(keeps))
        return filled(output, to_array(input) * to_array(mask) * (1 / kept)), mask

    return as_draw(aten.native_dropout.default, (input,), draw)


def _shares_in_runs(card: Card, count: int, run: int) -> Floats:
    """A thread makes whole calls for each run, and drops the words that it does not need."""
    threads, calls = card.threads_for(count), math.ceil(run / WORDS_PER_CALL)
    rounds, reserved = (math.ceil(count / (threads * each)) for each in (run, WORDS_PER_CALL))
    found = take_words(rounds * calls, threads, reserved).reshape(rounds, calls, threads, -1)
    by_thread = found.transpose(0, 2, 1, 3).reshape(rounds, threads, -1)
    return philox.uniform(by_thread[..., :run].reshape(-1)[:count])


def _dropout(input: Tensor, chance: float, train: bool) -> Any:
    """The CPU draws a mask and then multiplies. A GPU has one kernel for both."""
    if train and 0 < chance < 1 and shared_dtype(input):
        return torch.native_dropout(input, chance, train)[0]
    return torch_internals.run_in_parts(aten.dropout.default, input, chance, train)


_FILLERS: dict[Any, Callable[..., NDArray[Any]]] = {
    aten.uniform_.default: _uniform,
    aten.normal_.default: _normal,
    aten.exponential_.default: exponential,
    aten.bernoulli_.float: _bernoulli,
    getattr(aten.random_, "from"): _integers,
    aten.random_.to: lambda card, x, high: _integers(card, x, 0, high),
}
READERS: dict[Any, Any] = {
    **{each: partial(_filling, each, values) for each, values in _FILLERS.items()},
    aten.bernoulli_.Tensor: _read_chances,
    aten.native_dropout.default: _read_dropout,
}
# Each of these makes an empty tensor, and fills it with one of the draws above.
_MAKERS = (
    *(getattr(aten, name).default for name in ("rand", "randn", "randint", "bernoulli")),
    *(getattr(aten, name).default for name in ("rand_like", "randn_like", "randint_like")),
    *(each.generator for each in (aten.rand, aten.randn, aten.randint)),
    aten.randint.low,
    aten.randint.low_generator,
    aten.randint_like.low_dtype,
    aten.normal.float_float,
    aten.bernoulli.p,
)
ROUTES: dict[Any, Any] = {
    **{each: partial(torch_internals.run_portable_kernel, each) for each in _MAKERS},
    aten.dropout.default: _dropout,
}
