"""The real order in which a device adds, revealed from outside and then proved by replay."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.nn import functional

from ulpscope.arithmetic.architectures import TensorCore, find_core
from ulpscope.arithmetic.formats import TF32, Floats
from ulpscope.arithmetic.plans import Plan, Split
from ulpscope.arithmetic.trees import Tree, decode, reveal
from ulpscope.lab import Device, Flags, Labelled
from ulpscope.ops.dot.geometry import Linear
from ulpscope.storage import Count

# The matmul is SIDE × length × SIDE. Its shape chooses the kernel, so every probe keeps to it.
SIDE = 64
SUM_TRIALS = 256

# A tree shows the order of adding, but not which unit added. As a plan, a unit adds one node's
# products to the total so far, which it takes as its bias.
_FUSED = Plan(channels=1, bias="first")
_UNFUSED = Plan(channels=1, splits=(Split(1),), bias="slice")


@dataclass(frozen=True)
class Revealed:
    tree: Tree | None  # None if the probes fit no fixed tree
    unit: str  # what each node is
    matched: int  # random sums that the replay got right in every bit
    trials: int

    @property
    def proved(self) -> bool:
        return self.matched == self.trials


@dataclass(frozen=True)
class _StoredTree:
    tree: str | None
    matched: Count


def reveal_sum(device: Device, length: int) -> Labelled[Revealed]:
    """The tree of `torch.sum`. An emulated GPU's comes from its recording, if that holds it."""

    def each_alone(matrix: torch.Tensor) -> torch.Tensor:
        return torch.stack([row.sum() for row in matrix])

    def row_sums(rows: Floats) -> Floats:
        return device.run(each_alone, torch.from_numpy(rows)).value.numpy()

    def measure() -> _StoredTree:
        tree = reveal(row_sums, length)
        if tree is None:
            return _StoredTree(None, 0)
        rows = _fresh_numbers(SUM_TRIALS, length)
        replayed = replay(tree, rows, np.ones(length, np.float32), _FUSED)
        return _StoredTree(tree.encode(), int(np.count_nonzero(replayed == row_sums(rows))))

    seen = device.observe(f"reduction-order/sum-tree/{length}", _StoredTree, measure)
    seen = seen or Labelled(measure(), device.run(torch.sum, torch.ones(length)).provenance)
    tree = None if seen.value.tree is None else decode(seen.value.tree, length)
    found = Revealed(tree, "float32 additions", seen.value.matched, SUM_TRIALS)
    return Labelled(found, seen.provenance)


def reveal_matmul(
    device: Device, length: int, tf32: bool, pause: Callable[[], None] = lambda: None
) -> Labelled[Revealed]:
    """The tree of the dot products in a matmul's first column of outputs."""

    def first_column(left: Floats, right: Floats) -> Labelled[Floats]:
        pause()
        operands = torch.from_numpy(left), torch.from_numpy(right)
        output = device.run(functional.linear, *operands, flags=Flags(matmul_tf32=tf32))
        return Labelled(output.value[:, 0].numpy(), output.provenance)

    def row_sums(rows: Floats) -> Floats:
        ones = np.ones((SIDE, length), np.float32)
        blocks = np.pad(rows, ((0, -len(rows) % SIDE), (0, 0))).reshape(-1, SIDE, length)
        return np.concatenate([first_column(block, ones).value for block in blocks])[: len(rows)]

    left, right = np.split(_fresh_numbers(2 * SIDE, length), 2)
    wanted = first_column(left, right)
    tree = reveal(row_sums, length)
    best = Revealed(tree, "unknown operations", 0, SIDE)
    if tree is None:
        return Labelled(best, wanted.provenance)
    for name, unit in candidate_units(tree, find_core(device.architecture or "", TF32)):
        matched = int(np.count_nonzero(replay(tree, left, right[0], unit) == wanted.value))
        if matched == SIDE:
            return Labelled(Revealed(tree, name, matched, SIDE), wanted.provenance)
        best = replace(best, matched=max(matched, best.matched))
    return Labelled(best, wanted.provenance)


def candidate_units(tree: Tree, core: TensorCore | None) -> list[tuple[str, Plan]]:
    """The units that could have run a float32 matmul's tree, given the device's TF32 core."""
    if core and tree.widest > 2:
        name, steps = "TF32 tensor-core steps", replace(_FUSED, core=core)
        return [(name, steps), (name, replace(steps, rounding="away"))]
    return [("fused multiply-adds", _FUSED), ("separate multiplies and adds", _UNFUSED)]


def replay(tree: Tree, rows: Floats, weights: Floats, unit: Plan) -> Floats:
    """Each row's dot product with `weights`, in the tree's order. Subtotals join in float32."""
    totals: dict[int, Floats] = {}
    for number, children in enumerate(tree.additions, tree.terms):
        subtotals = (totals[child] for child in children if child >= tree.terms)
        totals[number] = sum(subtotals, np.zeros((len(rows), 1), np.float32))
        if terms := [child for child in children if child < tree.terms]:
            a, b, plan = rows[:, terms], weights[None, terms], replace(unit, channels=len(terms))
            totals[number] = Linear.of(a.shape, b.shape).replay(plan, a, b, totals[number])
    return totals[max(totals)][:, 0]


def _fresh_numbers(rows: int, length: int) -> Floats:
    """Mixed signs and sizes, so that nearly every addition rounds and another order would show."""
    generator = np.random.default_rng(length)
    sizes = 2.0 ** generator.integers(-2, 3, (rows, length))
    return (generator.standard_normal((rows, length)) * sizes).astype(np.float32)
