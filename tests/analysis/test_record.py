import pytest
import torch
from torch import nn

import ulpscope
from ulpscope.analysis.record import record, record_on
from ulpscope.devices.catalog import open_device
from ulpscope.recordings.networks import seeded
from ulpscope.recordings.recording import load_recording


class Scaled(nn.Module):
    """With one term a sum has no order, so every device agrees, and so does the plan."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(1, 300, bias=False)

    def forward(self, x, then=None):
        return {"y": then(self.linear(x)) if then else self.linear(x)}


def on_cpu(path, model, *inputs, **keyword_inputs):
    return record_on(open_device("cpu"), path, model, inputs, keyword_inputs)


def test_the_file_serves_other_weights_and_is_added_to(tmp_path):
    path = tmp_path / "mine.json"
    first = on_cpu(path, seeded(Scaled()), torch.full((40, 1), 0.3))
    assert (first.exact, first.matched, first.total) == (True, 12000, 12000)
    on_cpu(path, seeded(Scaled()), torch.ones(2, 1))
    assert len(load_recording(path).calls) == 2
    other = seeded(Scaled(), seed=1)
    with ulpscope.emulate(path) as log:
        other(torch.full((40, 1), 0.7))
    assert (len(log.emulated), log.estimated) == (1, [])


def test_a_training_step_is_recorded_with_its_backward_pass_and_its_weights_are_checked(tmp_path):
    def step(model, optimizer, x):
        model(x)["y"].sum().backward()
        optimizer.step()

    model, path = seeded(Scaled()), tmp_path / "mine.json"
    result = on_cpu(path, step, model, torch.optim.SGD(model.parameters(), 0.5), torch.ones(1, 1))

    assert (result.matched, result.total) == (300, 300)
    assert len(load_recording(path).calls) == 2
    assert torch.equal(model.linear.weight, seeded(Scaled()).linear.weight)


def test_what_is_not_explained_is_named(tmp_path):
    def then(y):
        return torch.conv3d(y.lgamma().view(1, 1, 3, 10, 10), torch.ones(1, 1, 1, 1, 1))

    result = on_cpu(tmp_path / "mine.json", seeded(Scaled()), torch.ones(1, 1), then=then)
    assert not result.exact
    assert "lgamma: left to the CPU" in str(result)
    assert any(line.startswith("conv3d") and "can't hold" in line for line in result.unexplained)


@pytest.mark.parametrize(
    ("model", "path", "cause"),
    [
        (None, "mine.json", "model must be"),
        (torch.relu, "missing/mine.json", "a folder that exists"),
        (torch.relu, "mine.json", "needs a CUDA GPU"),
    ],
)
def test_a_bad_call_is_named_and_writes_nothing(tmp_path, monkeypatch, model, path, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(ulpscope.InputError, match=cause):
        record(model, torch.ones(1), path=tmp_path / path)
    assert not list(tmp_path.iterdir())


@pytest.mark.gpu
def test_a_recorded_model_has_the_gpus_bits_for_other_weights_and_data(tmp_path):
    def build(seed):
        layers = nn.Conv2d(24, 40, 3), nn.ReLU(), nn.Flatten(), nn.Linear(40 * 81, 700)
        data = seeded(nn.Conv2d(24, 21, 11), seed=seed).weight.detach()
        return seeded(nn.Sequential(*layers), seed=seed), data

    result = record(*build(0), path=tmp_path / "mine.json")
    assert result.exact, result
    model, x = build(1)
    with torch.no_grad():
        with ulpscope.emulate(result.path):
            emulated = model(x)
        assert torch.equal(model.cuda()(x.cuda()).cpu(), emulated)
