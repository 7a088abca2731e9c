"""Replaying a revealed tree on other numbers. Getting every bit right is what proves the tree."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from ulpscope.arithmetic.architectures import TensorCore
from ulpscope.arithmetic.formats import Floats, Rounding, round_to
from ulpscope.arithmetic.reference import fused_multiply_add, trace_step
from ulpscope.arithmetic.trees import Tree

Factors = list[tuple[float, float]]


@dataclass(frozen=True)
class Unit:
    """Hardware that adds products to a total. A tree shows the order, but not which unit ran."""

    description: str
    prepare: Callable[[Floats], Floats]
    accumulate: Callable[[Factors, float], float]


def replay_sums(tree: Tree, rows: Floats) -> Floats:
    """Each row added in float32 in the tree's order."""
    columns: list[Floats] = list(rows.T)
    return tree.evaluate(columns, lambda parts: reduce(np.add, parts))[-1]


def replay_dot(tree: Tree, a: Floats, b: Floats, unit: Unit) -> float:
    """The dot product, where term i is `a[i] * b[i]`. Partial totals are joined in float32."""
    factors = list(zip(unit.prepare(a).tolist(), unit.prepare(b).tolist(), strict=True))
    totals: dict[int, float] = {}
    for number, children in enumerate(tree.additions, tree.terms):
        total = 0.0
        for child in children:
            if child >= tree.terms:
                total = _to_float32(total + totals[child])
        products = [factors[child] for child in children if child < tree.terms]
        totals[number] = unit.accumulate(products, total) if products else total
    return totals[max(totals)]


def candidate_units(tree: Tree, core: TensorCore | None) -> list[Unit]:
    """The units that could have run a float32 matmul's tree, given the device's TF32 core."""
    if core and tree.widest > 2:
        roundings: tuple[Rounding, ...] = ("even", "away")
        to_tf32 = [partial(round_to, format=core.format, rounding=each) for each in roundings]
        return [Unit("TF32 tensor-core steps", each, partial(_step, core)) for each in to_tf32]
    return [
        Unit("fused multiply-adds", np.asarray, _fused),
        Unit("separate multiplies and adds", np.asarray, _unfused),
    ]


def _fused(products: Factors, total: float) -> float:
    for a, b in products:
        total = fused_multiply_add(a, b, total)
    return total


def _unfused(products: Factors, total: float) -> float:
    for a, b in products:
        total = _to_float32(total + _to_float32(a * b))
    return total


def _step(core: TensorCore, products: Factors, total: float) -> float:
    return trace_step([a for a, _ in products], [b for _, b in products], total, core).result


def _to_float32(value: float) -> float:
    return float(np.float32(value))
