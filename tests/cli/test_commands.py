import json
import subprocess
import sys

import pytest

from tests.toy import TOY
from ulpscope.cli import main
from ulpscope.cli import run as run_command
from ulpscope.recordings.recording import SHIPPED_PATH


@pytest.fixture
def ulpscope(capsys, monkeypatch):
    real = run_command.load_scenario
    monkeypatch.setattr(
        run_command, "load_scenario", lambda n, x: TOY if n == "toy" else real(n, x)
    )

    def call(words):
        status = main(words.split())
        return status, *capsys.readouterr()

    return call


def test_run_prints_the_finding_the_source_and_the_metrics(ulpscope):
    status, out, _ = ulpscope("run toy --preset large --set scale=0.5 --device cpu")
    assert status == 0
    for expected in ("hello: 8.0", "Source: measured", "size=16", "total   8"):
        assert expected in out


@pytest.mark.parametrize("device", ["--device h100", f"--recording {SHIPPED_PATH}"])
def test_run_prints_json(ulpscope, device):
    status, out, _ = ulpscope(f"run batch-size --set batch=4 --set size=16 {device} --json")
    document = json.loads(out)
    assert (status, document["params"]["batch"], document["source"]) == (0, 4, "emulated")
    assert "H100" in document["environment"]["device"]
    assert document["finding"]
    assert 1e-4 < document["metrics"]["max_abs"] < 1e-2


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("frobnicate", "invalid choice: 'frobnicate'"),
        ("run", "SCENARIO"),
        ("run nothing", "scenario must be one of batch-size"),
        ("run toy --colour", "--colour"),
        ("run toy --preset huge", "preset must be one of usual, large"),
        ("run toy --set size", "--set takes KEY=VALUE"),
        ("run toy --set preset=large", "unknown parameter 'preset'"),
        ("run toy --set size=0", "size must be a whole number from 1"),
        ("run toy --set size=1", "window must be at most size"),
        ("run toy --set size=1000000", "change size"),
        ("run toy --set note=fail --device cpu", "ran out of memory"),
        ("run toy --device tpu", "device must be one of"),
        ("run toy --device cuda:99", "cuda:99 is not available"),
        ("run toy --recording missing.json", "missing.json"),
        ("record --device h100", "record needs a real GPU"),
        ("record --output missing/folder.json", "--output"),
        ("--server.port many", "server.port"),
        ("app --no-such-option 1", "no-such-option"),
        ("app stray", "stray"),
        ("app --device tpu", "device must be one of"),
        ("app --recording missing.json", "missing.json"),
    ],
)
def test_bad_input_exits_2_with_one_line(ulpscope, monkeypatch, words, cause):
    for name in ("ULPSCOPE_DEVICE", "ULPSCOPE_RECORDING"):
        monkeypatch.setenv(name, "")  # so that what `app` sets is undone
    status, out, err = ulpscope(words)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert cause in err


def test_the_operators_size_limit_holds_on_the_command_line(ulpscope, monkeypatch):
    monkeypatch.setenv("ULPSCOPE_MAX_WORK", "10")
    status, _, err = ulpscope("run toy --device cpu")
    assert status == 2
    assert "over the limit of 10" in err


def test_help_does_not_wait_for_heavy_libraries():
    command = [sys.executable, "-X", "importtime", "-m", "ulpscope", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "ulpscope.cli" in imported
    assert not imported & {"torch", "streamlit", "pandas", "numba"}
