"""A small scenario with one parameter of each kind, for testing what all scenarios share."""

import math
from dataclasses import dataclass

import pandas as pd

from ulpscope.errors import InputError
from ulpscope.lab.parameters import choice, integer, random_seed, real, switch, text
from ulpscope.lab.scenario import Fix, Preset, Result, Scenario
from ulpscope.steps import Progress
from ulpscope.traces.provenance import Provenance, Source


@dataclass(frozen=True)
class Params:
    size: int = integer(4, 1, 10**6, "Size", "How many.", stops=(1, 4, 16, 10**6))
    window: int = integer(2, 1, 8, "Window", "At most the size.")
    scale: float = real(1, -10, 10, "Scale", "How large.")
    fast: bool = switch(True, "Fast", "Cuts corners.")
    shape: str = choice("flat", {"flat": "Flat", "steep": "Steep"}, "Shape", "Which slope.")
    note: str = text("hello", "Note", "Anything.")
    seed: int = random_seed()


def experiment(params, device):
    yield Progress(0, "Counting")
    if params.note == "fail":
        raise MemoryError
    return Result(
        f"{params.note}: {params.size * params.scale}",
        Provenance(Source.MEASURED, device.name),
        {"total": params.size * params.scale, "lost": math.nan, "absent": None},
        {"points": pd.DataFrame({"x": [1, 2], "y": [1.2e-7, -math.inf], "note": params.note})},
        explanation=("It adds up.",),
        notes=(params.note,),
    )


def check(params):
    if params.window > params.size:
        raise InputError("window must be at most size")


TOY = Scenario(
    "toy",
    "Does it add up?",
    Params,
    experiment,
    presets=(
        Preset("usual", "Usual", {}, "It does.", bool),
        Preset("large", "Large", {"size": 16, "shape": "steep"}, "It still does.", bool),
    ),
    fix=Fix({"fast": False}, "fast = False", "It is slower."),
    check=check,
    work=lambda params: params.size**2 * params.window,
    script=lambda params: f"print({params.size})",
)
