"""Where each layer goes."""

from dataclasses import dataclass
from typing import Any

from ulpscope.lab import Flags
from ulpscope.lab.parameters import choice, random_seed, switch
from ulpscope.scenarios.layer_placement.generator import LAYER_NAMES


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

    @property
    def flags(self) -> Flags:
        return Flags(conv_tf32=self.conv_tf32)


def placing(*on_gpu: str) -> dict[str, str]:
    """The parameter values that put these layers, and no others, on the GPU."""
    return {name: "gpu" if name in on_gpu else "cpu" for name in LAYER_NAMES}
