"""A team's file of models, small enough for tests."""

import sys
from typing import Literal

import torch
from torch import nn

import ulpscope

LABELS = torch.arange(16) % 10


def network(dropout=0.0):
    torch.manual_seed(1)
    return nn.Sequential(
        nn.Conv2d(64, 64, 3, padding=1, bias=False),
        nn.BatchNorm2d(64),
        nn.ReLU(inplace=True),
        nn.Dropout(dropout),
        nn.Flatten(),
        nn.Linear(64 * 16 * 16, 10),
    )


def images(batch):
    return torch.randn(16, 64, 16, 16, generator=torch.Generator().manual_seed(2))[:batch]


def accuracy(scores):
    return (scores.argmax(1) == LABELS[: len(scores)]).float().mean()


@ulpscope.scenario(metric=accuracy)
def classifier(batch: Literal[1, 2, 16] = 2, channels_last: bool = False):
    """Our *classifier*, <b>on</b> [random](https://example.com) images."""
    print("Building", batch, channels_last, file=sys.stderr)
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return network().eval(), images(batch).contiguous(memory_format=layout)


@ulpscope.scenario
def in_training(dropout: Literal[0.0, 0.5] = 0.0):
    """Nobody called eval."""
    return network(dropout), images(2)


@ulpscope.scenario
def function(batch: Literal[4, 8] = 8, activation: Literal["gelu", None] = "gelu"):
    """A function of keywords, around a module."""
    layer = nn.Linear(128, 64)

    def embed(x, scale):
        hidden = layer(x)
        return {"mask": x > 0, "vectors": (hidden.tanh() if activation else hidden) * scale}

    return embed, {"x": torch.randn(batch, 128), "scale": 3.0}


@ulpscope.scenario
def broken():
    """It fails as it is built."""
    raise ValueError("no <b>weights</b>")
