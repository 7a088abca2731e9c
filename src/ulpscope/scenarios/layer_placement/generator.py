"""The reported generator: eight layers that turn ten numbers into a 28×28 picture."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch


@dataclass(frozen=True)
class LayerRecipe:
    """A layer as data, so that the page's module and the code that it shows can't differ."""

    name: str
    kind: str  # its class in torch.nn
    arguments: tuple[int, ...] = ()
    options: dict[str, Any] = field(default_factory=dict, compare=False)

    @property
    def is_conv(self) -> bool:
        return self.kind == "ConvTranspose2d"

    @property
    def has_weights(self) -> bool:
        """A layer without weights has no device of its own: it runs wherever its input is."""
        return self.kind not in ("ReLU", "Sigmoid")

    @property
    def code(self) -> str:
        options = (f"{name}={value}" for name, value in self.options.items())
        return f"nn.{self.kind}({', '.join([*map(str, self.arguments), *options])})"


_CONV_OPTIONS = {"stride": 2, "bias": False}
LAYERS = (
    LayerRecipe("conv1", "ConvTranspose2d", (10, 32, 4), _CONV_OPTIONS),
    LayerRecipe("norm1", "BatchNorm2d", (32,)),
    LayerRecipe("relu1", "ReLU"),
    LayerRecipe("conv2", "ConvTranspose2d", (32, 32, 6), _CONV_OPTIONS),
    LayerRecipe("norm2", "BatchNorm2d", (32,)),
    LayerRecipe("relu2", "ReLU"),
    LayerRecipe("conv3", "ConvTranspose2d", (32, 1, 6), _CONV_OPTIONS),
    LayerRecipe("sigmoid", "Sigmoid"),
)
LAYER_NAMES = tuple(layer.name for layer in LAYERS)


def draw_weights_and_input(model: torch.nn.Sequential, seed: int) -> torch.Tensor:
    """Give the convolutions unit-normal weights, and return a uniform input."""
    rng = np.random.default_rng(seed)
    for layer in model:
        if isinstance(layer, torch.nn.ConvTranspose2d):
            drawn = rng.standard_normal(tuple(layer.weight.shape), dtype=np.float32)
            layer.weight.data.copy_(torch.from_numpy(drawn))
    return torch.from_numpy(rng.random((1, 10, 1, 1), dtype=np.float32))


def build_generator(seed: int) -> tuple[torch.nn.Sequential, torch.Tensor]:
    """The model and its input, on the CPU. Batch norm uses the input's own statistics."""
    # The constructors draw from torch's global generator.
    with torch.random.fork_rng(devices=[]):
        modules = [getattr(torch.nn, each.kind)(*each.arguments, **each.options) for each in LAYERS]
    model = torch.nn.Sequential(*modules).requires_grad_(False)
    return model, draw_weights_and_input(model, seed)


def activations(model: torch.nn.Sequential, x: torch.Tensor) -> list[torch.Tensor]:
    """Each layer's input, and then the output."""
    found = [x]
    for module in model:
        found.append(module(found[-1]))
    return found
