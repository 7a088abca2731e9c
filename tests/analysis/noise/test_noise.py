"""A floor must admit real rounding, from a GPU or another order of adding, and refuse bugs."""

import copy
import math
import random
import re
from itertools import count

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import ulpscope
from tests.analysis.explain.captured import CASES, arguments_of
from tests.analysis.models import Encoder
from ulpscope import InputError, compare, noise
from ulpscope.traces.flags import ALL_TF32, NO_TF32, applied, current_flags


@pytest.mark.parametrize(
    "case",
    [x for x in CASES if x.get("data") not in ("special", "huge")],
    ids=lambda case: case["name"],
)
def test_outputs_from_a_real_gpu_are_admitted(case):
    given = arguments_of(case)
    output, operation = given.pop("output"), getattr(functional, given.pop("op"))
    floor = noise(operation, precision="tf32" if case["tf32_allowed"] else "fp32", **given)

    floor.check(output)
    exec(floor.assert_close, {"torch": torch, "actual": output, "expected": floor.output})
    with pytest.raises(AssertionError):
        floor.check(output * 1.1)


def test_one_wrong_value_in_a_million_fails_and_a_million_right_ones_pass():
    x, w = torch.randn(1000, 300), torch.randn(300, 1000)
    floor, other = noise(torch.matmul, x, w), x.flip(1) @ w.flip(0)
    floor.check(other)
    other[123, 456] += 0.01

    with pytest.raises(
        AssertionError,
        match=r"of 1,000,000 elements.*0.01\d*, at index \[123, 456\]: [\d,]+ floors",
    ):
        floor.check(other)
    assert compare(floor.output, other, noise=floor).headline.startswith("Not rounding.")


def test_the_message_names_a_cause():
    floor = noise(torch.tanh, torch.randn(20, 20))
    with pytest.raises(AssertionError, match="Cause: transposed"):
        floor.check(floor.output.T)
    with pytest.raises(AssertionError, match="NaN"):
        floor.check(floor.output * math.nan)


def test_the_digits_are_those_that_float64_confirms():
    for offset in (0, 10, 100):
        x = torch.randn(200, 512) + offset
        floor = noise(textbook_variance, x)
        true_digits = -math.log10(
            (floor.output - textbook_variance(x.double())).square().mean().sqrt()
        )
        assert true_digits - 1 < floor.digits < true_digits


def test_a_scan_gets_a_tolerance_that_is_not_zero():
    x = torch.randn(16, 2000)
    floor = noise(lambda x: x.cumsum(-1).logsumexp(-1), x)
    in_float32 = torch.from_numpy(np.cumsum(x.numpy(), -1)).logsumexp(-1)

    assert 0 < floor.rtol < 1e-4
    floor.check(in_float32)
    torch.testing.assert_close(in_float32, floor.output, rtol=floor.rtol, atol=floor.atol)


def textbook_variance(x):
    return (x * x).mean(-1) - x.mean(-1) ** 2


def rollout(x, step=lambda x: 3.9 * x * (1 - x)):
    return torch.stack([x := step(x) for _ in range(60)])


def solve_case():
    basis = torch.linalg.qr(torch.randn(30, 30)).Q
    a, b = basis * torch.logspace(0, -5, 30) @ basis.T, torch.randn(30, 2)
    return torch.linalg.solve, (a, b), torch.linalg.solve(a.flip(0), b.flip(0)), "linalg_solve"


def variance_case():
    x = torch.randn(32, 4096) + 400
    return textbook_variance, (x,), textbook_variance(x.flip(1)), "sub"


def rollout_case():
    x = torch.rand(64)
    return rollout, (x,), rollout(x, lambda x: 3.9 * (x - x * x)), "mul|rsub"


def adam_case():
    def train(model, x, y):
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        for _ in range(12):
            optimizer.zero_grad()
            functional.mse_loss(model(x), y).backward()
            optimizer.step()
        return dict(model.named_parameters())

    model = nn.Sequential(nn.Linear(8, 24), nn.BatchNorm1d(24), nn.Tanh(), nn.Linear(24, 1))
    x, y = torch.randn(48, 8), torch.randn(48, 1)
    return (
        train,
        (model, x, y),
        train(copy.deepcopy(model), x.flip(0), y.flip(0)),
        "sum in the backward pass",
    )


@pytest.mark.parametrize("make", [solve_case, variance_case, rollout_case, adam_case])
def test_amplified_rounding_is_called_rounding_with_the_place_where_it_grew(make):
    function, inputs, other, place = make()
    floor = noise(function, *inputs)
    alone, found = compare(floor.output, other), compare(floor.output, other, noise=floor)

    assert (alone.certain, alone.assert_close) == (False, None)
    assert (found.verdict, found.certain) == ("fp32-rounding", True)
    assert re.match(place, floor.grew_in)
    assert floor.grew_in in found.summary


def test_the_place_names_its_module_and_line():
    class Variance(nn.Module):
        def forward(self, x):
            return textbook_variance(x + 100)

    floor = noise(nn.Sequential(nn.Linear(8, 256), Variance(), nn.Tanh()), torch.randn(9, 8))

    assert re.fullmatch(r"sub in Variance '1' \(test_noise.py, line \d+\)", floor.grew_in)
    assert noise(nn.Linear(8, 256), torch.randn(9, 8)).grew_in is None


def test_where_nothing_can_be_tested_check_fails_even_on_the_result_itself():
    floor = noise(lambda x: rollout(x)[-1], torch.rand(64))

    assert (floor.assert_close, floor.digits) == (None, 0)
    with pytest.raises(AssertionError, match="Nothing can be tested"):
        floor.check(floor.output)
    assert not compare(floor.output, torch.rand(64), noise=floor).certain


def test_a_rollout_is_judged_up_to_where_nothing_can_be_tested_and_says_so():
    x = torch.rand(64)
    floor = noise(rollout, x)

    with pytest.warns(RuntimeWarning, match=r"Nothing can be tested from index \d\d on"):
        floor.check(rollout(x.double()))
    with pytest.raises(AssertionError):
        floor.check(rollout(x, lambda x: 3.9001 * x * (1 - x)))
    exec(
        floor.assert_close,
        {"torch": torch, "actual": rollout(x.double()), "expected": floor.output},
    )


@pytest.mark.filterwarnings("ignore:Nothing can be tested")
@pytest.mark.parametrize(
    "choose", [lambda y: y.argmax(1), lambda y: y.topk(3).indices, lambda y: y[:, 0] >= y[:, 1]]
)
def test_discrete_results_may_change_only_at_ties(choose):
    x = torch.arange(12.0).flip(0).repeat(40, 1) / 3 + 0.1
    x[7, 1] = x[7, 0].nextafter(torch.tensor(0.0))
    floor = noise(lambda x: choose(x.exp()), x)
    tipped, wrong = x.clone(), x.clone()
    tipped[7, 1] += 1e-6
    wrong[8, 1] += 1

    floor.check(choose(tipped))
    with pytest.raises(AssertionError):
        floor.check(choose(wrong))


def test_the_flags_and_the_precision_set_the_floor_and_the_summary_says_so():
    conv, lstm, x = nn.Conv1d(32, 32, 3), nn.GRU(16, 16), torch.randn(4, 32, 16)
    for model in (conv, lstm):
        assert 'pass precision="fp32"' in noise(model, x).summary
        assert 2.5 < noise(model, x).digits < 4 < 5.5 < noise(model, x, precision="fp32").digits
        with applied(NO_TF32):
            assert noise(model, x).precision == "fp32"
    floor = noise(conv, x, precision="bf16")
    assert "BF16 sets the floor" in floor.summary
    floor.check(copy.deepcopy(conv).bfloat16()(x.bfloat16()).float())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_autocast_counts_even_where_pytorch_turns_it_off(device):
    def cast(model, x):
        with torch.autocast(device, torch.bfloat16):
            return model(x).float()

    model, x = nn.Linear(64, 64), torch.randn(32, 64)
    floor = noise(cast, model, x)

    assert floor.precision == "bf16"
    floor.check(functional.linear(x.bfloat16(), model.weight.bfloat16(), model.bias.bfloat16()))


def test_masks_counts_and_buckets_are_left_exact():
    def attend(q, keep):
        distance = torch.arange(1, 129)
        bucket = (torch.log(distance / 8) / math.log(16) * 8).clamp(min=0).long()
        scores = q @ q.T + (1 - keep) * torch.finfo(q.dtype).min + bucket
        return scores.softmax(-1)

    assert noise(attend, torch.randn(128, 16) / 4, (torch.rand(128) > 0.3).float()).digits > 5


def test_nested_outputs_inference_mode_and_in_place_operations():
    model, ids = Encoder().eval(), torch.randint(50, (2, 9))

    def run(ids, *, scale):
        hidden = model(ids).mul_(scale)
        return {
            "pair": (hidden, [hidden.sum().item()]),
            "spectrum": torch.fft.rfft(hidden),
            "name": "x",
        }

    with torch.inference_mode():
        floor = noise(run, ids, scale=3)
        model.double()
        floor.check(run(ids, scale=3))
    assert [row.name for row in floor.tensors] == ["pair.0", "pair.1", "spectrum"]


def test_what_it_is_given_stays_as_it_was_and_the_result_repeats():
    model = nn.Sequential(nn.Linear(200, 200), nn.BatchNorm1d(200), nn.Dropout(), nn.ReLU(True))
    optimizer, x = torch.optim.Adam(model.parameters()), torch.randn(16, 200)

    def step(model, optimizer, x):
        loss = model(x.mul_(2)).square().mean() * (1 + random.random() + np.random.rand())
        loss.backward()
        optimizer.step()
        return loss, model[0].weight

    def state():
        return copy.deepcopy(
            (
                model.state_dict(),
                optimizer.state_dict()["state"],
                x,
                model[0].weight.grad,
                torch.get_rng_state(),
            )
        )

    step(model, optimizer, x)
    before, flags, python_state = state(), current_flags(), random.getstate()
    first, second = (noise(step, model, optimizer, x) for _ in "12")

    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert (current_flags(), random.getstate()) == (flags, python_state)
    assert first.to_dict() == second.to_dict()
    assert first.digits > 4  # so every run drew the same dropout masks
    torch.testing.assert_close(first.output, step(model, optimizer, x), rtol=0, atol=0)


CALLS = count()


@pytest.mark.parametrize(
    "function", [lambda x: x + next(CALLS), lambda x: x + np.random.default_rng().random()]
)
def test_runs_that_differ_by_themselves_are_refused(function):
    with pytest.raises(InputError, match=r"two plain runs of fn differ.*keep state"):
        noise(function, torch.randn(3))


@torch.library.custom_op("ulpscope_tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy() ** 3)


@pytest.mark.parametrize(
    ("function", "name"), [(cube, "ulpscope_tests.cube"), (lambda x: np.exp(x.numpy()), "numpy")]
)
def test_what_cannot_be_disturbed_is_named_and_gets_a_tolerance(function, name):
    floor = noise(function, torch.randn(50))

    assert name in floor.summary
    assert min(floor.rtol, floor.atol) > 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: noise(3), "must be a function"),
        (lambda: noise(torch.exp, torch.ones(2), runs=1), "runs must be"),
        (lambda: noise(torch.exp, torch.ones(2), precision="half"), "precision must be"),
        (lambda: noise(lambda: "text"), "must hold numbers"),
        (lambda: noise(torch.exp, "text"), "failed in a plain run"),
        (lambda: compare(1.0, 1.0, noise=0.1), "what ulpscope.noise returns"),
        (
            lambda: compare([1.0], [1.0], noise=ulpscope.noise(torch.exp, torch.ones(2))),
            "not measured on",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_a_result_of_another_shape_fails_the_check():
    floor = noise(torch.exp, torch.ones(2, 3))
    with pytest.raises(AssertionError, match="different shapes"):
        floor.check(floor.output.T)


@pytest.mark.gpu
def test_a_function_that_is_on_a_gpu_can_be_measured_there():
    model, x = Encoder().cuda(), torch.randint(50, (2, 9), device="cuda")

    def gradients(model, x):
        model(x).square().mean().backward()
        return model.blocks[0].mlp[0].weight.grad

    floor = noise(gradients, model, x)
    assert floor.digits > 5
    floor.check(gradients(model.cpu(), x.cpu()))


@pytest.mark.filterwarnings("ignore:Nothing can be tested")
def test_a_relu_that_tf32_tips_is_no_bug_in_a_gradient():
    def gradient(model, x):
        model(x).square().mean().backward()
        return model[0].weight.grad

    model, x = (
        nn.Sequential(nn.Linear(256, 2048), nn.ReLU(), nn.Linear(2048, 64)),
        torch.randn(24, 256),
    )
    with applied(ALL_TF32):
        floor = noise(gradient, model, x)
        with ulpscope.emulate("h100"):
            floor.check(gradient(model, x))


def test_a_distance_that_cancels_to_zero_may_be_the_root_of_a_rounding_error():
    x = torch.randn(100, 64) + 2
    noise(lambda x: torch.cdist(x, x), x).check(torch.cdist(x.flip(1), x.flip(1)))
