"""Every scenario, by name. Each is imported when it is first needed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ulpscope.errors import InputError

if TYPE_CHECKING:
    from ulpscope.scenarios.base import Scenario

# The menu, as section: {name: title}.
SECTIONS = {
    "Scenarios": {
        "batch-size": "Batch size",
        "fuzzed-conv": "Fuzzed conv",
        "linear-vs-conv": "Linear vs 1×1 conv",
        "tf32": "TF32 on and off",
        "training-drift": "Training drift",
        "layer-placement": "One layer on the GPU",
    },
    "Lessons": {
        "reduction-order": "Reduction order",
        "mantissa": "TF32 mantissa loss",
        "other-causes": "Other causes",
    },
}
TITLES = {name: title for section in SECTIONS.values() for name, title in section.items()}
NAMES = tuple(TITLES)


def module_name(name: str) -> str:
    """The name of a scenario's modules and of its page, which is also its URL."""
    return name.replace("-", "_")


def load_scenario(name: str) -> "Scenario[Any]":
    if name not in TITLES:
        raise InputError(f"scenario must be one of {', '.join(NAMES)}, not {name[:40]!r}")
    scenario: Scenario[Any] = import_module(f"ulpscope.scenarios.{module_name(name)}").SCENARIO
    return scenario
