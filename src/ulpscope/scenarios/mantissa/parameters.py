"""The lesson's parameters. Each topic reads only some of them."""

from dataclasses import dataclass

from ulpscope.arithmetic.architectures import GPUS
from ulpscope.arithmetic.formats import FORMATS, FP8_FORMATS
from ulpscope.lab.parameters import choice, integer, random_seed, text

ALL_FORMATS = FORMATS | FP8_FORMATS
TOPICS = {"number": "One number", "step": "One tensor-core step"}
ROUNDINGS = {"even": "To the nearest", "away": "Nearest, halves away from 0", "truncate": "Cut off"}


@dataclass(frozen=True)
class Params:
    topic: str = choice("number", TOPICS, "Topic", "Which part of the lesson to show.")
    number: str = text(
        "0.1", "Number", "Such as 0.1, 1e-8, 1/3, 2^24, pi, inf, or float32 bits like 0x3dcccccd."
    )
    format: str = choice(
        "tf32",
        {name: each.label for name, each in FORMATS.items()}
        | {name: f"FP8 {each.label}" for name, each in FP8_FORMATS.items()}
        | {"fp32": "float32"},
        "Format",
        "The format that the inputs are rounded to.",
    )
    rounding: str = choice(
        "even",
        ROUNDINGS,
        "Rounding",
        "How float32 is shortened. “To the nearest” sends a half to the even neighbour.",
    )
    gpu: str = choice(
        "h100", {gpu: gpu.upper() for gpu in GPUS}, "GPU", "Whose tensor core to model."
    )
    total: int = integer(
        100, 0, 256, "Total so far", "What earlier steps added up to.", stops=(0, 1, 10, 100, 256)
    )
    spread: int = integer(
        3, 0, 8, "Spread of sizes", "Each input is shrunk by up to this many powers of two."
    )
    seed: int = random_seed()
