"""One printed tensor, NumPy array or list of numbers."""

import re
from dataclasses import replace

from ulpscope.analysis.align.shapes import SAVE_WHOLE
from ulpscope.analysis.sides import Side
from ulpscope.errors import InputError
from ulpscope.readers import limits
from ulpscope.readers.limits import quoted
from ulpscope.readers.numbers import is_number, parse_numbers

SHORTENED = (
    f'the printout was shortened with "..." in a way that PyTorch does not use: {SAVE_WHOLE}'
)
CALL = re.compile(
    r"\b(tensor|array)\(\s*(?!\[+b?['\"])(?=[-+\[.0-9]|nan|inf|True|False|indices|crow_|ccol_)"
)
_TOKEN = re.compile(r"[\[\],]|[^\s\[\],]+")
_SCALAR = re.compile(r"[^\s,)]+")
_TAIL = re.compile(r"\s*(?:,((?:[^()]|\([^()]*\))*+))?\)")
_DTYPE = re.compile(r"\bdtype=(?:torch\.|np\.)?(\w+)")
_SIZE = re.compile(r"\b(?:size|shape)=\(((?:[0-9]{1,9}, )*0(?:, [0-9]{1,9})*),?\)")  # if empty
_NOT_IN_AN_ARRAY = re.compile(r"[({'\"<]|^None$")
CUT_SHORT = "the printout is cut short: copy it from its first bracket to its last"


class Printed:
    """The numbers that a printout shows. It is no dataclass, since `leaves` would look inside."""

    def __init__(
        self,
        tokens: list[str],
        shape: tuple[int, ...],
        cuts: tuple[tuple[int, int], ...] = (),  # see Side.cuts
        dtype: str | None = None,
    ) -> None:
        self.tokens, self.shape, self.cuts, self.dtype = tokens, shape, cuts, dtype

    def load(self) -> Side:
        return replace(parse_numbers(self.tokens, self.shape, self.dtype), cuts=self.cuts)


class NotOneArrayError(InputError):
    """A list that is no array, though it may be a Python list of other things."""

    def __init__(self, fault: str, text: str, position: int) -> None:
        self.fault, self.text, self.position = fault, text, position

    def __str__(self) -> str:
        # Most of these are caught, and counting the lines for each would be slow.
        return f"line {line_at(self.text, self.position)}: {self.fault}"


def read_call(text: str, start: re.Match[str]) -> tuple[Printed, int]:
    """The tensor(...) or array(...) that `CALL` found, and where it ends."""
    at = start.end()
    if text.startswith(("indices", "crow_", "ccol_"), at):
        raise InputError("this is a sparse tensor's printout: print x.to_dense() instead")
    if scalar := text[at] != "[" and _SCALAR.match(text, at):
        printed, end = Printed([_checked(scalar[0], text, at)], ()), scalar.end()
    else:
        printed, end = read_lists(text, at)
    tail = _TAIL.match(text, end)
    if not tail:
        raise InputError(CUT_SHORT)
    if tail[1] and not re.match(r"\s*[a-z_]+=", tail[1]):
        raise InputError(f"{quoted(tail[1].strip())} lies outside the printout's brackets")
    named = _DTYPE.search(tail[1] or "")
    default = "float32" if start[1] == "tensor" else "float64"
    if not printed.tokens and (size := _SIZE.search(tail[1] or "")):
        printed = Printed([], tuple(map(int, re.findall("[0-9]+", size[1]))))
    printed.dtype = named[1] if named else default
    return printed, tail.end()


def read_lists(text: str, start: int) -> tuple[Printed, int]:
    """The numbers in the nested lists that open at `start`, and where those end."""
    tokens: list[str] = []
    counts: list[int] = []  # of items so far in each list that is open
    lengths: dict[int, int] = {}  # of the lists at each depth
    cuts: dict[int, int] = {}
    depths, separators, previous = set(), set(), "["
    for found in _TOKEN.finditer(text, start):
        token = found[0]
        if token == "]":
            count = counts.pop()
            if lengths.setdefault(len(counts), count) != count:
                raise NotOneArrayError("the rows differ in length", text, found.start())
        elif token == "," and previous in ",[":
            raise InputError(f"line {line_at(text, found.start())}: a number is missing")
        elif token == "...":
            if cuts.setdefault(len(counts) - 1, counts[-1]) != counts[-1]:
                raise InputError(SHORTENED)
        elif token != ",":
            if counts:
                counts[-1] += 1
            if token == "[":
                counts.append(0)
                limits.check_shape((1,) * len(counts))
            else:
                tokens.append(_checked(token, text, found.start()))
                depths.add(len(counts))
                if previous != "[":
                    separators.add(previous == ",")
        previous = token
        if not counts:
            if depths - {len(lengths)}:
                raise NotOneArrayError("it mixes numbers and lists at one depth", text, start)
            if len(separators) > 1:
                raise InputError("only some numbers have commas between them: use decimal points")
            shape = tuple(lengths[depth] for depth in range(len(lengths)))
            return Printed(tokens, shape, tuple(sorted(cuts.items()))), found.end()
    raise InputError(CUT_SHORT)


def _checked(token: str, text: str, position: int) -> str:
    if is_number(token):
        return token
    fault = f"{quoted(token)} is not a number"
    if _NOT_IN_AN_ARRAY.search(token):
        raise NotOneArrayError(fault, text, position)
    raise InputError(SHORTENED if "..." in token else f"line {line_at(text, position)}: {fault}")


def line_at(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1
