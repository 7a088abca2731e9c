"""Small training runs, whose weights and data are the same on every machine."""

from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from ulpscope.recordings.networks import seeded
from ulpscope.scenarios.training_drift import problem
from ulpscope.scenarios.training_drift.params import Params


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def _block(width):
    wide = nn.Linear(width, 4 * width), nn.GELU(), nn.Dropout(0.1), nn.Linear(4 * width, width)
    return Residual(nn.LayerNorm(width), *wide)


def _encoder():
    layer = nn.TransformerEncoderLayer(64, 4, 128, 0.0, "gelu", batch_first=True)
    return nn.TransformerEncoder(layer, 2), nn.Flatten(), nn.Dropout(0.1), nn.Linear(1024, 10)


def _convs():
    convs = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 3), nn.ReLU()
    return *convs, nn.Flatten(), nn.Dropout(0.1), nn.Linear(800, 10)


# The layers, one sample's shape, and the optimizer.
RUNS = {
    "classifier": (
        lambda: (nn.Linear(100, 256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 10)),
        (100,),
        lambda weights: torch.optim.Adam(weights, 3e-3),
    ),
    "residual": (
        lambda: (nn.Linear(20, 64), _block(64), _block(64), nn.LayerNorm(64), nn.Linear(64, 10)),
        (20,),
        lambda weights: torch.optim.AdamW(weights, 1e-3),
    ),
    "regression": (
        lambda: (nn.Linear(13, 50), nn.SiLU(), nn.Dropout(0.1), nn.Linear(50, 1)),
        (13,),
        lambda weights: torch.optim.SGD(weights, 0.02, momentum=0.9),
    ),
    "transformer": (_encoder, (16, 64), lambda weights: torch.optim.AdamW(weights, 1e-3)),
    "cnn": (_convs, (3, 16, 16), lambda weights: torch.optim.SGD(weights, 0.02, momentum=0.9)),
}
EXACT = "classifier", "residual", "regression"
BATCH = 96
RECORDING = Path(__file__).parents[1] / "data" / "trainings_h100.json"
DRIFT_POINTS = problem.draw_points(Params().points)
# Seeds and numbers of epochs, of runs whose digests are stored. None was used to find a rule.
SHORT_DRIFT, LONG_DRIFTS = (9100, 12), ((9101, 2000), (9102, 2000), (9103, 2000))


def build(name, seed, device="cpu"):
    layers, _, optimizer = RUNS[name]
    model = seeded(nn.Sequential(*layers()), seed=seed).train().to(device)
    return model, optimizer(model.parameters())


def batches(name, seed, count, device="cpu"):
    shape = count, BATCH, *RUNS[name][1]
    xs = np.random.default_rng(seed).random(shape, np.float32) - np.float32(0.5)
    flat = xs.reshape(count, BATCH, -1)
    ys = flat[..., :1] * flat[..., 1:2] if name == "regression" else flat[..., :10].argmax(-1)
    return [
        [torch.tensor(each, device=device) for each in pair] for pair in zip(xs, ys, strict=True)
    ]


def step(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = (functional.mse_loss if y.is_floating_point() else functional.cross_entropy)(model(x), y)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss


def train(model, optimizer, data, seed):
    """The weights after a step on each batch."""
    torch.manual_seed(seed)
    for x, y in data:
        step(model, optimizer, x, y)
    return torch.cat([each.detach().flatten() for each in model.parameters()])


def drift(seed, epochs, device="cpu"):
    """The Training drift problem at its default sizes, with its weights drawn on the device."""
    params = Params()
    torch.manual_seed(seed)
    weights = problem.draw_weights(params.width, params.depth, device)
    training = problem.Training(*weights, *DRIFT_POINTS, params.learning_rate)
    for _ in range(epochs):
        training.train_one_epoch()
    return torch.cat([each.detach().flatten() for each in training.u.weights + training.v.weights])
