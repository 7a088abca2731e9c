"""The other side of a comparison may use another formula, and so may the float64 run."""

import pytest
import torch
from torch.nn import functional

from ulpscope import compare, noise

X = torch.randn(32, 256, generator=torch.Generator().manual_seed(0))


def judged(function, other):
    floor = noise(function, X)
    return compare(floor.output, other(X), noise=floor)


def clamped(x):
    return (x * 4).softmax(-1).clamp_min(torch.finfo(x.dtype).eps).log().mean(-1)


# Each second function lacks a step that has no effect in float64.
DROPPED_STEPS = {
    "an epsilon": (
        lambda x: functional.rms_norm(x / 1000, (256,)),
        lambda x: functional.rms_norm(x / 1000, (256,), eps=0.0),
    ),
    "a clamp": (clamped, lambda x: (x * 4).log_softmax(-1).mean(-1)),
    "a cast": (
        lambda x: x.to(torch.float8_e4m3fn).float().square().mean(-1),
        lambda x: x.square().mean(-1),
    ),
}


@pytest.mark.parametrize("step", DROPPED_STEPS)
def test_agreeing_with_float64_does_not_excuse_a_dropped_step(step):
    assert judged(*DROPPED_STEPS[step]).verdict == "not-rounding"


SAME_MATHS = {
    "distances": (lambda x: (x[:, None] - x).norm(dim=-1), lambda x: torch.cdist(x, x)),
    "cross entropy": (
        lambda x: functional.cross_entropy(10 * x[:, :10], x[:, :10].argmax(1), reduction="none"),
        lambda x: (10 * x[:, :10]).logsumexp(1) - (10 * x[:, :10]).amax(1),
    ),
    "a grid": (lambda _: torch.linspace(-1, 1, 101), lambda _: torch.arange(101) / 50 - 1),
    "a running total": (
        lambda _: torch.full((48_000,), 0.009).cumsum(0),
        lambda _: torch.from_numpy(torch.full((48_000,), 0.009).numpy().cumsum()),
    ),
}


@pytest.mark.parametrize("name", SAME_MATHS)
def test_another_formulas_rounding_is_no_sure_fault(name):
    found = judged(*SAME_MATHS[name])

    assert not (found.certain and found.verdict == "not-rounding")


@pytest.mark.parametrize("lowest", [-1e4, -1e9, -1e30])
@pytest.mark.parametrize("share", [0.1, 0.5, 0.9])
def test_a_mask_lends_no_room_to_the_values_around_it(lowest, share):
    draws = torch.Generator().manual_seed(1)
    weight = torch.randn(256, 64, generator=draws) / 16
    mask = (torch.rand(32, 64, generator=draws) < share) * lowest
    floor = noise(lambda x: (x @ weight).relu() + mask, X)

    floor.check((X.double() @ weight.double()).relu().float() + mask)
    with pytest.raises(AssertionError):
        floor.check(functional.leaky_relu(X @ weight, 1e-3) + mask)


def test_a_rare_jump_in_training_is_no_sure_fault():
    """An H100 tips a ReLU that no disturbed run does, in about one of some hundred trainings."""

    def losses(x, at_the_threshold=0.0, rate=5):
        bias, found = torch.zeros(256, requires_grad=True), []
        x = x.clone()
        x[0, :16] = at_the_threshold
        for _ in range(10):
            # Each sum is short, so that the order of adding can't be blamed.
            loss = ((x + bias).relu() - 0.3).square().mean(0).view(16, 16).mean(1).mean()
            bias = bias - rate * torch.autograd.grad(loss, bias)[0]
            found.append(loss.item())
        return found

    tipped = judged(losses, lambda x: losses(x, at_the_threshold=1e-12))
    bugged = judged(losses, lambda x: losses(x, rate=500))

    assert (tipped.verdict, tipped.certain) == ("not-rounding", False)
    assert "threshold" in tipped.summary
    assert (bugged.verdict, bugged.certain) == ("not-rounding", True)
