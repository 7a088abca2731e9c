"""A hash of a whole safetensors file, kept in the file's own metadata."""

import safetensors.torch
from torch import Tensor
from xxhash import xxh3_128

_KEY, _DIGITS = "xxh3_128", 32
# The metadata comes first, after the eight bytes that give the header's length.
_OPENING = f'{{"__metadata__":{{"{_KEY}":"'.encode()
_START = 8 + len(_OPENING)
_END = _START + _DIGITS


def with_hash(tensors: dict[str, Tensor]) -> bytes:
    data = safetensors.torch.save(tensors, {_KEY: "0" * _DIGITS})
    return b"".join((data[:_START], _hash_of(data), memoryview(data)[_END:]))


def has_hash(data: bytes) -> bool:
    return data[8:_START] == _OPENING


def matches_hash(data: bytes) -> bool:
    return data[_START:_END] == _hash_of(data)


def _hash_of(data: bytes) -> bytes:
    """It covers every byte but those of the hash itself."""
    state = xxh3_128(data[:_START])
    state.update(memoryview(data)[_END:])
    return state.hexdigest().encode()
