"""The two models that the page shows when it is given no file. They are written as a user's are."""

from typing import Literal

import numpy as np
from torch import Tensor, nn
from torch.nn import functional

from ulpscope.lab.draws import default_weights, normal
from ulpscope.scenarios.your_model.catalog import scenario

_WIDTH, _HEADS, _CLASSES = 128, 4, 10


@scenario
def cnn(batch: Literal[1, 4, 16] = 16) -> tuple[nn.Module, Tensor]:
    """A built-in example: a small image classifier, with random weights and random images."""
    model = nn.Sequential()
    for number, (inputs, outputs) in enumerate(((3, 32), (32, 64), (64, _WIDTH)), 1):
        model.add_module(f"conv{number}", nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False))
        model.add_module(f"norm{number}", nn.BatchNorm2d(outputs))
        model.add_module(f"relu{number}", nn.ReLU())
    model.add_module("flatten", nn.Flatten())
    model.add_module("head", nn.Linear(_WIDTH * 4 * 4, _CLASSES, bias=False))
    return with_random_values(model, batch, 3, 32, 32)


@scenario
def transformer(batch: Literal[1, 4, 16] = 16) -> tuple[nn.Module, Tensor]:
    """A built-in example: a small transformer that labels each token, with random weights."""
    model = nn.Sequential()
    model.add_module("blocks", nn.Sequential(Block(), Block()))
    model.add_module("head", nn.Linear(_WIDTH, _CLASSES, bias=False))
    return with_random_values(model, batch, 16, _WIDTH)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(_WIDTH), nn.LayerNorm(_WIDTH)
        self.queries_keys_values = nn.Linear(_WIDTH, 3 * _WIDTH, bias=False)
        self.up = nn.Linear(_WIDTH, 4 * _WIDTH, bias=False)
        self.down = nn.Linear(4 * _WIDTH, _WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.queries_keys_values(self.norm1(x)).unflatten(-1, (3, _HEADS, -1))
        attended = functional.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4))
        x = x + attended.transpose(1, 2).flatten(2)
        return x.add(self.down(functional.gelu(self.up(self.norm2(x)))))


def with_random_values(model: nn.Module, *input_shape: int) -> tuple[nn.Module, Tensor]:
    """NumPy draws the same numbers on every CPU, and PyTorch does not."""
    rng = np.random.default_rng(0)
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.data = default_weights(rng, weight[0].numel(), *weight.shape)
    return model.eval(), normal(rng, *input_shape)
