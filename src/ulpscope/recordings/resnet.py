"""ResNets (He et al., 2015) with random weights: the yardstick for recordings and benchmarks."""

from collections import OrderedDict
from collections.abc import Callable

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


class _Bottleneck(nn.Module):
    """With the stride on the 3×3 conv, as in torchvision, timm and transformers."""

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        outputs = 4 * width
        self.conv1, self.bn1 = _conv(inputs, width, 1, 1), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = _conv(width, width, 3, stride), nn.BatchNorm2d(width)
        self.conv3, self.bn3 = _conv(width, outputs, 1, 1), nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.downsample = None
        if inputs != outputs:
            shortcut = _conv(inputs, outputs, 1, stride)
            self.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(outputs))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        narrow = self.relu(self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x))))))
        residual = self.bn3(self.conv3(narrow))
        output: torch.Tensor = self.relu(residual + (self.downsample(x) if self.downsample else x))
        return output


def _conv(inputs: int, outputs: int, size: int, stride: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)


def resnet18(seed: int = 0) -> nn.Module:
    """In eval mode, with the usual layer names."""

    def stage(width: int) -> list[nn.Module]:
        return [_Block(max(64, width // 2), width), _Block(width, width)]

    return _resnet(stage, 512, seed)


def resnet50(seed: int = 0) -> nn.Module:
    """In eval mode, with the usual layer names."""

    def stage(width: int) -> list[nn.Module]:
        depth = {64: 3, 128: 4, 256: 6, 512: 3}[width]
        first = _Bottleneck(64, 64, 1) if width == 64 else _Bottleneck(2 * width, width, 2)
        return [first, *(_Bottleneck(4 * width, width, 1) for _ in range(depth - 1))]

    return _resnet(stage, 2048, seed)


def _resnet(stage: Callable[[int], list[nn.Module]], features: int, seed: int) -> nn.Module:
    with torch.random.fork_rng(devices=[]):  # building a layer draws from the global generator
        layers: OrderedDict[str, nn.Module] = OrderedDict(
            conv1=_conv(3, 64, 7, 2),
            bn1=nn.BatchNorm2d(64),
            relu=nn.ReLU(inplace=True),
            maxpool=nn.MaxPool2d(3, 2, 1),
        )
        for number, width in enumerate((64, 128, 256, 512), start=1):
            layers[f"layer{number}"] = nn.Sequential(*stage(width))
        layers.update(
            avgpool=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(features, 1000)
        )
    model = nn.Sequential(layers)
    generator = np.random.default_rng(seed)
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 or name == "fc.bias":
            terms = parameter[0].numel() if parameter.ndim > 1 else features
            values = generator.standard_normal(parameter.shape, np.float32) * (2 / terms) ** 0.5
            parameter.data = torch.from_numpy(values)
    return model.eval()
