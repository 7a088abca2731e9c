"""Every downloadable script stands alone and prints its page's figures."""

import ast
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cache

import pytest

from ulpscope.devices.catalog import open_device
from ulpscope.lab.scripts import for_device, standalone_script
from ulpscope.lab.scripts import script_of as source_of
from ulpscope.registry import NAMES, load_scenario
from ulpscope.steps import finish

CASES = [
    f"{name}/{preset.name}"
    for name in NAMES
    for preset in load_scenario(name).presets
    if load_scenario(name).figures or load_scenario(name).script
]
SHORTENED = {"trials": 12, "epochs": 3}

# Importing torch is slow, so one interpreter runs every script.
RUNNER = """
import contextlib, io, json, sys, traceback
import torch

outcomes = {}
for key, source in json.load(sys.stdin).items():
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = True, False
    torch.use_deterministic_algorithms(False)
    printed, status = io.StringIO(), 0
    try:
        with contextlib.redirect_stdout(printed):
            exec(compile(source, key, "exec"), {"__name__": "__main__"})
    except Exception:
        status = traceback.format_exc()
    outcomes[key] = status, printed.getvalue()
print(json.dumps(outcomes))
"""


def params_of(case):
    name, preset = case.split("/")
    scenario = load_scenario(name)
    full = scenario.params(preset)
    shorter = {key: value for key, value in SHORTENED.items() if hasattr(full, key)}
    return scenario, scenario.params(preset, **shorter)


@cache
def result_of(case, device):
    scenario, params = params_of(case)
    return finish(scenario.experiment(params, open_device(device)))


def script_of(case, device=None):
    scenario, params = params_of(case)
    source = source_of(scenario, params)
    return for_device(source, open_device(device)) if device else source


def run_scripts(folder, device, *command):
    runner = folder.mktemp("scripts") / "runner.py"
    runner.write_text(RUNNER)
    done = subprocess.run(
        [sys.executable, *command, runner],
        input=json.dumps({case: script_of(case, device) for case in CASES}),
        capture_output=True,
        text=True,
        env={**os.environ, "PYTHONWARNINGS": "ignore"},
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    return run_scripts(tmp_path_factory, "cpu")


@pytest.fixture(scope="module")
def under_exec(tmp_path_factory):
    return run_scripts(tmp_path_factory, "h100", "-m", "ulpscope", "exec", "--device", "h100")


@pytest.fixture(scope="module")
def with_gpu(tmp_path_factory):
    return run_scripts(tmp_path_factory, "cuda")


def assert_prints_the_pages_figures(case, outcome, device):
    status, printed = outcome
    assert status == 0, status
    metrics = result_of(case, device).metrics
    lines = (line.partition(": ") for line in printed.splitlines())
    figures = {name: text for name, _, text in lines if name in metrics}
    assert figures, printed
    for name, text in figures.items():
        found = ast.literal_eval(text)
        expected = metrics[name]
        assert found == (expected and pytest.approx(expected, rel=1e-3, abs=0)), name


@pytest.mark.parametrize("case", CASES)
def test_imports_only_torch_numpy_and_the_standard_library(case):
    imported = set()
    for node in ast.walk(ast.parse(script_of(case))):
        if isinstance(node, ast.Import):
            imported |= {alias.name.split(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported.add(node.module.split(".")[0])
    assert imported - sys.stdlib_module_names <= {"torch", "numpy"}


@pytest.mark.parametrize("case", CASES)
def test_a_cuda_program_first_says_how_to_run_it(case):
    source = script_of(case)
    first = source.splitlines()[0]
    assert first.startswith("# ")
    assert "`python`" in first
    assert ("`ulpscope exec`" in first) == ('"cuda"' in source)


def test_the_command_names_the_pages_gpu():
    source = standalone_script("T", params_of(CASES[0])[1], "", {})
    assert "`ulpscope exec --device a100`" in for_device(source, open_device("a100"))
    assert "ulpscope" not in for_device(source, open_device("cpu"))


@pytest.mark.parametrize("case", CASES)
def test_prints_the_pages_figures_on_the_cpu(case, on_cpu):
    assert_prints_the_pages_figures(case, on_cpu[case], "cpu")


@pytest.mark.parametrize("case", CASES)
def test_prints_the_pages_figures_with_no_gpu(case, under_exec):
    if case == "training-drift/float64":  # the page reverses the CPU's sums, in place of a GPU
        assert "Only a real GPU" in script_of(case)
        assert under_exec[case][0] == 0
    else:
        assert_prints_the_pages_figures(case, under_exec[case], "h100")


def test_the_device_error_is_met_with_no_gpu(under_exec):
    assert "same device" in under_exec["layer-placement/no-transfers"][1]


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_prints_the_pages_figures_on_the_gpu(case, with_gpu):
    assert_prints_the_pages_figures(case, with_gpu[case], "cuda")


def test_a_users_text_stays_text(capsys):
    @dataclass
    class Params:
        text: str

    awkward = '"""\'\nprint("ran") # {x}\\'
    exec(
        standalone_script("T", Params(awkward), "report(text=params.text)", {}, needs_gpu=False), {}
    )
    assert capsys.readouterr().out == f"text: {awkward}\n"
