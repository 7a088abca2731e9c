"""Whole networks, with weights and inputs that no recording saw."""

from pathlib import Path

import torch

from ulpscope.recordings import networks

_CLASSES = {"mobilenet-v2": "MobileNetV2ForImageClassification", "vit": "ViTForImageClassification"}
# Each with its dtype. The last three need a recording of their own.
NETWORKS = {
    "resnet-18": torch.float32,
    "resnet-50": torch.float32,
    "minilm": torch.float32,
    "gpt-2": torch.float32,
    "smollm2": torch.bfloat16,
    "gpt-2 decoding": torch.float32,
    "smollm2 decoding": torch.bfloat16,
    "mobilenet-v2": torch.float32,
    "vit": torch.float32,
    "gpt-2 float16": torch.float16,
}
RECORDED = [*NETWORKS][-3:]
RECORDING = Path(__file__).parents[1] / "data" / "networks_h100.json"


def build(name, seed=7, layers=None):
    """The model and its input."""
    dtype, name = NETWORKS[name], name.split()[0]
    if name in _CLASSES:
        depth = {"num_hidden_layers": layers} if layers and name == "vit" else {}
        model = networks.from_transformers(_CLASSES[name], dtype, seed, num_labels=1000, **depth)
    else:
        model = networks.network(name, dtype, seed, layers)
    return model, networks.network_input(name, dtype, seed, tokens=23)


@torch.no_grad()
def output_of(name, model, input):
    """When decoding, the last token is run alone, with the others' keys and values cached."""
    if name.endswith("decoding"):
        start = model(input[:, :-1])
        return model(input[:, -1:], past_key_values=start.past_key_values)[0]
    output = model(input)
    return output if isinstance(output, torch.Tensor) else output[0]
