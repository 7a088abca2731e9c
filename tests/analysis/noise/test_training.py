"""A fault is planted at a known step of a training run, and a twin differs only by rounding."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

import ulpscope
from ulpscope.traces.flags import ALL_TF32, applied

STEPS = 24
OPTIMIZERS = {
    "sgd": lambda weights: torch.optim.SGD(weights, 0.05, momentum=0.9),
    "adam": lambda weights: torch.optim.Adam(weights, 3e-3),
}


def train(model, xs, ys, kind, fault=None, at=None, checkpoints=False):
    optimizer, history = OPTIMIZERS[kind](model.parameters()), []
    for step, (x, y) in enumerate(zip(xs, ys, strict=True)):
        if (fault, step) == ("rate", at):
            optimizer.param_groups[0]["lr"] *= 1.02
        if (fault, step) != ("zero_grad", at):
            optimizer.zero_grad()
        loss = functional.mse_loss(model(x), y)
        loss.backward()
        optimizer.step()
        history.append(model[0].weight.detach().clone() if checkpoints else loss.detach())
    return history


def problem():
    model = nn.Sequential(
        nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 2)
    )
    xs = torch.randn(STEPS, 32, 16)
    return model, xs, xs[..., :2] * xs[..., 2:4] + xs[..., 4:6]


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("checkpoints", [False, True])
def test_faults_are_dated_to_within_a_step_and_a_twin_is_not_accused(kind, checkpoints):
    model, xs, ys = problem()
    floor = ulpscope.noise(train, model, xs, ys, kind, checkpoints=checkpoints)

    def against(*data, **fault):
        other = train(copy.deepcopy(model), *data, kind, checkpoints=checkpoints, **fault)
        return ulpscope.compare(floor.output, other, noise=floor)

    twin = against(xs.flip(1), ys.flip(1))
    assert (twin.verdict, twin.certain, twin.first) == ("fp32-rounding", True, None)
    for fault in ("rate", "zero_grad"):
        for at in (1, 9, 20):
            found = against(xs, ys, fault=fault, at=at)
            assert (found.verdict, found.certain) == ("not-rounding", True)
            assert int(found.first) - at in (0, 1)
    assert [step.name for step in found.band] == [str(step) for step in range(STEPS)]
    # Falling losses round less and less, so their band may stay level. Against them, it widens.
    allowed = [step.allowed for step in found.band]
    first, last = (1, 1) if checkpoints else (floor.output[0], floor.output[-1])
    assert allowed[-1] / last > allowed[0] / first
    # It narrows only where a loss has fallen, since a small value borrows little of a large one's.
    for step in (x for x in range(1, STEPS) if not checkpoints and allowed[x] < max(allowed[:x])):
        assert floor.output[step] < floor.output[allowed.index(max(allowed[:step]))]
    assert "Grey band" in found._repr_html_()


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_tf32_twin_is_not_accused(kind):
    model, xs, ys = problem()
    with applied(ALL_TF32):
        floor = ulpscope.noise(train, model, xs, ys, kind)
        with ulpscope.emulate("h100"):
            twin = train(model, xs, ys, kind)
    found = ulpscope.compare(floor.output, twin, noise=floor)

    assert (found.certain, found.first) == (True, None)
    assert found.max_abs > 1e-5


@pytest.mark.parametrize("foreach", [False, True])
def test_weights_whose_updates_half_precision_loses_are_named(foreach):
    def steps(model, x):
        optimizer = torch.optim.Adam(model.parameters(), 1e-3, foreach=foreach)
        for _ in range(3):
            optimizer.zero_grad()
            (model(x).float() - 1).square().mean().backward()
            optimizer.step()
        return model.state_dict()

    model = nn.Sequential(nn.Linear(64, 32), nn.LayerNorm(32)).bfloat16()
    floor = ulpscope.noise(steps, model, torch.randn(16, 64).bfloat16())

    assert (floor.output["1.weight"] == 1).all()
    assert floor.lost_updates == ("1.weight",)
    assert "updates to '1.weight' were lost" in floor.summary
    assert not ulpscope.noise(steps, model.float(), torch.randn(16, 64)).lost_updates
