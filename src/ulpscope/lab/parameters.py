"""A parameter is declared once. Its control, URL key, `--set` name and checks follow from that.

A scenario's parameters are the fields of a frozen dataclass:

    @dataclass(frozen=True)
    class Params:
        batch: int = integer(4, 1, 256, "Batch size", "Samples that go through together.")
"""

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from ulpscope.errors import InputError

P = TypeVar("P")
Value = bool | int | float | str

_SWITCH_WORDS = {"true": True, "1": True, "on": True, "false": False, "0": False, "off": False}
_MENTION = re.compile(r"\{(\w+)(?::([\w-]+))?\}")


class ParameterError(InputError):
    """Parameters that can't run. The message mentions each as {name}, or an option as {name:value}.

    A command prints their names, and a page the labels of their controls.
    """

    def __init__(self, template: str, typed: str | None = None) -> None:
        """`typed` is the user's text that was refused."""
        self._template = template
        self._ending = "" if typed is None else f", not {typed[:40]!r}"
        super().__init__(_MENTION.sub(lambda found: found[2] or found[1], template) + self._ending)

    def with_labels(self, declared: Mapping[str, "Parameter"]) -> str:
        def label(found: re.Match[str]) -> str:
            parameter = declared[found[1]]
            return parameter.options[found[2]] if found[2] else f"“{parameter.label}”"

        return _MENTION.sub(label, self._template) + self._ending


@dataclass(frozen=True)
class Parameter:
    default: Value  # its type is the parameter's type
    label: str
    help: str
    low: float = 0  # for text, the least and greatest length
    high: float = 0
    options: Mapping[Any, str] = field(default_factory=dict)  # stable value: label
    stops: tuple[float, ...] = ()  # where a slider rests; any value in range is valid
    picks_scenario: bool = False  # each of its values has parameters of its own

    @property
    def is_number(self) -> bool:
        return not isinstance(self.default, bool | str)

    def parse(self, name: str, given: Value) -> Value:
        """The checked value of `given`, which may be text from a link or the command line."""
        text = str(given).strip()
        if isinstance(self.default, bool):
            if text.lower() in _SWITCH_WORDS:
                return _SWITCH_WORDS[text.lower()]
            expected = "true or false"
        elif self.options:
            by_text: dict[str, Value] = {str(each).strip(): each for each in self.options}
            if text in by_text:
                return by_text[text]
            expected = f"one of {', '.join(by_text)}"
        elif isinstance(self.default, str):
            if self.low <= len(text) <= self.high:
                return text
            expected = f"{self.low} to {self.high} characters long"
        else:
            try:
                number = type(self.default)(without_grouping(text))
            except ValueError:
                pass
            else:
                if self.low <= number <= self.high:
                    return number
            kind = "a whole number" if isinstance(self.default, int) else "a number"
            expected = f"{kind} from {self.low} to {self.high}"
        raise ParameterError(f"{{{name}}} must be {expected}", typed=text)


def without_grouping(text: str) -> str:
    """100,000,000 as pages print it, with its commas taken out. 1,5 and 0,125 keep theirs."""
    grouped = r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?![\d,])"
    return re.sub(grouped, lambda found: found[0].replace(",", ""), text)


def declare(parameter: Parameter) -> Any:
    return field(default=parameter.default, metadata={"parameter": parameter})


def integer(
    default: int, low: int, high: int, label: str, help: str, stops: tuple[int, ...] = ()
) -> Any:
    return declare(Parameter(default, label, help, low, high, stops=stops))


def real(
    default: float, low: float, high: float, label: str, help: str, stops: tuple[float, ...] = ()
) -> Any:
    return declare(Parameter(float(default), label, help, low, high, stops=stops))


def switch(default: bool, label: str, help: str) -> Any:
    return declare(Parameter(default, label, help))


def choice(default: str, options: Mapping[str, str], label: str, help: str) -> Any:
    return declare(Parameter(default, label, help, options=options))


def text(default: str, label: str, help: str, longest: int = 64) -> Any:
    return declare(Parameter(default, label, help, 1, longest))


def random_seed() -> Any:
    return integer(0, 0, 2**32 - 1, "Seed", "Picks the random numbers.")


def parameters_of(params_type: Any) -> dict[str, Parameter]:
    return {each.name: each.metadata["parameter"] for each in dataclasses.fields(params_type)}


def values_of(params: Any) -> dict[str, Value]:
    return {each.name: getattr(params, each.name) for each in dataclasses.fields(params)}


def build(params_type: type[P], values: Mapping[str, Value]) -> P:
    """Checked parameters. Those that `values` leaves out take their defaults."""
    declared = parameters_of(params_type)
    for name in values:
        if name not in declared:
            raise InputError(f"unknown parameter {name[:40]!r}: choose from {', '.join(declared)}")
    return params_type(**{name: declared[name].parse(name, values[name]) for name in values})
