"""Keeping a run's tensors within a size budget, by sampling every trace at the same places."""

import math
import re
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Annotated

import numpy as np
import torch
from msgspec import Meta
from numpy.typing import NDArray
from torch import Tensor
from xxhash import xxh3_64_intdigest

from ulpscope.errors import InputError
from ulpscope.storage import Count
from ulpscope.torch_internals import holds_own_values, unseen_by_modes

Indices = NDArray[np.int64]

MOST_AXES = 32
_FEWEST_ELEMENTS = 32  # a smaller sample of a tensor would say nothing about it
# PyTorch has no arithmetic for these, which pack several values into a byte or are raw bits.
_PACKED = re.compile(r"torch\.(u?int[1-7]|bits.*|float4.*)")
_INTEGER_OF_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# The model's inputs may keep this many times more, so that `diff` can find one run's input inside
# the other's batch.
_INPUT_SHARE = 64


@dataclass(frozen=True)
class Whole:
    """What is known of a whole tensor, however little of it was kept."""

    shape: Annotated[tuple[Count, ...], Meta(max_length=MOST_AXES)]
    # How often each axis was halved. All zeros means that every element was kept.
    halvings: tuple[Annotated[int, Meta(ge=0, le=40)], ...]
    checksum: Count
    has_nan: bool
    has_infinity: bool

    @property
    def is_sampled(self) -> bool:
        return any(self.halvings)

    def places(self, axis: int) -> Indices:
        return places(self.shape[axis], self.halvings[axis])


@lru_cache(256)
def places(length: int, halvings: int) -> Indices:
    """The indices kept along an axis: both ends, and one from each block of `2**halvings`.

    A block keeps the pick of one of its two halves. So a smaller sample lies within a larger one,
    and two traces overlap whatever their budgets. The half is chosen by a hash, since a regular
    stride would see only the first channel of every attention head.
    """
    picks = np.arange(-(-length >> halvings), dtype=np.int64)
    for level in range(halvings, 0, -1):
        mixed = (picks + (level << 41)) * 0x5851F42D4C957F2D
        picks = 2 * picks + ((mixed ^ (mixed >> 29)) * 0x2545F4914F6CDD1D < 0)
    return np.union1d(picks[picks < length], [0, length - 1]) if halvings else picks


def is_packed(dtype: torch.dtype) -> bool:
    return bool(_PACKED.fullmatch(str(dtype)))


def plain(tensor: Tensor) -> Tensor:
    """The values as a dense, real and contiguous tensor on the CPU. It may share their memory."""
    if tensor.is_meta:
        raise InputError("the model has tensors on the meta device, which hold no values")
    tensor = tensor.detach().cpu()
    if tensor.is_nested:
        tensor = torch.nested.to_padded_tensor(tensor, 0.0)
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if is_packed(tensor.dtype):
        tensor = tensor.view(_INTEGER_OF_SIZE[tensor.element_size()])
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.resolve_neg().contiguous()


def _hash_of(tensor: Tensor) -> int:
    """Of a `plain` tensor's bytes. CRC-32 or SHA would outlast a short forward pass."""
    flat = tensor.as_strided((tensor.numel(),), (1,))
    return xxh3_64_intdigest(flat.view(torch.uint8).numpy().data)


def checksum(tensor: Tensor) -> int:
    """The hash's top 32 bits, which is what a trace's file has."""
    return _hash_of(tensor) >> 32


class Store:
    """Copies of tensors, by key. Past the budget, the largest are sampled first."""

    def __init__(self, budget: int) -> None:
        self.wholes: dict[str, Whole] = {}
        self.values: dict[str, Tensor] = {}
        self._budget, self._bytes, self._most_elements = budget, 0, budget // 4
        self._keys: dict[object, str] = {}
        self._inputs: set[str] = set()

    def add(self, tensor: Tensor, *, is_input: bool = False) -> str:
        # The run's own watcher would make each small operation here ten times as slow.
        with unseen_by_modes() if holds_own_values(tensor) else nullcontext():
            return self._add(plain(tensor), is_input)

    def _add(self, values: Tensor, is_input: bool) -> str:
        digest = _hash_of(values)
        # One module's output is the next one's input, and need not be kept twice.
        key = self._keys.setdefault((digest, values.shape, values.dtype), str(len(self.values)))
        if key in self.values:
            return key
        if is_input:
            self._inputs.add(key)
        shape, halvings = tuple(values.shape), (0,) * values.ndim
        whole = Whole(shape, halvings, digest >> 32, *non_finite(values))
        self.wholes[key], self.values[key] = whole, values
        self._bytes += values.nbytes
        self._shrink(key)
        while self._bytes > self._budget:
            self._most_elements = self._most_elements // 2
            if self._most_elements < _FEWEST_ELEMENTS:
                raise InputError(
                    f"the run has too many tensors for a budget of {self._budget:,} bytes: "
                    "raise `budget`, or trace a part of the model"
                )
            for each in self.values:
                self._shrink(each)
        if self.values[key] is values:
            self.values[key] = values.clone()
        return key

    def _shrink(self, key: str) -> None:
        whole, values = self.wholes[key], self.values[key]
        most = self._most_elements * (_INPUT_SHARE if key in self._inputs else 1)
        if values.numel() <= most:
            return
        halvings, lengths = list(whole.halvings), list(values.shape)
        while math.prod(lengths) > most and max(lengths) > 3:
            axis = max(reversed(range(values.ndim)), key=lengths.__getitem__)
            halvings[axis] += 1
            lengths[axis] = len(places(whole.shape[axis], halvings[axis]))
        self.wholes[key] = smaller = replace(whole, halvings=tuple(halvings))
        self._bytes -= values.nbytes
        for axis, length in enumerate(lengths):
            if length < values.shape[axis]:
                within = np.searchsorted(whole.places(axis), smaller.places(axis))
                # Not every dtype can be indexed, but an integer of the same size can.
                bits = values.view(_INTEGER_OF_SIZE[values.element_size()])
                values = bits.index_select(axis, torch.from_numpy(within)).view(values.dtype)
        self.values[key] = values
        self._bytes += values.nbytes


def non_finite(values: Tensor) -> tuple[bool, bool]:
    if not values.is_floating_point() or values.element_size() == 1 or values.sum().isfinite():
        return False, False
    return bool(values.isnan().any()), bool(values.isinf().any())
