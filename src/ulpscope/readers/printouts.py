"""What `print` shows for a tensor, a NumPy array, a list or a tuple, with any labels around it."""

import re
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ulpscope.errors import InputError
from ulpscope.readers import limits
from ulpscope.readers.limits import Entry, quoted
from ulpscope.readers.numbers import is_number, parse_numbers

SAVE_WHOLE = (
    "save the whole tensor with torch.save(x, 'x.pt') or np.save('x.npy', x), or print it after "
    "torch.set_printoptions(profile='full') or np.set_printoptions(threshold=sys.maxsize)"
)
_SHORTENED = (
    f'the printout was shortened with "..." in a way that PyTorch does not use: {SAVE_WHOLE}'
)
_CALL = re.compile(r"\b(tensor|array)\(\s*(?=[-+\[.0-9]|nan|inf|True|False|indices|crow_|ccol_)")
# Not the brackets of x[0] or Out[3].
_LIST = re.compile(
    r"(?<![\w)])\[(?=[\s\[]{0,200}(?:[-+.0-9\](]|nan|inf|true|false))", re.IGNORECASE
)
_TUPLE = re.compile(r"\s*(?:[\w ]{1,40}[:=]\s*)?[\[\s]{0,200}\([(\[\s]{0,200}(?:[-+.0-9]|nan|inf)")
_NUMPY_SCALAR = re.compile(r"\b(?:np|numpy)\.[a-z]+[0-9]*\(([^()]*)\)")
_PADDED_IMAGINARY = re.compile(
    r"(?<=[0-9.nf]) +(?=[-+][0-9a-z.+-]{1,40} {0,20}j)|(?<=[0-9.]) +(?=j)"
)
_TOKEN = re.compile(r"[\[\],]|[^\s\[\],]+")
_SCALAR = re.compile(r"[^\s,)]+")
_TAIL = re.compile(r"\s*(?:,((?:[^()]|\([^()]*\))*+))?\)")
_DTYPE = re.compile(r"\bdtype=(?:torch\.|np\.)?(\w+)")
_CUT_SHORT = "the printout is cut short: copy it from its first bracket to its last"


class _Lists(NamedTuple):
    tokens: list[str]
    shape: tuple[int, ...]  # of what is shown
    cuts: tuple[tuple[int, int], ...]  # see Side.cuts
    end: int  # in the text

    def entry(self, dtype: str | None = None) -> Entry:
        return Entry(
            self.shape,
            lambda: replace(parse_numbers(self.tokens, self.shape, dtype), cuts=self.cuts),
        )


def is_printout(text: str) -> bool:
    if "(" in text:
        # The plain searches come first, as a long table has none of these.
        if any(word in text for word in ("tensor(", "array(")) and _CALL.search(text):
            return True
        if ("np." in text or "numpy." in text) and _NUMPY_SCALAR.search(text):
            return True
        if _is_tuple(text):
            return True
    if "[" not in text:
        return False
    # A table's title or header may have brackets too, but its last line does not.
    last_line = text.rstrip().rpartition("\n")[2]
    return ("[" in last_line or "]" in last_line or "[[" in text) and bool(_LIST.search(text))


def _is_tuple(text: str) -> bool:
    """Brackets with no comma inside hold a complex number, or an accountant's negative one."""
    return bool(_TUPLE.match(text)) and not re.search(r"\([^(),]*\)", text)


def read_printouts(text: str) -> dict[str, Entry]:
    """One printout has the key "". Several, as from a printed tuple, are numbered from 1."""
    text = _PADDED_IMAGINARY.sub("", _NUMPY_SCALAR.sub(r"\1", text))
    if is_number(text.strip()):
        return {"": Entry((), partial(parse_numbers, [text.strip()], ()))}
    has_calls = bool(_CALL.search(text))
    if not has_calls and _is_tuple(text):
        text = text.replace("(", "[").replace(")", "]")
    entries: list[Entry] = []
    position = 0
    while start := (_CALL if has_calls else _LIST).search(text, position):
        if has_calls:
            entry, end = _read_call(text, start)
        else:
            _check_outside(text[position : start.start()])
            lists = _read_lists(text, start.start())
            entry, end = lists.entry(), lists.end
        entries.append(entry)
        limits.check_keys(len(entries))
        position = end
    if not has_calls:
        _check_outside(text[position:])
    if len(entries) == 1:
        return {"": entries[0]}
    return {str(number): entry for number, entry in enumerate(entries, 1)}


def _check_outside(text: str) -> None:
    """Labels may surround bare lists, but not the remains of another list or of a table."""
    if text.count("]") != text.count("["):
        raise InputError(_CUT_SHORT)
    for line in text.splitlines():
        if (words := re.findall(r"[^\s,;]+", line)) and all(map(is_number, words)):
            raise InputError(f"{quoted(line.strip())} lies outside the printout's brackets")
    if "..." in text.split():
        raise InputError(_SHORTENED)


def _read_call(text: str, start: re.Match[str]) -> tuple[Entry, int]:
    at = start.end()
    if text.startswith(("indices", "crow_", "ccol_"), at):
        raise InputError("this is a sparse tensor's printout: print x.to_dense() instead")
    if scalar := text[at] != "[" and _SCALAR.match(text, at):
        lists = _Lists([_checked(scalar[0], text, at)], (), (), scalar.end())
    else:
        lists = _read_lists(text, at)
    tail = _TAIL.match(text, lists.end)
    if not tail:
        raise InputError(_CUT_SHORT)
    if tail[1] and not re.match(r"\s*[a-z_]+=", tail[1]):
        raise InputError(f"{quoted(tail[1].strip())} lies outside the printout's brackets")
    named = _DTYPE.search(tail[1] or "")
    default = "float32" if start[1] == "tensor" else "float64"
    dtype = named[1] if named else default
    return lists.entry(dtype), tail.end()


def _read_lists(text: str, start: int) -> _Lists:
    """The numbers in the nested lists that open at `start`."""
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
                raise InputError(f"line {_line(text, found.start())}: the rows differ in length")
        elif token == "," and previous in ",[":
            raise InputError(f"line {_line(text, found.start())}: a number is missing")
        elif token == "...":
            if cuts.setdefault(len(counts) - 1, counts[-1]) != counts[-1]:
                raise InputError(_SHORTENED)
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
                raise InputError("the printout mixes numbers and lists at one depth")
            if len(separators) > 1:
                raise InputError("only some numbers have commas between them: use decimal points")
            shape = tuple(lengths[depth] for depth in range(len(lengths)))
            return _Lists(tokens, shape, tuple(sorted(cuts.items())), found.end())
    raise InputError(_CUT_SHORT)


def _checked(token: str, text: str, position: int) -> str:
    if "..." in token:
        raise InputError(_SHORTENED)
    if not is_number(token):
        raise InputError(f"line {_line(text, position)}: {quoted(token)} is not a number")
    return token


def _line(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1
