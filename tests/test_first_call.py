"""MKL's first call of tanh, exp or the like can lose half its digits if two threads make it.

That race is too rare to test. But MKL reads a debugging variable at the same moment, once only,
and it can name the coarse kernel that the race picks. If that has no effect, the moment is past.
"""

import os
import subprocess
import sys

import pytest

from ulpscope.registry import load_scenario

PROBE = """
import math, os, torch

os.environ["MKL_VML_DEBUG_CPU_TYPE"] = "9"
x = torch.arange(1, 1001) / 1000
print(max(abs(found / math.tanh(at) - 1) for at, found in zip(x.tolist(), x.tanh().tolist())))
"""
TWO_ULPS = 2.0**-22


def error_of_tanh_after(code):
    done = subprocess.run(
        [sys.executable, "-c", code + PROBE],
        capture_output=True,
        text=True,
        check=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
    )
    return float(done.stdout.split()[-1])


@pytest.fixture(scope="module", autouse=True)
def affected_build():
    if error_of_tanh_after("") < TWO_ULPS:
        pytest.skip("this PyTorch does not take the coarse kernel")


@pytest.mark.parametrize("code", ["from ulpscope import noise", "import ulpscope.service.host"])
def test_the_library_and_the_app_make_the_first_call_themselves(code):
    assert error_of_tanh_after(code) < TWO_ULPS


def test_a_script_makes_the_first_call_before_its_work():
    scenario = load_scenario("training-drift")
    script = scenario.script(scenario.params("one-ulp"))
    before_its_work, found, _ = script.partition("params = SimpleNamespace(")
    assert found
    assert "import ulpscope" not in before_its_work
    assert error_of_tanh_after(before_its_work) < TWO_ULPS
