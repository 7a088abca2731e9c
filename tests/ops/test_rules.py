"""The operations that follow rules, against a real H100, and against float64."""

import json
import secrets

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import ulpscope
from tests.ops import cases, digests
from tests.ops.cases import Draws, digest
from tests.ops.families import FAMILIES, case
from tests.ops.training_cases import DRAWS
from ulpscope.devices.catalog import open_device
from ulpscope.traces.events import Trace

DIGESTS = json.loads(digests.PATH.read_text())
# These have calls for which no rule is known. A small sample of some would fall short by chance.
PARTLY_EXACT = {"attention": 45, "layer_norm": 45, "selection": 1000}
PARTLY_EXACT |= dict.fromkeys(("second_slope", "embedding", "pool_gradient", "ordering"), 200)
FRESH_CALLS = PARTLY_EXACT | {"on_lists": 900, "draws": 200 * len(DRAWS), "sampling": 600}


def check(family, wanted):
    """`wanted` has a digest for each seed. Most calls must be exact, and none wrongly so."""
    exact, wrong = 0, []
    for seed, real in wanted.items():
        each = case(family, seed)
        with ulpscope.emulate("h100") as log:
            found = each.run()
        exact += log.exact
        wrong += [each.text] * (log.exact and digest(found) != real)
    print(f"\n{family}: {exact} of {len(wanted)} called exact")
    assert wrong == []
    assert exact >= (0.7 if family in PARTLY_EXACT else 1) * len(wanted)


@pytest.mark.parametrize("family", FAMILIES)
def test_random_calls_have_the_bits_that_a_real_gpu_gave(family):
    check(family, dict(enumerate(DIGESTS[family].split())))


@pytest.mark.gpu
@pytest.mark.usefixtures("known_gpu")
@pytest.mark.parametrize("family", FAMILIES)
def test_fresh_calls_have_this_gpus_bits(family):
    first = secrets.randbelow(10**9)
    seeds = range(first, first + FRESH_CALLS.get(family, 90))
    check(family, {seed: digest(case(family, seed).run("cuda")) for seed in seeds})


@pytest.mark.parametrize(
    "family", [each for each in cases.FAMILIES if each not in ("function", "selection")]
)
@pytest.mark.parametrize("gpu", ["v100", "a100"])
def test_on_other_gpus_a_rule_is_an_estimate_that_is_close_to_float64(family, gpu):
    for seed in (0, 18, 21):  # these are float32
        each = case(family, seed)
        ran = open_device(gpu).run(each.function, *each.inputs, tensors=True)
        assert not ran.trace.exact
        for event in ran.trace.calls:
            wanted = event.in_float64(event.operands)[0]
            assert (event.results[0] - wanted).norm() <= 1e-5 * wanted.norm()


@pytest.mark.parametrize("name", ["h100", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", FAMILIES)
def test_any_call_can_be_made_again_on_the_cpu_and_in_float64(family, name):
    device = open_device(name)
    for seed in range(6):
        each = case(family, seed)
        trace = Trace(device.name, device.is_emulated, keeps_tensors=True)
        with device.active(trace=trace):
            each.run(device.torch_device)
        device.find_plans(trace)  # a real GPU repeats each call, and hands the tensors to the CPU
        for event in (x for x in trace.calls if x.results):
            again, exact = event.run(event.operands), event.in_float64(event.operands)
            assert again[0].numel() == exact[0].numel() == event.results[0].numel()
            assert again[0].dtype == event.results[0].dtype
            assert exact[0].dtype == torch.float64 or not again[0].is_floating_point()


def test_attention_is_caught_inside_a_layer_and_follows_sdpa_kernel():
    layer, x = nn.MultiheadAttention(64, 2).bfloat16(), Draws(2).values(9, 1, 64)
    plans = []
    for backends in (
        [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION],
        SDPBackend.FLASH_ATTENTION,
        SDPBackend.EFFICIENT_ATTENTION,
        SDPBackend.MATH,
    ):
        with sdpa_kernel(backends), ulpscope.emulate("h100") as log:
            layer(x, x, x, need_weights=False)
        plans += [
            str(e.plan)[:6] for e in log.calls if "attention" in e.name or "softmax" in e.name
        ]
    assert plans == ["cuDNN'", "FlashA", "memory", "CUDA's"]


def test_gradients_pass_through_every_rule_and_are_not_called_exact():
    def loss(x):
        y = functional.layer_norm(functional.gelu(x), (8,)) / 3
        y = functional.group_norm(functional.rms_norm(y, (8,)) + x, 2)
        y = functional.batch_norm(y, x.new_zeros(4), x.new_ones(4))
        y = functional.scaled_dot_product_attention(y, x, x, is_causal=True)
        return functional.avg_pool2d(y, 2).log_softmax(1).mean()

    x = Draws(0).values(2, 4, 6, 8).requires_grad_()
    with ulpscope.emulate("h100") as log:
        value = loss(x)
        assert log.exact
        (found,) = torch.autograd.grad(value, x)
    assert {"scaled_dot_product_attention_backward", "rms_norm_backward"} <= {*log.inexact}
    torch.testing.assert_close(found, *torch.autograd.grad(loss(x.double()), x))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x.sum(2),
        lambda x: x.mean((0, 0)),
        lambda x: x.softmax(2),
        lambda x: x.add(x.T, alpha=2),
        lambda x: x[0].addcmul_(x, x),
        lambda x: x.long().div_(2),
        lambda x: functional.gelu(x, approximate="other"),
        lambda x: functional.layer_norm(x, (2,)),
        lambda x: functional.avg_pool2d(x[None], 5),
        lambda x: functional.scaled_dot_product_attention(x, x.T, x),
    ],
)
def test_a_mistake_raises_as_it_does_without_emulation(mistake):
    with ulpscope.emulate("h100"), pytest.raises((RuntimeError, IndexError)):
        mistake(torch.ones(2, 3))
