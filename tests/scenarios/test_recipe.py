"""The scenario that docs/development.md writes out works as it is written."""

import re
import sys
from importlib import import_module
from pathlib import Path

import pytest

from ulpscope import scenarios, virtual_gpu
from ulpscope.devices.catalog import open_device
from ulpscope.lab.following import follow_runs
from ulpscope.lab.scripts import script_of
from ulpscope.steps import finish
from ulpscope.traces.flags import preserved

GUIDE = (Path(__file__).parents[2] / "docs/development.md").read_text("utf-8")
FILES = dict(re.findall(r"^`(\S+two_layers\S+)`[^`]*```\w+\n(.*?)```", GUIDE, re.M | re.S))
MODULE = "ulpscope.scenarios.two_layers"


@pytest.fixture
def scenario(tmp_path, monkeypatch):
    (tmp_path / "two_layers.py").write_text(FILES["src/ulpscope/scenarios/two_layers/__init__.py"])
    monkeypatch.setattr(scenarios, "__path__", [*scenarios.__path__, str(tmp_path)])
    yield import_module(MODULE).SCENARIO
    del sys.modules[MODULE]


def test_the_page_its_script_and_its_followed_number_show_one_gap(scenario, capsys):
    params, device = scenario.params(), open_device("h100")
    result = finish(scenario.experiment(params, device))
    assert scenario.presets[0].holds(result)

    with preserved(), virtual_gpu("h100"):
        exec(script_of(scenario, params), {})
    assert capsys.readouterr().out == f"max_abs: {result.metrics['max_abs']}\n"

    followed = finish(follow_runs(device, scenario.runs(params)))
    cpu, gpu = followed.answers
    assert (len(followed.stages), abs(gpu.value - cpu.value)) == (2, result.metrics["max_abs"])
