from dataclasses import replace

import pytest

from tests.steps import finish
from ulpscope.devices.catalog import open_device
from ulpscope.scenarios.environment.survey import survey
from ulpscope.scenarios.environment.view import finding
from ulpscope.scenarios.home.experiment import Params, experiment
from ulpscope.text import number


def test_where_the_sides_agree_homes_figures_show_the_miss_that_it_quotes():
    result = finish(experiment(Params(), open_device("cpu")))
    miss = abs(result.metrics["cpu"] - result.metrics["float64"])
    assert f"by up to {number(miss)}. Both sides ran on the CPU" in result.finding


def test_home_says_why_the_switch_does_nothing():
    assert "as this GPU has none" in finish(experiment(Params(), open_device("t4"))).finding


@pytest.mark.parametrize(("key", "is_guess"), [("h100", False), ("b200", True)])
@pytest.mark.parametrize("allowed", [False, True])
def test_environment_words_a_guess_as_one_under_any_flags(key, is_guess, allowed):
    device = open_device(key)
    probes = tuple(replace(each, allowed_by_default=allowed) for each in survey(device).probes)
    assert ("probably" in finding(probes, device).lower()) == is_guess
