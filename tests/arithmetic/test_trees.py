import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ulpscope.arithmetic.summation import sum_in_sequence
from ulpscope.arithmetic.trees import Tree, decode, reveal
from ulpscope.errors import InputError


def random_tree(seed, terms, widest):
    rng = np.random.default_rng(seed)
    loose, additions = list(range(terms)), []
    while len(loose) > 1:
        rng.shuffle(loose)
        width = rng.integers(2, widest + 1)
        additions.append(tuple(loose[:width]))
        loose[:width] = [terms + len(additions) - 1]
    return Tree(terms, tuple(additions))


def add_aligned(parts):
    """Add at once, losing whatever is far below the largest part, as a tensor core does."""
    parts = np.array(parts)
    return np.where(np.abs(parts) * 2.0**25 < np.abs(parts).max(0), 0, parts).sum(0)


@given(st.integers(0, 10**6), st.integers(1, 40), st.sampled_from([2, 3, 9]))
def test_any_tree_is_revealed_and_survives_as_text(seed, terms, widest):
    tree = random_tree(seed, terms, widest)
    found = reveal(lambda rows: tree.evaluate(rows.T, add_aligned)[-1], terms)
    assert found.encode() == tree.encode()
    assert decode(tree.encode(), terms) == found


@pytest.mark.parametrize("direction", [1, -1])
def test_a_long_chain_takes_few_probes_whichever_way_it_runs(direction):
    probes = []

    def chain(rows):
        probes.append(len(rows))
        return sum_in_sequence(rows.T[::direction])

    assert reveal(chain, 1500).depth == 1499
    assert sum(probes) < 3 * 1500


def test_a_sum_with_no_fixed_order_has_no_tree():
    rng = np.random.default_rng(0)
    assert reveal(lambda rows: sum_in_sequence(rng.permuted(rows, axis=1).T), 32) is None
    assert reveal(lambda rows: np.full(len(rows), np.nan), 32) is None


@pytest.mark.parametrize(
    "text", ["", "0 1 +", "0 1 2 +", "0 0 + 1 +", "0 1 + 2 + +", "0 1 3 +3", "x"]
)
def test_damaged_text_is_refused(text):
    with pytest.raises(InputError, match="damaged"):
        decode(text, 3)
