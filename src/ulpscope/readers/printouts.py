"""What `print` shows for a tensor, a NumPy array or a list, with any labels around it."""

import re
from functools import partial

from ulpscope.errors import InputError
from ulpscope.readers import limits
from ulpscope.readers.limits import Entry, quoted
from ulpscope.readers.numbers import is_number, parse_numbers

SHORTENED = (
    'the printout was shortened with "...", so most of it is missing: save the whole tensor with '
    "torch.save(x, 'x.pt') or np.save('x.npy', x), or print it after "
    "torch.set_printoptions(profile='full') or np.set_printoptions(threshold=sys.maxsize)"
)
_CALL = re.compile(r"\b(tensor|array)\(\s*(?=[-+\[.0-9]|nan|inf|True|False|indices|crow_|ccol_)")
# Not the brackets of x[0] or Out[3].
_LIST = re.compile(
    r"(?<![\w)])\[(?=[\s\[]{0,200}(?:[-+.0-9\](]|nan|inf|true|false))", re.IGNORECASE
)
_NUMPY_SCALAR = re.compile(r"\b(?:np|numpy)\.[a-z]+[0-9]*\(([^()]*)\)")
_PADDED_IMAGINARY = re.compile(
    r"(?<=[0-9.nf]) +(?=[-+][0-9a-z.+-]{1,40} {0,20}j)|(?<=[0-9.]) +(?=j)"
)
_TOKEN = re.compile(r"[\[\],]|[^\s\[\],]+")
_SCALAR = re.compile(r"[^\s,)]+")
_TAIL = re.compile(r"\s*(?:,((?:[^()]|\([^()]*\))*+))?\)")
_DTYPE = re.compile(r"\bdtype=(?:torch\.|np\.)?(\w+)")
_CUT_SHORT = "the printout is cut short: copy it from its first bracket to its last"


def is_printout(text: str) -> bool:
    if _CALL.search(text) or _NUMPY_SCALAR.search(text):
        return True
    # A table's title or header may have brackets too, but its last line does not.
    last_line = text.rstrip().rpartition("\n")[2]
    return bool(_LIST.search(text)) and (bool(re.search(r"[\[\]]", last_line)) or "[[" in text)


def read_printouts(text: str) -> dict[str, Entry]:
    """One printout has the key "". Several, as from a printed tuple, are numbered from 1."""
    text = _PADDED_IMAGINARY.sub("", _NUMPY_SCALAR.sub(r"\1", text))
    if is_number(text.strip()):
        return {"": Entry((), partial(parse_numbers, [text.strip()], ()))}
    has_calls = bool(_CALL.search(text))
    entries: list[Entry] = []
    position = 0
    while start := (_CALL if has_calls else _LIST).search(text, position):
        if has_calls:
            entry, end = _read_call(text, start)
        else:
            _check_outside(text[position : start.start()])
            tokens, shape, end = _read_lists(text, start.start())
            entry = Entry(shape, partial(parse_numbers, tokens, shape))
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
        raise InputError(SHORTENED)


def _read_call(text: str, start: re.Match[str]) -> tuple[Entry, int]:
    at = start.end()
    if text.startswith(("indices", "crow_", "ccol_"), at):
        raise InputError("this is a sparse tensor's printout: print x.to_dense() instead")
    shape: tuple[int, ...] = ()
    if scalar := text[at] != "[" and _SCALAR.match(text, at):
        tokens, end = [_checked(scalar[0], text, at)], scalar.end()
    else:
        tokens, shape, end = _read_lists(text, at)
    tail = _TAIL.match(text, end)
    if not tail:
        raise InputError(_CUT_SHORT)
    if tail[1] and not re.match(r"\s*[a-z_]+=", tail[1]):
        raise InputError(f"{quoted(tail[1].strip())} lies outside the printout's brackets")
    named = _DTYPE.search(tail[1] or "")
    default = "float32" if start[1] == "tensor" else "float64"
    dtype = named[1] if named else default
    return Entry(shape, partial(parse_numbers, tokens, shape, dtype)), tail.end()


def _read_lists(text: str, start: int) -> tuple[list[str], tuple[int, ...], int]:
    """The numbers in the nested lists that open at `start`, their shape, and where they end."""
    tokens: list[str] = []
    counts: list[int] = []  # of items so far in each list that is open
    lengths: dict[int, int] = {}  # of the lists at each depth
    depths, separators, previous = set(), set(), "["
    for found in _TOKEN.finditer(text, start):
        token = found[0]
        if token == "]":
            count = counts.pop()
            if lengths.setdefault(len(counts), count) != count:
                raise InputError(f"line {_line(text, found.start())}: the rows differ in length")
        elif token == "," and previous in ",[":
            raise InputError(f"line {_line(text, found.start())}: a number is missing")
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
            return tokens, tuple(lengths[depth] for depth in range(len(lengths))), found.end()
    raise InputError(_CUT_SHORT)


def _checked(token: str, text: str, position: int) -> str:
    if "..." in token:
        raise InputError(SHORTENED)
    if not is_number(token):
        raise InputError(f"line {_line(text, position)}: {quoted(token)} is not a number")
    return token


def _line(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1
