"""From bytes to the tensors in them. The bytes decide the format, and never the file's name."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ulpscope.analysis.compare.sides import Side
from ulpscope.errors import InputError
from ulpscope.readers import binary, limits
from ulpscope.readers.limits import Entry, quoted
from ulpscope.readers.printouts import SHORTENED, is_printout, read_printouts
from ulpscope.readers.tables import read_table

_UNREADABLE = "it is damaged, or is not .npy, .npz, .pt, .safetensors or text"
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_FENCES = re.compile(r"^ *```\w* *$", re.MULTILINE)  # from a chat or a bug report
_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x1f]")
_SPELLINGS = str.maketrans(
    {"−": "-", "–": "-", "\xa0": " ", "\u202f": " ", "\u2009": " ", "…": "...", "∞": "inf"}
    # Windows-1252's bytes for such signs are not valid UTF-8, so they arrive as 0xDC00 + byte.
    | {0xDC96: "-", 0xDCA0: " ", 0xDC85: "...", 0xDC80: "€", 0xDCA3: "£"}
    | dict.fromkeys("\ufeff\u200b\x1a", "")
)


@dataclass(frozen=True)
class Contents:
    """The tensors in one file, by key. A file of one nameless tensor has the key ""."""

    name: str
    entries: Mapping[str, Entry]

    def read(self, key: str | None = None) -> Side:
        """One tensor. The key may be left out if there is only one."""
        with _blamed_on(self.name):
            keys = list(self.entries)
            if keys == [""] or (key is None and len(keys) == 1):
                key = keys[0]
            if key is None or key not in self.entries:
                listed = ", ".join(map(quoted, keys[:8])) + (", ..." if len(keys) > 8 else "")
                fault = f"holds {len(keys)} tensors" if key is None else f"has no {quoted(key)}"
                raise InputError(f"it {fault}: choose a key from {listed}")
            entry = self.entries[key]
            limits.check_shape(entry.shape)
            if not math.prod(entry.shape):
                raise InputError("the tensor is empty: there is nothing to compare")
            return entry.load()

    def read_all(self) -> dict[str, Side]:
        """Every tensor that is not empty, by key."""
        sizes = {key: math.prod(entry.shape) for key, entry in self.entries.items()}
        if sum(map(abs, sizes.values())) > limits.MAX_TOTAL_ELEMENTS:
            raise InputError(
                f"{self.name}: its tensors have more than the limit of "
                f"{limits.MAX_TOTAL_ELEMENTS:,} elements in all: choose a key"
            )
        return {key: self.read(key) for key, size in sizes.items() if size}


def open_path(path: str) -> Contents:
    name = path if path.isprintable() else repr(path)
    try:
        with Path(path).open("rb") as file:
            size = Path(path).stat().st_size
            with _blamed_on(name):
                limits.check_bytes(size, "the file", limits.MAX_BYTES)
            data = file.read(size or limits.MAX_BYTES + 1)  # a pipe has no size
    except OSError as error:
        raise InputError(f"can't read {name}: {error.strerror}") from None
    return open_bytes(data, name)


def open_bytes(data: bytes, name: str) -> Contents:
    with _blamed_on(name):
        limits.check_bytes(len(data), "the file", limits.MAX_BYTES)
        entries = binary.read_binary(data)
        if entries is None:
            text = _decoded(data)
            if re.search(r"^\[\d+ rows x \d+ columns\]", text, re.MULTILINE):  # pandas
                raise InputError(SHORTENED)
            entries = read_printouts(text) if is_printout(text) else {"": read_table(text)}
        if not entries:
            raise InputError("it holds no tensor")
        return Contents(name, entries)


def aligned(sides: Sequence[Side]) -> list[Side]:
    """The sides, with each table given the shape of another side that only adds ones to it."""
    model = next((side.shape for side in sides if not side.from_table), sides[0].shape)

    def fitted(side: Side) -> Side:
        squeezed = [[length for length in shape if length != 1] for shape in (side.shape, model)]
        if not side.from_table or squeezed[0] != squeezed[1]:
            return side
        shape = (*model, 2) if side.is_complex else model
        print_error = None if side.print_error is None else side.print_error.reshape(shape)
        return replace(side, values=side.values.reshape(shape), print_error=print_error)

    return [fitted(side) for side in sides]


@contextmanager
def _blamed_on(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def _decoded(data: bytes) -> str:
    limits.check_bytes(len(data), "the text", limits.MAX_TEXT_BYTES)
    try:
        # Digits are the same in every one-byte encoding, so only titles can come out wrong.
        text = data.decode(json.detect_encoding(data), errors="surrogateescape")
    except UnicodeDecodeError:
        raise InputError(_UNREADABLE) from None
    text = _COLOURS.sub("", text).translate(_SPELLINGS)
    if _CONTROLS.search(text):
        raise InputError(_UNREADABLE)
    if not text.strip():
        raise InputError("it is empty")
    return _FENCES.sub("", text.replace("\r\n", "\n").replace("\r", "\n"))
