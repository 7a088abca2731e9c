"""A printed Python value, rebuilt from dicts and lists. Nothing in the text is run.

A tensor becomes a `Printed`, a plain number its digits as bytes, and anything else a string.
Python's own parser can't do this, since `grad_fn=<AddBackward0>` is not Python.
"""

import ast
import re
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from ulpscope.errors import InputError
from ulpscope.nested import leaves
from ulpscope.readers import arrays
from ulpscope.readers.arrays import NotOneArrayError, Printed
from ulpscope.readers.documents import keyed
from ulpscope.readers.limits import quoted
from ulpscope.readers.numbers import is_number

T = TypeVar("T")
_DEEPEST = 64
_SPACE = re.compile(r"\s*")
_STRING = re.compile(r"""b?(?:'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+")""")
_OBJECT = re.compile(r"<(?:[^<>]|<[^<>]*>)*+>")
_CLASS = re.compile(r"([A-Za-z_][\w.]*)\(")
_FIELD = re.compile(r"(\w+)=")
_WORD = re.compile(r"\([-+.\w]+j\)|[^\s,:(){}\[\]]+")
_NAME = re.compile(r"[A-Za-z_][\w.]*")
# These print their items as a list of pairs.
_OF_PAIRS = re.compile(r"OrderedDict|o?dict_items")
# These print one list or dict, which is all that they hold.
_WRAPPERS = re.compile(r"OrderedDict|defaultdict|Counter|deque|o?dict_values|torch\.Size")
_NO_NUMBERS = ("device", "array", "dtype")  # an array of numbers is found before these are


def read_repr(text: str, start: int) -> tuple[Any, int]:
    """The value that is printed from `start` on, and where it ends."""
    parser = _Parser(text, start)
    return parser.value(), parser.at


def holds_a_tensor(value: object) -> bool:
    return any(isinstance(x, Printed) and x.dtype for _, x in leaves(value, in_objects=False))


class _Parser:
    def __init__(self, text: str, start: int) -> None:
        self.text, self.at, self.depth = text, start, 0

    def value(self) -> Any:
        self._take(_SPACE)
        if call := arrays.CALL.match(self.text, self.at):
            printed, self.at = arrays.read_call(self.text, call)
            return printed
        if self.text.startswith("[", self.at):
            return self._list()
        if found := self._take(_STRING):
            return self._unquoted(found[0])
        if found := self._take(_OBJECT):
            return found[0]
        if found := self._take(_CLASS):
            return self._instance(found[1])
        if found := self._take(_WORD):
            return self._word(found[0])
        if self._takes("{"):
            return keyed(self._items("}", self._pair))
        if self._takes("("):
            return tuple(self._items(")", self.value))
        raise self._unexpected("a value")

    def _list(self) -> Any:
        try:
            printed, self.at = arrays.read_lists(self.text, self.at)
        except NotOneArrayError:
            self._takes("[")
            return self._items("]", self.value)
        if printed.cuts:
            return printed
        tokens = [token.encode() for token in printed.tokens]
        return np.array(tokens, object).reshape(printed.shape).tolist()

    def _word(self, word: str) -> bytes | str | None:
        if is_number(word):
            return word.encode()
        if word == "...":
            raise InputError(arrays.SHORTENED)
        if not _NAME.fullmatch(word):
            raise InputError(f"line {self._line()}: {quoted(word)} is not a number")
        return None if word == "None" else word

    def _instance(self, name: str) -> Any:
        arguments = self._items(")", lambda: (self._take(_FIELD), self.value()))
        fields = keyed([(field[1], value) for field, value in arguments if field])
        unnamed = [value for field, value in arguments if not field]
        if name in _NO_NUMBERS:
            return name
        if not unnamed:
            return fields if fields or _WRAPPERS.fullmatch(name) else name
        held = unnamed[-1]
        if _OF_PAIRS.fullmatch(name) and isinstance(held, list) and all(map(_is_pair, held)):
            return keyed([(self._key(key), value) for key, value in held])
        if _WRAPPERS.fullmatch(name) or "dtype" in fields:  # such as JAX's Array([1.], dtype=...)
            return held
        if holds_a_tensor([unnamed, fields]):
            raise InputError(
                f"line {self._line()}: {quoted(name)} prints its tensors without their names: "
                "print a dict of them"
            )
        return name

    def _pair(self) -> tuple[str, Any]:
        start = self.at
        key = self.value()
        printed = self.text[start : self.at]
        if not self._takes(":"):
            raise self._unexpected("a colon after the key")
        is_plain_tuple = isinstance(key, tuple) and not holds_a_tensor(key)
        return printed if is_plain_tuple else self._key(key), self.value()

    def _key(self, key: object) -> str:
        if isinstance(key, bytes):
            return key.decode()
        # An object's address differs from one run to the next, so it can't pair two values.
        if key is None or (isinstance(key, str) and " at 0x" not in key):
            return str(key)
        raise InputError(f"line {self._line()}: a key is not a name or a number: use string keys")

    def _items(self, closer: str, read: Callable[[], T]) -> list[T]:
        self.depth += 1
        if self.depth > _DEEPEST:
            raise InputError(f"the printout is nested deeper than the limit of {_DEEPEST}")
        items = []
        while not self._takes(closer):
            items.append(read())
            if not self._takes(",") and not self.text.startswith(closer, self.at):
                raise self._unexpected(f"a comma or {closer!r}")
        self.depth -= 1
        return items

    def _unquoted(self, string: str) -> str:
        try:
            with warnings.catch_warnings(action="ignore"):
                return str(ast.literal_eval(string))
        except (SyntaxError, ValueError):  # a typed backslash, as in a Windows path
            return string[1:-1]

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.text, self.at):
            self.at = found.end()
        return found

    def _takes(self, sign: str) -> bool:
        self._take(_SPACE)
        is_next = self.text.startswith(sign, self.at)
        self.at += is_next
        return is_next

    def _line(self) -> int:
        return arrays.line_at(self.text, self.at)

    def _unexpected(self, expected: str) -> InputError:
        if not (rest := self.text[self.at :].strip()):
            return InputError(arrays.CUT_SHORT)
        found = quoted(rest.partition("\n")[0])
        return InputError(
            f"line {self._line()}: expected {expected}, but found {found}: copy the whole "
            "printout, or save the value with torch.save"
        )


def _is_pair(item: object) -> bool:
    return isinstance(item, tuple) and len(item) == 2
