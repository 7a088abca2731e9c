"""Examples that are made on the spot: A on the CPU, and B on the chosen device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch.nn import functional

from ulpscope.analysis.diagnose import Diagnosis
from ulpscope.analysis.diagnose.procedure import diagnose_on
from ulpscope.analysis.measures import in_float64
from ulpscope.analysis.runs.running import Inputs
from ulpscope.analysis.sides import Side, as_side
from ulpscope.analysis.verdicts import Precision
from ulpscope.lab import Device, Flags, Provenance, cpu_device, normal
from ulpscope.scenarios.diagnose.layer import ConvArguments, LayerTensors
from ulpscope.scenarios.your_model.examples import cnn
from ulpscope.traces.flags import DEFAULT_FLAGS, NO_TF32

Conv = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

_INPUT_SHAPE, _WEIGHT_SHAPE = (2, 64, 16, 16), (64, 64, 3, 3)
_plain_conv: Conv = partial(functional.conv2d, padding=1)


def _repeats_the_edge(input: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    widened = torch.cat([input, input[..., -1:]], dim=-1)
    return _plain_conv(widened, weight)[..., :-1]


@dataclass(frozen=True)
class Example:
    label: str
    story: str
    on_device: Conv = _plain_conv
    flags: Flags = DEFAULT_FLAGS
    scale: float = 1
    precision: Precision = "tf32"  # the coarsest format that its flags allow


EXAMPLES = {
    "tf32": Example("Default flags", "One conv with PyTorch's default flags."),
    "float32": Example(
        "TF32 off", "One conv with TF32 turned off.", flags=NO_TF32, precision="fp32"
    ),
    "planted-bug": Example(
        "A planted bug",
        "One conv with a planted bug: B pads its right edge with the last column, not with zeros.",
        _repeats_the_edge,
    ),
    "overflow": Example(
        "An overflow",
        "One conv with large inputs, whose output B stores as float16.",
        lambda input, weight: _plain_conv(input, weight).half(),
        scale=1024,
    ),
}


@dataclass(frozen=True)
class Made:
    sides: tuple[Side, ...]  # A, B and the float64 reference
    layer: LayerTensors
    provenance: Provenance


def make_example(name: str, device: Device) -> Made:
    example, rng = EXAMPLES[name], np.random.default_rng(0)
    operands = normal(rng, *_INPUT_SHAPE) * example.scale, normal(rng, *_WEIGHT_SHAPE)
    on_device = device.run(example.on_device, *operands, flags=example.flags)
    on_cpu = cpu_device().run(_plain_conv, *operands)
    outputs = on_cpu.value, on_device.value, in_float64(_plain_conv, *operands)
    input, weight = (as_side(each, "an operand") for each in operands)
    return Made(
        tuple(as_side(each, "an output") for each in outputs),
        LayerTensors(input, weight, arguments=ConvArguments(padding=1)),
        on_device.provenance,
    )


def example_report(device: Device, *, timings: bool = True) -> Diagnosis:
    """The built-in classifier of the page "Your model", diagnosed."""
    with torch.random.fork_rng(devices=[]):  # building a layer draws from the global generator
        model, images = cnn()
    return diagnose_on(device, model, Inputs((images,), {}), timings)
