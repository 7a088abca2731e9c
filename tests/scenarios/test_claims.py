"""A seeded sweep of each scenario's parameters, devices and fix, checking what its words claim.

Set ULPSCOPE_SWEEP to a number of draws for a longer one.
"""

import json
import os
import random
import re
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from tests.scenarios.claims import CLAIMS, Run
from ulpscope import InputError
from ulpscope.devices.catalog import open_device
from ulpscope.lab.exports import summary, with_tables
from ulpscope.lab.parameters import parameters_of
from ulpscope.lab.scripts import script_of
from ulpscope.registry import load_scenario
from ulpscope.steps import finish
from ulpscope.storage import to_json

DRAWS = int(os.environ.get("ULPSCOPE_SWEEP", "12"))
DEVICES = ("h100", "h100", "a100", "v100", "cpu")
NUMBERS = ("0.1", "-1e-40", "1e-6", "65519", "1e8", "-1e8", "1", "0.3", "-0", "500")

# Small values for the numbers. A choice or a switch is drawn from all that it has.
VALUES = {
    "batch-size": {
        **{"batch": (1, 2, 4, 32), "size": (3, 8), "in_channels": (1, 12, 64), "stride": (1, 2)},
        **{"out_channels": (1, 2, 8), "depth": (1, 9), "kernel": (1, 3), "rows": (1, 5)},
    },
    "tf32": {
        **{"m": (1, 2, 32), "k": (1, 64, 512), "n": (1, 32), "channels": (1, 16)},
        **{"out_channels": (1, 16), "size": (3, 8)},
    },
    "linear-vs-conv": {"batch": (1, 2, 16, 128), "channels": (8, 512), "hidden": (4, 64)},
    "fuzzed-conv": {
        **{"trials": (1, 8), "min_channels": (1, 3, 32), "max_channels": (5, 64)},
        **{"atol": (1e-6, 1e-3, 10), "first_trial": (0, 50)},
    },
    "training-drift": {"epochs": (1, 4), "width": (4, 8), "depth": (1,), "points": (20,)},
    "layer-placement": {},
    "reduction-order": {
        **dict.fromkeys("abc", NUMBERS),
        **{"terms": (2, 12), "count": (2, 256), "shuffles": (2, 10), "length": ("16",)},
        **{"millions": (1, 2), "addend": (0.1, 1)},
    },
    "mantissa": {"number": (*NUMBERS, "inf", "nan"), "total": (0, 100), "spread": (0, 8)},
    "other-causes": {
        "divisor": (1, 13, 256),
        "runs": (2, 20),
        "batch": (2, 5),
        "dropout": (0, 0.5),
    },
    "noise-floor": {
        **{"terms": (2, 128), "offset": (0, 30, 3000), "condition": (1, 100, 10_000)},
        **{"rate": (0.6, 0.97), "learning_rate": (0.0001, 0.1), "bug": (0.0001, 0.1, 10)},
    },
}

# Settings whose words were once false, or that chance would seldom draw. All are on the H100.
ALWAYS = {
    "batch-size": [{}, {"size": 32, "batch": 2}, {"in_channels": 64, "size": 8}],
    "tf32": [
        {"n": 1},
        {"m": 1},
        {"m": 8, "n": 1},
        {"distribution": "large"},
        {"distribution": "integers"},
        {"distribution": "positive"},
        {},
    ],
    "linear-vs-conv": [
        *({"matmul_tf32": True, "batch": batch} for batch in (1, 64, 128)),
        *({"conv_tf32": False, "matmul_tf32": allowed} for allowed in (False, True)),
        {},
    ],
    "fuzzed-conv": [
        {"trials": 12},
        {"trials": 12, "atol": 1e-9},
        {"trials": 12, "atol": 1},
        {"trials": 12, "atol": 1e-9, "conv_tf32": False},
        {"trials": 3, "min_channels": 3, "max_channels": 5, "atol": 10},
    ],
    "training-drift": [
        {"twin": "tf32"},
        {"twin": "nothing"},
        {},
        {"twin": "tf32", "epochs": 1, "width": 16, "depth": 1, "points": 20},
        # This seed nudges so small a weight that the first update rounds the nudge away.
        {"twin": "one-ulp", "epochs": 4, "width": 4, "depth": 1, "points": 20, "seed": 19},
    ],
    "layer-placement": [{}, {"conv1": "cpu"}, {"leave_out_transfers": True}],
    "reduction-order": [
        {},
        {"float64": True},
        {"topic": "stall", "millions": 17},
        {"topic": "tree", "float64": True},
        {"topic": "many", "count": 256},
        {"topic": "real", "length": "16"},
    ],
    "mantissa": [
        *({"number": number, "format": "fp16"} for number in ("-1e-40", "1e-6", "1e8", "1")),
        *({"topic": "step", "gpu": gpu} for gpu in ("h100", "b200")),
    ],
    "other-causes": [
        *(
            {"cause": cause, "fixed": fixed}
            for cause in ("planted-bug", "near-tie", "batch", "division", "training-mode")
            for fixed in (False, True)
        ),
        {"cause": "atomics"},
        {"cause": "functions"},
    ],
    "noise-floor": [
        *({"problem": name} for name in ("matmul", "cancellation", "rollout", "updates")),
        {"problem": "cancellation", "offset": 3000},
        {"problem": "matmul", "terms": 16_384, "bug": 0.001},
    ],
}


def settings(scenario):
    """Parameters and a device. Each draw comes with its fix and without."""
    yield from ((scenario.params(**values), "h100") for values in ALWAYS[scenario.name])
    chance = random.Random(scenario.name)
    choices = {
        name: VALUES[scenario.name].get(name)
        or list(each.options)
        or ((False, True) if isinstance(each.default, bool) else (each.default,))
        for name, each in parameters_of(scenario.params_type).items()
    }
    for seed in range(DRAWS):
        values = {name: chance.choice(each) for name, each in choices.items()} | {"seed": seed}
        device = chance.choice(DEVICES)
        with suppress(InputError):
            drawn = scenario.params(**values)
            for params in dict.fromkeys((drawn, replace(drawn, **scenario.fix.values))):
                yield params, device


def assert_errors_are_the_runs(result):
    """Each figure such as 2.9e-4 in the finding is one of the run's, rounded."""
    columns = [table.select_dtypes("floating").to_numpy() for table in result.tables.values()]
    metrics = [value for value in result.metrics.values() if value is not None]
    figures = np.abs(np.concatenate([np.array(metrics, float), *(x.ravel() for x in columns)]))
    for text in re.findall(r"(?<![\d.])\d\.\de-\d+", result.finding.partition("least step")[0]):
        assert any(float(f"{each:.1e}") == float(text) for each in figures), text


def assert_sound(scenario, run):
    result = run.result
    words = " ".join((result.finding, *result.explanation, *result.notes))
    assert not re.search(r"\b(nan|None[.,])|[{}]|  ", words)
    assert_errors_are_the_runs(result)
    if "probably" in words:
        assert result.provenance.source == "estimated"
        assert any("is a guess" in note and "real GPU" in note for note in result.notes)
    if result.provenance.source == "estimated":
        assert "bit for bit" not in result.finding
    if not run.device.has_tf32:
        assert not any(used for name, used in result.metrics.items() if "used_tf32" in name)
    assert scenario.story(run.params).problem
    compile(script_of(scenario, run.params), scenario.name, "exec")
    json.loads(to_json(with_tables(summary(scenario.name, run.params, result, {}), result)))
    return words


@pytest.mark.parametrize("name", CLAIMS)
def test_every_sentence_agrees_with_its_run(name):
    scenario, unseen = load_scenario(name), set(CLAIMS[name])
    for params, key in settings(scenario):
        device = open_device(key)
        run = Run(params, device, finish(scenario.experiment(params, device)))
        print(key, params, run.result.finding, sep="\n  ")  # the last is the one that failed
        words = assert_sound(scenario, run)
        for phrase, holds in CLAIMS[name].items():
            if found := re.search(phrase, words):
                assert holds(run, *found.groups()), phrase
                unseen.discard(phrase)
    assert not unseen, "no run said this, so it was never checked"


def test_an_unrecorded_conv_reads_as_a_guess_with_its_record():
    scenario = load_scenario("batch-size")
    params = scenario.params("my-conv", size=7, in_channels=40, out_channels=24)
    result = finish(scenario.experiment(params, open_device("h100")))
    assert "probably" in result.finding
    assert re.search(r"\d% of", result.notes[0])
