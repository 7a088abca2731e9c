"""Every family of random calls, by name."""

from tests.ops import cases, training_cases

FAMILIES = cases.FAMILIES | training_cases.FAMILIES


def case(family, seed):
    draws = cases.Draws(seed)
    made = FAMILIES[family](draws)
    return made._replace(text=f"{family} {seed} {draws.dtype}: {made.text}")
