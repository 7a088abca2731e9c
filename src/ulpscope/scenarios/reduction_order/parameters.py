"""The lesson's parameters. Each topic reads only some of them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ulpscope.lab.parameters import choice, integer, random_seed, real, switch, text

TOPICS = {
    "three": "Three numbers",
    "tree": "One sum, drawn",
    "many": "Many numbers, shuffled",
    "stall": "A total that stalls",
    "real": "This device's real order",
}
ORDERS = {
    "sequence": "One by one",
    "pairwise": "In pairs",
    "lanes": "Into several totals",
    "slices": "In chunks",
    "compensated": "With corrections",
}
DATA = {"positive": "Between 0 and 1", "signed": "Mixed signs", "wide": "Mixed signs and sizes"}
OPERATIONS = {"sum": "torch.sum", "matmul": "A matmul's dot product"}
# A recording holds the trees of these lengths.
LENGTHS = ("16", "32", "64", "128", "256")

_ANY_NUMBER = "A decimal, a fraction such as 1/3, or a power such as 2^24."


@dataclass(frozen=True)
class Params:
    topic: str = choice("three", TOPICS, "Topic", "Which part of the lesson to show.")
    a: str = text("1e8", "a", _ANY_NUMBER)
    b: str = text("-1e8", "b", _ANY_NUMBER)
    c: str = text("1", "c", _ANY_NUMBER)
    order: str = choice("sequence", ORDERS, "Add them", "How the additions are grouped.")
    terms: int = integer(12, 2, 16, "Numbers", "How many numbers the drawn sum has.")
    count: int = integer(
        4096, 2, 65_536, "Numbers", "How many to add.", stops=(16, 256, 1024, 4096, 16_384, 65_536)
    )
    data: str = choice("positive", DATA, "Kind of numbers", "What the random numbers are like.")
    lanes: int = integer(
        4, 1, 256, "Totals", "They take the numbers in turn.", stops=(1, 2, 4, 8, 32, 256)
    )
    slices: int = integer(
        3, 1, 256, "Chunks", "Each is summed on its own.", stops=(1, 2, 3, 4, 8, 32, 256)
    )
    shuffles: int = integer(
        50, 2, 100, "Shuffles", "How many arrangements are summed.", stops=(2, 10, 25, 50, 100)
    )
    addend: float = real(
        1,
        0.001,
        1000,
        "Number added",
        "Added again and again.",
        stops=(0.001, 0.1, 0.48, 1, 3, 255),
    )
    millions: int = integer(30, 1, 100, "Millions of additions", "How long the sum is.")
    operation: str = choice("sum", OPERATIONS, "Operation", "Whose order to reveal.")
    length: str = choice("32", {each: each for each in LENGTHS}, "Numbers", "The sum's length.")
    matmul_tf32: bool = switch(False, "Allow TF32", "A faster GPU mode that shortens the inputs.")
    float64: bool = switch(False, "Add in float64", "Keep about 16 digits, not 7.")
    seed: int = random_seed()


def precision(params: Params) -> type[np.floating[Any]]:
    return np.float64 if params.float64 else np.float32
