"""ResNet-18 (He et al., 2015) with random weights: the yardstick for recordings and benchmarks."""

from collections import OrderedDict

import numpy as np
import torch
from torch import nn


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.conv1, self.bn1 = _conv(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = _conv(outputs, outputs, 3, 1), nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = None
        if inputs != outputs:
            self.downsample = nn.Sequential(_conv(inputs, outputs, 1, 2), nn.BatchNorm2d(outputs))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        residual = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        output: torch.Tensor = self.relu(residual + (self.downsample(x) if self.downsample else x))
        return output


def _conv(inputs: int, outputs: int, size: int, stride: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)


def resnet18(seed: int = 0) -> nn.Module:
    """In eval mode, with the usual layer names."""
    with torch.random.fork_rng(devices=[]):  # building a layer draws from the global generator
        layers: OrderedDict[str, nn.Module] = OrderedDict(
            conv1=_conv(3, 64, 7, 2),
            bn1=nn.BatchNorm2d(64),
            relu=nn.ReLU(inplace=True),
            maxpool=nn.MaxPool2d(3, 2, 1),
        )
        for number, width in enumerate((64, 128, 256, 512), start=1):
            blocks = _Block(max(64, width // 2), width), _Block(width, width)
            layers[f"layer{number}"] = nn.Sequential(*blocks)
        layers.update(
            avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(512, 1000)
        )
    model = nn.Sequential(layers)
    generator = np.random.default_rng(seed)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 or name == "fc.bias":
            terms = parameter[0].numel() if parameter.ndim > 1 else 512
            values = generator.standard_normal(parameter.shape, np.float32) * (2 / terms) ** 0.5
            parameter.data = torch.from_numpy(values)
    return model.eval()
