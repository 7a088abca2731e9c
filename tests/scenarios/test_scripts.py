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
from ulpscope.lab.scripts import NO_GPU_MESSAGE, for_device, standalone_script
from ulpscope.registry import NAMES, load_scenario
from ulpscope.steps import finish

CASES = [
    f"{name}/{preset.name}"
    for name in NAMES
    for preset in load_scenario(name).presets
    if load_scenario(name).script
]
SHORTENED = {"trials": 12, "epochs": 3}

# Importing torch is slow, so one interpreter runs every script. It hides ulpscope unless told.
RUNNER = """
import contextlib, functools, io, json, sys, traceback
import torch

if sys.argv[1:] != ["installed"]:
    sys.modules["ulpscope"] = None
outcomes = {}
for key, (source, hide_gpu) in json.load(sys.stdin).items():
    torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = True, False
    torch.use_deterministic_algorithms(False)
    found = torch.cuda.is_available, torch.backends.mps.is_available
    if hide_gpu:
        # Cached like the original: torch reads its __wrapped__.
        torch.cuda.is_available = torch.backends.mps.is_available = functools.cache(lambda: False)
    printed, status = io.StringIO(), 0
    try:
        with contextlib.redirect_stdout(printed):
            exec(compile(source, key, "exec"), {"__name__": "__main__"})
    except SystemExit as stop:
        status = stop.code or 0
    except Exception:
        status = traceback.format_exc()
    torch.cuda.is_available, torch.backends.mps.is_available = found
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
    source = scenario.script(params)
    return for_device(source, open_device(device), result_of(case, device)) if device else source


def run_scripts(jobs, *options):
    done = subprocess.run(
        [sys.executable, "-c", RUNNER, *options],
        input=json.dumps(jobs),
        capture_output=True,
        text=True,
        env={**os.environ, "PYTHONWARNINGS": "ignore"},
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def without_gpu():
    jobs = {}
    for case in CASES:
        source = script_of(case)
        jobs[f"{case} as given"] = source, True
        jobs[f"{case} on the CPU"] = script_of(case, "cpu"), True
    return run_scripts(jobs)


@pytest.fixture(scope="module")
def emulated():
    return run_scripts({case: (script_of(case, "h100"), True) for case in CASES}, "installed")


@pytest.fixture(scope="module")
def with_gpu():
    return run_scripts({case: (script_of(case), False) for case in CASES})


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
def test_imports_only_torch_numpy_the_emulator_and_the_standard_library(case):
    imported = set()
    for node in ast.walk(ast.parse(script_of(case))):
        if isinstance(node, ast.Import):
            imported |= {alias.name.split(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported.add(node.module.split(".")[0])
    assert imported - sys.stdlib_module_names <= {"torch", "numpy", "ulpscope"}


@pytest.mark.parametrize("case", CASES)
def test_without_a_gpu_it_runs_or_says_that_it_needs_one(case, without_gpu):
    status, printed = without_gpu[f"{case} as given"]
    if NO_GPU_MESSAGE in script_of(case):
        assert (status, printed) == (NO_GPU_MESSAGE, "")  # Python prints it, and exits with 1
        assert "either a GPU or ulpscope" in ast.get_docstring(ast.parse(script_of(case)))
    else:
        assert status == 0, status
        assert ": " in printed or "nothing was run" in printed


@pytest.mark.parametrize("case", CASES)
def test_prints_the_pages_figures_on_the_cpu(case, without_gpu):
    assert_prints_the_pages_figures(case, without_gpu[f"{case} on the CPU"], "cpu")


@pytest.mark.parametrize("case", CASES)
def test_prints_the_pages_figures_with_no_gpu(case, emulated):
    assert_prints_the_pages_figures(case, emulated[case], "h100")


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
