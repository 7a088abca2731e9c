"""Whole training runs, against the weights that a real H100 ended with."""

import json
import secrets
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

import ulpscope
from tests.ops import digests, trainings
from tests.ops.cases import digest

DIGESTS = json.loads(digests.PATH.read_text())


def emulated_training(name, seed, recording):
    subject, data = trainings.build(name, seed), trainings.batches(name, seed, 100)
    with ulpscope.emulate(recording) as log:
        weights = trainings.train(*subject, data, seed)
    assert log.inexact == []
    return digest(weights)


@pytest.mark.parametrize("name", trainings.EXACT)
def test_a_hundred_steps_from_one_recorded_step_end_with_the_gpus_weights(name):
    assert emulated_training(name, 1, trainings.RECORDING) == DIGESTS[name]


@pytest.mark.parametrize("tf32", [False, True])
def test_the_drift_problem_has_the_gpus_weights(tf32):
    with ulpscope.emulate("h100") as log:
        found = digests.of_drift(*trainings.SHORT_DRIFT, tf32, "cpu")
    assert (log.inexact, found) == ([], DIGESTS[digests.drift_key(*trainings.SHORT_DRIFT, tf32)])


@pytest.mark.gpu
@pytest.mark.usefixtures("known_gpu")
@pytest.mark.parametrize("name", trainings.RUNS)
def test_a_recorded_step_serves_fresh_runs_or_says_what_stops_it(name, tmp_path):
    recorded, seed = digests.record_step(name, tmp_path / "step.json"), secrets.randbelow(10**9)
    print(f"\n{name}: {recorded}")
    if name in trainings.EXACT:
        assert recorded.exact
        assert emulated_training(name, seed, recorded.path) == digests.of_training(name, seed)
    else:
        assert any("_backward: left to the CPU" in line for line in recorded.unexplained)


@pytest.mark.gpu
@pytest.mark.usefixtures("known_gpu")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_attention_with_t5s_bias_is_exact(dtype, tmp_path):
    inputs, bias = torch.randn(3, 2, 8, 24, 64).to(dtype), torch.randn(24, 24, 8).to(dtype)
    attend, bias = functional.scaled_dot_product_attention, bias.permute(2, 0, 1)[None]
    assert ulpscope.record(attend, *inputs, bias, path=tmp_path / "bias.json").exact


def backward_of(function, *shapes):
    function(*(torch.ones(shape, requires_grad=True) for shape in shapes)).sum().backward()


def fused_step():
    weight = nn.Parameter(torch.ones(3))
    weight.grad = torch.ones(3)
    torch.optim.Adam([weight], fused=True).step()


@pytest.mark.parametrize(
    ("work", "name"),
    [
        (fused_step, "_fused_adam_"),
        (
            lambda: backward_of(functional.conv2d, (1, 1, 4, 4), (1, 1, 2, 2)),
            "convolution_backward",
        ),
        (
            lambda: backward_of(
                lambda x: functional.embedding(torch.zeros(4000).long(), x), (2, 2)
            ),
            "embedding_dense_backward",
        ),
        (
            lambda: backward_of(
                lambda w: functional.conv2d(torch.ones(1, 1, 4, 4), w), (1, 1, 2, 2)
            ),
            "convolution_backward",
        ),
        (lambda: torch.ones(4).topk(2), "topk"),
        (lambda: torch.ones(4) / torch.tensor(3.0).sqrt(), "div"),
    ],
)
def test_what_is_not_known_is_named(work, name):
    with ulpscope.emulate("h100") as log:
        work()
    assert name in log.inexact


def test_a_divisor_that_came_from_a_larger_tensor_is_on_the_gpu():
    x = torch.linspace(1, 2, 50)
    with ulpscope.emulate("h100") as log:
        total = x.sum().sqrt()
        shares = x / total
    assert log.exact
    assert shares.tolist() == (x.numpy() / total.numpy()).tolist()


def test_an_optimizer_is_left_to_itself_outside_the_block():
    weight = nn.Parameter(torch.ones(3))
    weight.grad, optimizer = torch.ones(3), torch.optim.SGD([weight], 0.1)
    with ulpscope.emulate("h100") as log:
        optimizer.step()
    with torch.profiler.profile() as outside:
        optimizer.step()
    assert [event.name for event in log.calls] == ["_foreach_add_"]
    assert not any("foreach" in event.name for event in outside.events())


def test_a_programs_first_optimizer_can_be_made_inside_the_block():
    """It imports PyTorch's compiler, which inspects the constructor that the block wraps."""
    code = "import torch, ulpscope\nwith ulpscope.emulate():\n torch.optim.SGD([torch.ones(1)])"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
