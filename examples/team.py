"""Three pretrained models. Run `ulpscope app --models examples/team.py`, with `.[benchmark]`."""

from typing import Literal

import torch
from sklearn.datasets import load_sample_images
from transformers import AutoModel, AutoTokenizer, GPT2LMHeadModel, ResNetForImageClassification

import ulpscope

TEXTS = ["The ferry left before dawn.", "Add the flour a little later.", "Why do cats sleep so?"]


@ulpscope.scenario
def resnet50(batch: Literal[1, 4, 24] = 4, channels_last: bool = False):
    """ResNet-50, on crops of two photographs."""
    photos = torch.stack([*map(torch.tensor, load_sample_images().images)]).permute(0, 3, 1, 2)
    crops = [photos[..., y : y + 224, x : x + 224] for y in (0, 99, 198) for x in (0, 99, 198, 297)]
    layout = torch.channels_last if channels_last else torch.contiguous_format
    images = ((torch.cat(crops)[:batch] / 255 - 0.45) / 0.225).contiguous(memory_format=layout)
    return ResNetForImageClassification.from_pretrained("microsoft/resnet-50"), images


@ulpscope.scenario
def minilm():
    """MiniLM's embedding of each token in three sentences."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokens = AutoTokenizer.from_pretrained(name)(TEXTS, padding=True, return_tensors="pt")
    return AutoModel.from_pretrained(name), tokens


@ulpscope.scenario(metric=lambda output: output.loss)
def distilgpt2():
    """DistilGPT-2's scores for the next token. The metric is its loss."""
    name = "distilbert/distilgpt2"
    ids = torch.tensor([each[:6] for each in AutoTokenizer.from_pretrained(name)(TEXTS).input_ids])
    return GPT2LMHeadModel.from_pretrained(name), {"input_ids": ids, "labels": ids}
