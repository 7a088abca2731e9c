"""Twenty visitors with mixed flags, one of them training. The load benchmark sends the same."""

from itertools import cycle, islice

from ulpscope.registry import load_scenario

VISITORS = 20
_QUICK = (
    ("batch-size", {"conv_tf32": True}),
    ("batch-size", {"conv_tf32": False}),
    ("linear-vs-conv", {"conv_tf32": True, "matmul_tf32": False}),
    ("linear-vs-conv", {"conv_tf32": False, "matmul_tf32": True}),
    ("linear-vs-conv", {"conv_tf32": False, "matmul_tf32": False}),
    ("linear-vs-conv", {"conv_tf32": True, "matmul_tf32": True}),
    ("tf32", {}),
    ("fuzzed-conv", {"trials": 40, "conv_tf32": True, "min_channels": 8, "max_channels": 64}),
    ("fuzzed-conv", {"trials": 40, "conv_tf32": False, "min_channels": 8, "max_channels": 64}),
    ("mantissa", {}),
)


def requests(round_number, epochs):
    """Each visitor's scenario and parameters. The seeds are all new, so nothing is cached."""
    asked = [("training-drift", {"twin": "tf32", "epochs": epochs})]
    asked += islice(cycle(_QUICK), VISITORS - 1)
    for seed, (name, values) in enumerate(asked, 1000 + round_number * VISITORS):
        scenario = load_scenario(name)
        yield scenario, scenario.params(**values, seed=seed)
