"""The models that `benchmarks.your_model` serves. Their weights are random, so none is fetched."""

from typing import Literal

import torch
import transformers
from torch import nn

import ulpscope
from ulpscope.recordings.resnet import resnet18 as make_resnet18
from ulpscope.recordings.resnet import resnet50 as make_resnet50

# Each copy is another setting, so the server has kept nothing of it.
Copy = Literal[0, 1, 2, 3, 4, 5, 6, 7]


@ulpscope.scenario
def resnet18(batch: Literal[1, 4, 16] = 4, copy: Copy = 0):
    return make_resnet18().eval(), torch.randn(batch, 3, 224, 224)


@ulpscope.scenario
def stack(layers: Literal[100, 1000] = 100, copy: Copy = 0):
    parts = [nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64)) for _ in range(layers // 2)]
    return nn.Sequential(*parts), torch.randn(8, 64)


@ulpscope.scenario
def resnet50():
    return make_resnet50().eval(), torch.randn(24, 3, 224, 224)


@ulpscope.scenario
def minilm():
    config = transformers.BertConfig(
        hidden_size=384, num_hidden_layers=6, num_attention_heads=12, intermediate_size=1536
    )
    return transformers.BertModel(config).eval(), {"input_ids": torch.randint(30000, (8, 32))}


@ulpscope.scenario(metric=lambda output: output.loss)
def distilgpt2():
    ids = torch.randint(50000, (4, 16))
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
    return model.eval(), {"input_ids": ids, "labels": ids}
