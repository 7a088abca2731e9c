"""A tree as a table, laid out to be drawn with its terms on top and its result at the bottom."""

from collections.abc import Sequence
from statistics import fmean

import pandas as pd

from ulpscope.arithmetic.summation import Numbers, error_of_sum
from ulpscope.arithmetic.trees import Tree
from ulpscope.lab.typed_numbers import shortest


def tree_table(tree: Tree) -> pd.DataFrame:
    """A row for each term and addition: node, is_term, x, level, parent_x and parent_level."""
    # Placing the terms as a walk of the tree meets them keeps its lines from crossing.
    walk: Sequence[int] = tree.evaluate(
        ([term] for term in range(tree.terms)),
        lambda parts: [term for part in parts for term in part],
    )[-1]
    place = {term: float(x) for x, term in enumerate(walk)}
    xs = tree.evaluate((place[term] for term in range(tree.terms)), fmean)
    levels = tree.evaluate([0] * tree.terms, lambda below: 1 + max(below))
    nodes = range(len(xs))
    parent = {c: n for n, children in enumerate(tree.additions, tree.terms) for c in children}
    parents = [parent.get(node, node) for node in nodes]
    return pd.DataFrame(
        {
            "node": nodes,
            "is_term": [node < tree.terms for node in nodes],
            "x": xs,
            "level": levels,
            "parent_x": [xs[each] for each in parents],
            "parent_level": [levels[each] for each in parents],
        }
    )


def worked_table(tree: Tree, terms: Numbers) -> pd.DataFrame:
    """`tree_table` of a binary tree, with each node's value, its text and its own rounding."""
    values = tree.evaluate(terms, lambda pair: pair[0] + pair[1])
    roundings = [
        error_of_sum(float(total), [float(values[child]) for child in children])
        for total, children in zip(values[tree.terms :], tree.additions, strict=True)
    ]
    return tree_table(tree).assign(
        value=[float(value) for value in values],
        text=[shortest(value) for value in values],
        rounding=[0.0] * tree.terms + roundings,
    )
