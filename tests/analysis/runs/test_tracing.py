import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ulpscope
from tests.analysis.models import Apply, layer
from ulpscope import InputError
from ulpscope.analysis.runs.sampling import Store
from ulpscope.traces.modules import WatchingError


def kinds(trace):
    return {name: facts.kind for name, facts in trace.contents.modules.items()}


def test_a_function_is_one_layer_with_its_name():
    x = torch.randn(8, 8)

    assert kinds(ulpscope.trace(torch.relu, x)) == {"": "relu"}
    assert ulpscope.diff(*(ulpscope.trace(f, x) for f in (torch.relu, torch.tanh))).culprit == ""
    assert ulpscope.diagnose(torch.relu, x, device="cpu").model == "relu"


def test_the_modules_that_a_function_is_given_are_followed():
    first, second, x = nn.Linear(4, 4), nn.BatchNorm1d(4), torch.randn(8, 4)

    def both(module, x):
        return second(module(x))

    trace = ulpscope.trace(both, first, x, backward=True)
    assert kinds(trace) == {"": "both", "input0": "Linear", "second": "BatchNorm1d"}
    bias = trace.contents.modules["second"].weights["bias"]
    assert trace.values[bias.gradient].shape == (4,)
    report = ulpscope.diagnose(both, module=first, x=x, device="cpu")
    assert {"module", "second"} <= {each.name for each in report.layers}
    assert kinds(ulpscope.trace(first.forward, x)) == {"": "forward", "self": "Linear"}
    assert (second.num_batches_tracked, first.weight.grad) == (0, None)


@pytest.mark.parametrize("device", ["h100", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_what_a_function_closes_over_goes_with_it(device):
    conv, mask = nn.Conv2d(64, 64, 3), torch.rand(6, 6) < 0.5
    scale, x = torch.rand(6), torch.randn(2, 64, 8, 8)

    def masked(x):
        return (conv(x) * scale).masked_fill(mask, 0)

    assert ulpscope.diagnose(masked, x, device=device).device_error < 1e-2
    traces = ulpscope.trace(masked, x), ulpscope.trace(masked, x, device=device)
    assert ulpscope.diff(*traces).culprit is None
    assert conv.weight.is_cpu


# A small stack overflows at a depth that is quick to trace. The second run fails at its end.
DEEP = """
import threading, torch, ulpscope
from torch import nn

def run():
    model = nn.Sequential(*(nn.Tanh() for _ in range(2000)))
    print(ulpscope.trace(model, torch.ones(1), backward=True))
    try:
        ulpscope.trace(model, torch.ones(1), backward=lambda y: y[5])
    except ulpscope.InputError:
        print("refused")

threading.stack_size(2**18)
threading.Thread(target=run).start()
"""


def test_a_very_deep_graph_does_not_crash_the_process():
    done = subprocess.run([sys.executable, "-c", DEEP], capture_output=True, text=True, check=True)
    assert "2,001 module calls" in done.stdout
    assert "refused" in done.stdout


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_gives_autograds_own_gradients(reentrant):
    block, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(3, 4)
    model = Apply(lambda m, x: checkpoint(m.block, x, use_reentrant=reentrant), block=block)
    trace = ulpscope.trace(model, x, backward=torch.sum)

    assert block[0].weight.grad is None
    key = trace.contents.modules["block.0"].weights["weight"].gradient
    expected = torch.autograd.grad(block(x).sum(), block[0].weight)[0]
    torch.testing.assert_close(trace.values[key], expected)


def test_numpys_global_generator_may_be_of_any_kind():
    found = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(5))
    try:
        trace = ulpscope.trace(layer(lambda x: x * np.random.random()), torch.ones(2))
        assert np.random.random() == np.random.default_rng(5).random()
    finally:
        np.random.set_bit_generator(found)
    assert trace.contents.crossings[-1].drew_random


def test_each_failure_is_put_down_to_whoever_failed(monkeypatch):
    model, x = nn.Sequential(nn.Linear(2, 3), nn.Tanh()), torch.ones(2)
    with pytest.raises(InputError, match=r"^the function given as backward failed: IndexError"):
        ulpscope.trace(model, x, backward=lambda y: y[9])
    with pytest.raises(InputError, match="model failed in its backward pass"):
        ulpscope.trace(layer(lambda x: x.exp().add_(1)), x, backward=True)
    monkeypatch.setattr(Store, "add", lambda _, x, **__: str(1 / (3 - len(x))))
    with pytest.raises(WatchingError, match="ulpscope itself failed"):
        ulpscope.trace(model, x)


def test_operations_are_counted_for_the_busiest_call_of_a_modules_own_code():
    inner = Apply(lambda _, x, again: x.exp().sin() if again else x.exp())
    model = Apply(lambda m, x: m.inner(m.inner(x.cos(), True).view(-1), False), inner=inner)
    modules = ulpscope.trace(model, torch.ones(2), backward=True).contents.modules

    assert (modules[""].operations, modules["inner"].operations) == (1, 2)


def holding(name, dtype):
    module = Apply(lambda m, x: x @ getattr(m, name).float())
    module.register_buffer(name, torch.ones(4, 4).to(dtype))
    return module


def dynamic():
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)))[0]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (dynamic, True),
        (lambda: torch.ao.quantization.FakeQuantize(), True),
        (lambda: layer(lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8)), True),
        (lambda: layer(lambda x: torch.fake_quantize_per_tensor_affine(x, 0.1, 0, 0, 255)), True),
        (lambda: holding("weight", torch.int8), True),
        (lambda: holding("weight", torch.float8_e4m3fn), True),
        (lambda: holding("qweight", torch.int32), True),
        (lambda: holding("mask", torch.uint8), False),
        (lambda: nn.BatchNorm1d(4), False),
    ],
)
def test_a_quantised_module_is_recognised_and_its_parent_is_not(make, expected):
    modules = ulpscope.trace(nn.Sequential(make()), torch.randn(3, 4)).contents.modules

    assert (modules[""].is_quantised, modules["0"].is_quantised) == (False, expected)
