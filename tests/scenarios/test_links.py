import dataclasses
from pathlib import Path
from urllib.parse import parse_qsl, urlencode, urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.toy import TOY, Params
from ulpscope.errors import InputError
from ulpscope.lab.links import PAGE_KEYS, read_link, write_link
from ulpscope.lab.parameters import integer, parameters_of, values_of
from ulpscope.lab.running import check_size, experiment_job
from ulpscope.registry import NAMES, load_scenario
from ulpscope.service.settings import Settings

OLD_LINKS = (Path(__file__).parents[1] / "data/links_v1.txt").read_text().split()


@given(st.floats(-10, 10), st.booleans(), st.text(min_size=1, max_size=64).filter(str.strip))
def test_a_link_gives_back_the_very_same_parameters(scale, fast, note):
    params = TOY.params(scale=scale, fast=fast, note=note)
    found, problems = read_link(TOY, dict(parse_qsl(urlencode(write_link(params)))))
    assert (repr(found), problems) == (repr(params), [])


def test_a_link_outlives_a_new_default():
    @dataclasses.dataclass(frozen=True)
    class Later(Params):
        window: int = integer(3, 1, 8, "A new label", "")

    later = dataclasses.replace(TOY, params_type=Later)
    assert read_link(later, write_link(TOY.params()))[0].window == 2


def test_bad_parts_are_reported_and_the_rest_is_kept():
    query = {"v": "9", "preset": "large", "size": "-1", "window": "3", "scale": "nan", "sise": "1"}
    params, problems = read_link(TOY, query)
    assert params == TOY.params("large", window=3)
    assert problems == [
        "In the link, scale must be a number from -10 to 10, not 'nan'. Using 1.0 instead.",
        "In the link, size must be a whole number from 1 to 1000000, not '-1'. Using 16 instead.",
        "This link is from another version of ulpscope, so its result may differ.",
        "This page has no parameter 'sise', so it is ignored.",
    ]


@given(st.dictionaries(st.sampled_from([*parameters_of(Params), *PAGE_KEYS]), st.text()))
def test_any_query_gives_values_in_range(query):
    params, _ = read_link(TOY, query)
    assert read_link(TOY, write_link(params)) == (params, [])


@pytest.mark.parametrize("name", NAMES)
def test_every_preset_fits_in_a_link_and_in_the_size_limit(name):
    scenario = load_scenario(name)
    assert not set(parameters_of(scenario.params_type)) & set(PAGE_KEYS)
    for preset in scenario.presets:
        params = scenario.params(preset.name)
        assert read_link(scenario, write_link(params)) == (params, [])
        check_size(scenario, params, Settings.max_work)


@pytest.mark.parametrize("link", OLD_LINKS, ids=lambda link: link[:40])
def test_links_of_version_1_still_mean_the_same(link):
    parts = urlsplit(link)
    query = dict(parse_qsl(parts.query))
    params, problems = read_link(load_scenario(parts.path[1:].replace("_", "-")), query)
    assert problems == []
    query.pop("preset", None)
    assert query.items() <= write_link(params).items()


def test_the_size_limit_names_what_to_change():
    with pytest.raises(InputError, match=r"needs 2\.0e12 .* limit of 1,000 .*: change size$"):
        check_size(TOY, TOY.params(size=10**6), 1000)
    with pytest.raises(InputError, match=r"change size and window$"):
        check_size(TOY, TOY.params(), 1)


def test_each_value_and_device_has_its_own_cache_key():
    changes = [{}, {"scale": 0.0}, {"scale": -0.0}, {"seed": 1}]
    keys = {
        experiment_job(TOY, TOY.params(**values), device)[0]
        for values in changes
        for device in ("one", "another")
    }
    assert len(keys) == 8
    assert values_of(TOY.params(seed=1))["seed"] == 1


def test_the_size_limit_suggests_no_change_that_leaves_a_range_empty():
    scenario = load_scenario("fuzzed-conv")
    with pytest.raises(InputError, match=r"change trials and min_size$"):
        check_size(scenario, scenario.params(trials=20_000, min_size=64, max_size=64), 1000)
