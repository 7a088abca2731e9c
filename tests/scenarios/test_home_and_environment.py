from dataclasses import replace

import pytest

from ulpscope.devices.catalog import open_device
from ulpscope.errors import InputError
from ulpscope.scenarios.environment.survey import survey
from ulpscope.scenarios.environment.view import finding
from ulpscope.scenarios.home.experiment import SCENARIO, Params, _answers, experiment
from ulpscope.steps import finish


def test_home_says_that_it_has_no_presets():
    with pytest.raises(InputError, match="'tf32' is unknown: this page has no presets"):
        SCENARIO.params("tf32")


def test_where_the_sides_agree_home_says_so():
    assert "Both sides ran on the CPU" in finish(experiment(Params(), open_device("cpu"))).finding


@pytest.mark.parametrize("seed", range(3))
def test_home_marks_more_wrong_digits_with_tf32_than_without(seed):
    on, off = (
        finish(experiment(Params(allowed, seed), open_device("h100"))).tables["answers"]
        for allowed in (True, False)
    )
    assert on["digits"][2] < min(off["digits"]) <= on["digits"][0] == 9


@pytest.mark.parametrize(
    ("value", "exact", "right"),
    [(12.3459, 12.3412, "12.34"), (1.99998, 2.00001, "1.999"), (-0.0123, -0.0129, "−0.012")],
)
def test_the_digits_called_right_survive_a_carry(value, exact, right):
    _, row = _answers({"Exact": exact, "GPU": value}, exact).itertuples()
    assert row.text[: row.right] == right


def test_home_says_why_the_switch_does_nothing():
    assert "as this GPU has none" in finish(experiment(Params(), open_device("t4"))).finding


@pytest.mark.parametrize(("key", "is_guess"), [("h100", False), ("b200", True)])
@pytest.mark.parametrize("allowed", [False, True])
def test_environment_words_a_guess_as_one_under_any_flags(key, is_guess, allowed):
    device = open_device(key)
    probes = tuple(replace(each, allowed_by_default=allowed) for each in survey(device).probes)
    assert ("probably" in finding(probes, device).lower()) == is_guess
