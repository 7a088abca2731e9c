"""The reported generator, eight layers that make a 28×28 picture, and where each layer goes."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from ulpscope.lab import normal, worst_gap
from ulpscope.lab.parameters import choice, random_seed, switch

LAYER_NAMES = ("conv1", "norm1", "relu1", "conv2", "norm2", "relu2", "conv3", "sigmoid")


def _place(default: str, layer: str) -> Any:
    return choice(default, {"cpu": "CPU", "gpu": "GPU"}, layer, f"Where the {layer} runs.")


@dataclass(frozen=True)
class Params:
    conv1: str = _place("gpu", "first ConvTranspose2d")
    norm1: str = _place("cpu", "first BatchNorm2d")
    relu1: str = _place("cpu", "first ReLU")
    conv2: str = _place("cpu", "second ConvTranspose2d")
    norm2: str = _place("cpu", "second BatchNorm2d")
    relu2: str = _place("cpu", "second ReLU")
    conv3: str = _place("cpu", "third ConvTranspose2d")
    sigmoid: str = _place("cpu", "Sigmoid")
    leave_out_transfers: bool = switch(
        False,
        "Leave out the transfers",
        "Put the input on the first layer's device, and never move the data again.",
    )
    conv_tf32: bool = switch(
        True,
        "Allow TF32 in convolutions",
        "A faster GPU mode that shortens inputs. It is on by default.",
    )
    seed: int = random_seed()

    @property
    def on_gpu(self) -> tuple[str, ...]:
        return tuple(name for name in LAYER_NAMES if getattr(self, name) == "gpu")


def placing(*on_gpu: str) -> dict[str, str]:
    """The parameter values that put these layers, and no others, on the GPU."""
    return {name: "gpu" if name in on_gpu else "cpu" for name in LAYER_NAMES}


def build_generator(seed: int) -> tuple[nn.Sequential, torch.Tensor]:
    """The model and its input, on the CPU. Batch norm uses the input's own statistics."""
    with torch.random.fork_rng(devices=[]):  # the constructors draw from torch's global generator
        layers = OrderedDict(
            conv1=nn.ConvTranspose2d(10, 32, 4, stride=2, bias=False),
            norm1=nn.BatchNorm2d(32),
            relu1=nn.ReLU(),
            conv2=nn.ConvTranspose2d(32, 32, 6, stride=2, bias=False),
            norm2=nn.BatchNorm2d(32),
            relu2=nn.ReLU(),
            conv3=nn.ConvTranspose2d(32, 1, 6, stride=2, bias=False),
            sigmoid=nn.Sigmoid(),
        )
    model, rng = nn.Sequential(layers).requires_grad_(False), np.random.default_rng(seed)
    for layer in model:
        if isinstance(layer, nn.ConvTranspose2d):
            layer.weight.copy_(normal(rng, *layer.weight.shape))
    return model, torch.from_numpy(rng.random((1, 10, 1, 1), dtype=np.float32))


def activations(model: nn.Sequential, x: torch.Tensor) -> list[torch.Tensor]:
    """Each layer's input, and then the output."""
    found = [x]
    for module in model:
        found.append(module(found[-1]))
    return found


def run_placed(params: Params, device: torch.device) -> dict[str, float]:
    """Run each layer where `params` puts it, and compare the picture with the CPU's."""
    torch.backends.cudnn.allow_tf32 = params.conv_tf32
    model, x = build_generator(params.seed)
    expected, transfers = model(x), 0
    for name, layer in model.named_children():
        place = device if getattr(params, name) == "gpu" else "cpu"
        layer.to(place)
        if not params.leave_out_transfers:
            x, came_from = x.to(place), x.device
            transfers += x.device != came_from
        elif name == "conv1":
            x = x.to(place)  # the input starts there, and never moves
        try:
            x = layer(x)
        except RuntimeError as error:
            print(f"PyTorch stopped at {name}:\n{error}")
            return {"transfers": transfers}
    if not params.leave_out_transfers:
        transfers += x.device != expected.device
    return {"max_abs": worst_gap(x.cpu(), expected), "transfers": transfers}
