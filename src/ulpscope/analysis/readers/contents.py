"""From bytes to the tensors in them. The bytes decide the format, and never the file's name."""

import codecs
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from ulpscope.analysis.compare.sides import Side
from ulpscope.analysis.readers import binary, limits
from ulpscope.analysis.readers.limits import Entry, quoted
from ulpscope.analysis.readers.printouts import SHORTENED, is_printout, read_printouts
from ulpscope.analysis.readers.tables import read_table
from ulpscope.errors import InputError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_FENCES = re.compile(r"^ *```\w* *$", re.MULTILINE)  # from a chat or a bug report
_CONTROLS = re.compile(r"[\x00-\x08\x0e-\x1f]")
_SPELLINGS = str.maketrans(
    {"−": "-", "–": "-", "\xa0": " ", "\u202f": " ", "\u2009": " ", "…": "...", "∞": "inf"}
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
        blur = None if side.blur is None else side.blur.reshape(shape)
        return replace(side, values=side.values.reshape(shape), blur=blur)

    return [fitted(side) for side in sides]


@contextmanager
def _blamed_on(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def _decoded(data: bytes) -> str:
    limits.check_bytes(len(data), "the text", limits.MAX_TEXT_BYTES)
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    if encoding is None and len(data) >= 2 and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError:
        # Digits are the same in every one-byte encoding, so only titles could come out wrong.
        text = "\0" if encoding else data.decode("cp1252", errors="replace")
    text = _COLOURS.sub("", text).translate(_SPELLINGS)
    if _CONTROLS.search(text):
        raise InputError("it is damaged, or is not .npy, .npz, .pt, .safetensors or text")
    if not text.strip():
        raise InputError("it is empty")
    return _FENCES.sub("", text.replace("\r\n", "\n").replace("\r", "\n"))
