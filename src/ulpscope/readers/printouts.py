"""Pasted output: the values that `print` showed, and the labels around them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ulpscope.analysis.sides import Side
from ulpscope.errors import InputError
from ulpscope.nested import rectangle_of
from ulpscope.readers import limits
from ulpscope.readers.arrays import CALL, CUT_SHORT, SHORTENED, Printed
from ulpscope.readers.entries import Entry, Found, entries_in, flattened
from ulpscope.readers.limits import quoted
from ulpscope.readers.numbers import is_number
from ulpscope.readers.reprs import holds_a_tensor, read_repr

_NUMBER = r"(?i:[-+.0-9]|nan|inf|true|false)"
_OPENERS = r"[(\[\s]{0,200}+"
_CLASS = r"[A-Za-z_][\w.]{0,200}+\("
# A dict, or an object that prints its fields by name.
_KEYED = rf"\{{\s*(?:[-'\"(<]|[\w.]{{1,200}}\s*[:(])|{_CLASS}\s*\w+=|OrderedDict\(|defaultdict\("
_HAS_KEYS = re.compile(rf"(?<![\w.])(?:{_KEYED})")
# Not the brackets of x[0], Out[3] or a shape that is printed beside its tensor.
_LIST = re.compile(rf"(?<![\w)\]])(?<!Size\()\[(?=[\s\[]{{0,200}}+(?:[\](]|{_NUMBER}))")
_TUPLE = re.compile(rf"\s*(?:[\w ]{{1,40}}[:=]\s*)?(?=[\[\s]{{0,200}}\({_OPENERS}{_NUMBER})")
# A tuple, or a list with other things than numbers, is known by a tensor or dict inside it.
_LEADING_ITEMS = rf"(?:{_OPENERS}(?:[-+.\w]{{1,40}}|'[^'\n]{{0,200}}')[)\]]*,){{0,200}}+"
_VALUE = re.compile(
    rf"{CALL.pattern}|{_LIST.pattern}|{_HAS_KEYS.pattern}"
    rf"|(?<![\w.()\[\]])(?:{_CLASS}|[(\[]){_LEADING_ITEMS}{_OPENERS}(?:{CALL.pattern}|{_KEYED})"
)
_ASIDE = re.compile(r"[\w.]*[(\[][^(){}\[\]\n]*[)\]]")  # such as a log's [12:30:01]
_PROMPT = re.compile(r"^(?:>>>|In \[\d+\]:) (?!tensor\(|array\()[A-Za-z_].*", re.MULTILINE)
_NUMPY_SCALAR = re.compile(r"\b(?:np|numpy)\.(?:[a-z]+[0-9]*\(([^()]*)\)|(True|False)_)")
_PADDED_IMAGINARY = re.compile(
    r"(?<=[0-9.nf]) +(?=[-+][0-9a-z.+-]{1,40} {0,20}j)|(?<=[0-9.]) +(?=j)"
)
_NAME = r"\b([A-Za-z_][\w./-]{0,80}+(?: [\w./-]{1,80}+){0,4})['\"]?"
_LABEL = re.compile(rf"{_NAME}(?: *[:=]\s*| +)\Z")
_LABELLED_NUMBER = re.compile(
    rf"{_NAME} *[:=] *([-+]?(?:[.0-9][-+.0-9e]*+|nan|inf)|true|false)(?![^\s,;]|,[0-9])"
    r"(?![^()\n]{0,200}\))",  # in brackets, it is a setting: Linear(in_features=3, bias=True)
    re.IGNORECASE,
)
# Python prints a space after each comma, and a CSV writer does not.
_TENSOR_CELL = re.compile(r'^[^(\[{]*(?:[^\s:=][,;\t]"?tensor\([^\[]|tensor\([^\[()]*\)"?[,;\t]\S)')
_LONGEST_LABEL = 500


def is_printout(text: str) -> bool:
    ending = text[-10_000:].rstrip().rpartition("\n")[2]
    if _TENSOR_CELL.search(ending) and not ending.endswith(("]", "}", "))")):
        return False
    if "(" in text:
        # The plain searches come first, as a long table has none of these.
        if any(word in text for word in ("tensor(", "array(")) and CALL.search(text):
            return True
        if ("np." in text or "numpy." in text) and _NUMPY_SCALAR.search(text):
            return True
        if _tuple_start(text) is not None:
            return True
    # A table's title or header may have brackets too, but its last line does not.
    if (ending.endswith((")", "}")) or "{" in ending or text[0] == "{") and _HAS_KEYS.search(text):
        return True
    if "[" not in text:
        return False
    last_line = text.rstrip().rpartition("\n")[2]
    return ("[" in last_line or "]" in last_line or "[[" in text) and bool(_LIST.search(text))


def read_printouts(text: str) -> Found:
    """Several values are named by their labels, or else numbered from 0, as in a list."""
    text = _PADDED_IMAGINARY.sub("", _NUMPY_SCALAR.sub(r"\1\2", text))
    text = text.replace("Parameter containing:", "")
    if is_printout(without_code := _PROMPT.sub("", text)):
        text = without_code
    groups: dict[str, list[Any]] = defaultdict(list)
    outside: list[str] = []
    for count, (label, value) in enumerate(_labelled_values(text, outside), 1):
        limits.check_keys(count)
        groups[label].append(value)
    _check_brackets("".join(outside))
    value = {label: each[0] if len(each) == 1 else each for label, each in groups.items()}
    if len(value) == 1:
        (value,) = value.values()
    else:
        unlabelled = {str(at): each for at, each in enumerate(groups[""])}
        value = unlabelled | {label: each for label, each in value.items() if label}
    lines = [line.strip() for each in outside for line in each.splitlines()]
    numeric = [line for line in lines if any(map(is_number, re.split(r"[\s,;:=()]+", line)))]
    more = " and more" if len(numeric) > 1 else ""
    notes = tuple(f"skipped the text {quoted(line)}{more}" for line in numeric[:1])
    return entries_in(value, _are_numbers, partial(_entry_of, notes=notes))


def _tuple_start(text: str) -> int | None:
    """Brackets with no comma inside hold a complex number, or an accountant's negative one."""
    found = _TUPLE.match(text)
    return found.end() if found and not re.search(r"\([^(),]*\)", text) else None


def _labelled_values(text: str, outside: list[str]) -> Iterator[tuple[str, Any]]:
    """Each value with its label, which may be "". The text that is left goes to `outside`."""
    has_tensors = bool(CALL.search(text))
    takes_numbers = has_tensors or not _VALUE.search(text)
    position = 0
    for start, value, end in _values(text, has_tensors):
        before = text[position:start]
        label = _LABEL.search(_LABELLED_NUMBER.sub(";", before)[-_LONGEST_LABEL:])
        yield from _numbers_in(before, takes_numbers, outside)
        yield label[1] if label else "", value
        position = end
    yield from _numbers_in(text[position:], takes_numbers, outside)


def _values(text: str, has_tensors: bool) -> Iterator[tuple[int, Any, int]]:
    position = count = 0
    if (start := _tuple_start(text)) is not None and not has_tensors:
        value, position = read_repr(text, start)
        yield start, value, position
    while found := _VALUE.search(text, position):
        limits.check_keys(count := count + 1)
        start = found.start()
        aside = has_tensors and not CALL.match(text, start) and _ASIDE.match(text, start)
        try:
            value, position = read_repr(text, start)
        except InputError:
            if not aside:
                raise
            position = aside.end()
            continue
        # A module's own printout, such as Linear(in_features=3), is a title.
        if not (aside and isinstance(value, dict) and not holds_a_tensor(value)):
            yield start, value, position


def _numbers_in(text: str, takes_numbers: bool, outside: list[str]) -> Iterator[tuple[str, bytes]]:
    """Beside a bare list, a line of numbers is more likely the remains of a table or a list."""
    if "..." in text.split() and not takes_numbers:
        raise InputError(SHORTENED)
    for line in text.splitlines(keepends=True):
        if (words := re.findall(r"[^\s,;]+", line)) and all(map(is_number, words)):
            if not takes_numbers:
                raise InputError(f"{quoted(line.strip())} lies outside the printout's brackets")
            yield from (("", word.encode()) for word in words)
            continue
        yield from (
            (x[1], x[2].encode()) for x in _LABELLED_NUMBER.finditer(line) if is_number(x[2])
        )
        outside.append(_LABELLED_NUMBER.sub(lambda x: "" if is_number(x[2]) else x[0], line))


def _check_brackets(outside: str) -> None:
    """Labels may surround the values, but not the remains of a list or a dict that held them."""
    # A lone ")" is no such sign, as it also numbers the items of a list in prose.
    is_open = outside.count("(") > outside.count(")")
    if is_open or outside.count("[") != outside.count("]") or "{" in outside or "}" in outside:
        raise InputError(CUT_SHORT)


def _are_numbers(items: list[Any]) -> bool:
    return all(isinstance(x, bytes) or (isinstance(x, Printed) and not x.shape) for x in items)


def _entry_of(leaf: object, notes: tuple[str, ...]) -> Entry | None:
    if isinstance(leaf, Printed):
        return Entry(leaf.shape, lambda: replace(leaf.load(), notes=notes))
    shape, items = rectangle_of(leaf)
    if not _are_numbers(items):
        return None
    return Entry(shape, lambda: replace(_stacked(flattened(leaf, shape), shape), notes=notes))


def _stacked(items: list[bytes | Printed], shape: tuple[int, ...]) -> Side:
    """A list of plain numbers and tensors of one value, as one tensor."""
    tokens = [x.decode() if isinstance(x, bytes) else x.tokens[0] for x in items]
    dtypes = {None if isinstance(x, bytes) else x.dtype for x in items}
    dtype = next(iter(dtypes)) if len(dtypes) == 1 else None
    side = Printed(tokens, shape, dtype=dtype).load()
    if dtypes <= {None} or side.is_complex or side.print_error is None:
        return side
    # Each tensor chose its own notation, so the digits of 1.2346e-05 say nothing of 0.1235's.
    plain = ["0" if "e" in x else x for x in tokens]
    fixed = Printed(plain, shape, dtype=dtype).load().print_error
    if fixed is None:
        return side
    is_fixed = np.reshape(["e" not in x for x in tokens], shape)
    return replace(side, print_error=np.where(is_fixed, fixed, side.print_error))
