"""Every scenario, found by its card.toml. The menu and `--help` read those without torch."""

import tomllib
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from ulpscope.errors import InputError

if TYPE_CHECKING:
    from ulpscope.lab.scenario import Scenario


class Symptom(msgspec.Struct, forbid_unknown_fields=True):
    """A link on the Home page, in the words of someone who has the problem."""

    words: str
    preset: str | None = None


class Card(msgspec.Struct, forbid_unknown_fields=True):
    title: str
    section: Literal["Scenarios", "Lessons"]
    position: int  # in the menu
    symptoms: tuple[Symptom, ...]


_FOUND = {
    path.parent.name.replace("_", "-"): msgspec.convert(
        tomllib.loads(path.read_text("utf-8")), Card
    )
    for path in Path(__file__).parent.glob("scenarios/*/card.toml")
}
CARDS = dict(sorted(_FOUND.items(), key=lambda item: item[1].position))
TITLES = {name: card.title for name, card in CARDS.items()}
NAMES = tuple(TITLES)


def module_name(name: str) -> str:
    """The name of a scenario's modules and of its page, which is also its URL."""
    return name.replace("-", "_")


def load_scenario(name: str, values: Mapping[str, Any] | None = None) -> "Scenario[Any]":
    """A `SCENARIO` may be a function of the parameters' values, since a model brings its own."""
    if name not in TITLES:
        raise InputError(f"scenario must be one of {', '.join(NAMES)}, not {name[:40]!r}")
    found = import_module(f"ulpscope.scenarios.{module_name(name)}").SCENARIO
    scenario: Scenario[Any] = found(values or {}) if callable(found) else found
    return scenario
