import subprocess
import sys

import pytest
import torch

from ulpscope.traces.flags import DEFAULT_FLAGS, Flags, applied, current_flags

OPPOSITE = Flags(*(not value for value in vars(DEFAULT_FLAGS).values()))

# Each way of setting the flags leaves state that can't be undone, so they run in a process apart.
CALLERS = """
import torch
from ulpscope.traces.flags import ALL_TF32
from ulpscope.traces.flags import NO_TF32
from ulpscope.traces.flags import applied
from ulpscope.traces.flags import current_flags

backends = torch.backends
READS = (
    "backends.cudnn.allow_tf32", "backends.cuda.matmul.allow_tf32", "backends.fp32_precision",
    "backends.cudnn.fp32_precision", "backends.cudnn.conv.fp32_precision",
    "backends.cudnn.rnn.fp32_precision", "backends.cuda.matmul.fp32_precision",
    "backends.mkldnn.matmul.fp32_precision", "torch.get_float32_matmul_precision()",
)

def read(expression):
    try:
        return eval(expression)
    except RuntimeError:
        return "raises"

backends.fp32_precision = "ieee"
follows = backends.cudnn.conv.fp32_precision
backends.fp32_precision = "none"

for setting in (
    "pass",
    "backends.fp32_precision = 'ieee'",
    "backends.fp32_precision = 'none'",
    "backends.cudnn.allow_tf32 = False",
    "backends.cuda.matmul.allow_tf32 = True",
    "torch.set_float32_matmul_precision('medium')",
    "backends.cudnn.conv.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'tf32'",
):
    exec(setting)
    before = [read(each) for each in READS]
    for flags in (NO_TF32, ALL_TF32):
        with applied(flags):
            assert current_flags() == flags, setting
            if "raises" not in before:
                # cuDNN's getter is kept readable once its default is gone: see keep_cudnn_readable.
                is_default = setting in ("pass", "backends.fp32_precision = 'none'")
                assert "raises" not in [read(each) for each in READS[is_default:]], setting
        assert [read(each) for each in READS] == before, setting
    if setting == "backends.fp32_precision = 'ieee'":
        assert backends.cudnn.conv.fp32_precision == follows, "the default was overwritten"
print("kept")
"""


def test_the_defaults_are_pytorchs():
    assert current_flags() == DEFAULT_FLAGS


def test_every_flag_is_set_and_then_restored_even_on_an_error():
    seen = []

    def fail():
        with applied(OPPOSITE):
            seen.append(current_flags())
            raise KeyError

    with pytest.raises(KeyError):
        fail()
    assert seen == [OPPOSITE]
    assert current_flags() == DEFAULT_FLAGS
    assert (torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32) == (True, False)


def test_both_of_pytorchs_interfaces_are_left_as_found():
    ran = subprocess.run([sys.executable, "-c", CALLERS], capture_output=True, text=True)
    assert ran.stdout == "kept\n", ran.stderr
