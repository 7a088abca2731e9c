"""Well-known networks with seeded random weights, which have the same bits on every machine.

The shipped recording holds their plans. All but the ResNets need the transformers package.
"""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ulpscope.errors import InputError
from ulpscope.ops.dot.call import DotCall, Layout
from ulpscope.ops.dot.geometry import Bmm, Linear
from ulpscope.recordings.resnet import resnet18, resnet50

RESNETS = {"resnet-18": resnet18, "resnet-50": resnet50}
# For each: the class in transformers, and where its published configuration is not the default.
TRANSFORMERS: dict[str, tuple[str, dict[str, Any]]] = {
    "gpt-2": ("GPT2LMHeadModel", {}),
    "minilm": (
        "BertModel",
        {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6},
    ),
    "smollm2": (
        "LlamaForCausalLM",
        {
            "vocab_size": 49152,
            "hidden_size": 576,
            "intermediate_size": 1536,
            "num_hidden_layers": 30,
            "num_attention_heads": 9,
            "num_key_value_heads": 3,
            "max_position_embeddings": 8192,
            "rms_norm_eps": 1e-5,
            "rope_theta": 100_000.0,
            "tie_word_embeddings": True,
        },
    ),
}
_SMALLEST_VOCABULARY = 30_522  # MiniLM's
# Their linears, as inputs, outputs, whether there is a bias, and the weight's layout.
_LINEARS: list[tuple[int, int, bool, Layout]] = [
    *((768, outputs, True, "weight.T") for outputs in (768, 2304, 3072)),  # GPT-2
    (3072, 768, True, "weight.T"),
    (768, 50257, False, ""),
    *((384, outputs, True, "") for outputs in (384, 1536)),  # MiniLM
    (1536, 384, True, ""),
    *((576, outputs, False, "") for outputs in (192, 576, 1536, 49152)),  # SmolLM2
    (1536, 576, False, ""),
]
_PRECISIONS = [("fp32", False), ("fp32", True), ("fp16", False), ("bf16", False)]
MOST_ROWS = 256


def transformer_calls() -> Iterator[DotCall]:
    """The linears of `TRANSFORMERS`, in every precision. Rows are batch size times tokens."""
    for (inputs, outputs, bias, layout), (dtype, tf32) in product(_LINEARS, _PRECISIONS):
        for rows in range(1, MOST_ROWS + 1):
            yield DotCall(Linear((rows, inputs), (outputs, inputs)), dtype, tf32, bias, layout)


def batched_calls() -> Iterator[DotCall]:
    """The two products of attention that is written out, at common sizes."""
    sizes = product((8, 12, 16, 24, 32, 48, 96), (16, 32, 64, 128), (32, 64), _PRECISIONS)
    for heads, tokens, width, (dtype, tf32) in sizes:
        scores = Bmm((heads, tokens, width), (heads, tokens, width))
        mixing = Bmm((heads, tokens, tokens), (heads, width, tokens))
        yield DotCall(scores, dtype, tf32)
        yield from (DotCall(each, dtype, tf32, layout="weight.T") for each in (scores, mixing))


def network(
    name: str, dtype: torch.dtype = torch.float32, seed: int = 0, layers: int | None = None
) -> nn.Module:
    """In eval mode. With fewer `layers` a transformer is quicker, and makes the same calls."""
    if name in RESNETS:
        return seeded(RESNETS[name](), dtype, seed)
    kind, settings = TRANSFORMERS[name]
    depth = {"num_hidden_layers": layers} if layers else {}
    return from_transformers(kind, dtype, seed, **settings | depth)


def network_input(
    name: str, dtype: torch.dtype = torch.float32, seed: int = 0, batch: int = 1, tokens: int = 32
) -> Tensor:
    """Token ids for a name in `TRANSFORMERS`, and 224×224 images for any other."""
    generator = np.random.default_rng([seed, 1])
    if name in TRANSFORMERS:
        return torch.from_numpy(generator.integers(_SMALLEST_VOCABULARY, size=(batch, tokens)))
    return _uniform(generator, (batch, 3, 224, 224), 2.0).to(dtype)


def from_transformers(
    kind: str, dtype: torch.dtype = torch.float32, seed: int = 0, **settings: Any
) -> nn.Module:
    """Any model class of transformers, such as "ViTForImageClassification", with seeded weights."""
    try:
        import transformers
    except ImportError:
        raise InputError(f"{kind} needs transformers: pip install transformers") from None
    model_class = getattr(transformers, kind)
    with torch.random.fork_rng(devices=[]):  # building a layer draws from the global generator
        return seeded(model_class(model_class.config_class(**settings)), dtype, seed)


def seeded(model: nn.Module, dtype: torch.dtype = torch.float32, seed: int = 0) -> nn.Module:
    """Draw every weight and batch-norm statistic anew, in place, and switch to eval mode."""
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        # A generator for each name, so that the order of the layers' attributes does not matter.
        generator = np.random.default_rng([seed, *name.encode()])
        if name.endswith("inv_freq"):
            # Rotary frequencies stay float32. They come from `pow`, whose last bit depends on the
            # CPU, so that bit is rounded away.
            tensor.data = tensor.bfloat16().float()
        elif isinstance(tensor, nn.Parameter) or name.endswith(("running_mean", "running_var")):
            is_matrix = tensor.ndim > 1
            values = _uniform(
                generator, tensor.shape, math.sqrt(3 / tensor[0].numel()) if is_matrix else 0.25
            )
            is_scale = not is_matrix and name.endswith(("weight", "running_var"))
            tensor.data = (values + 1 if is_scale else values).to(dtype)
    return model.eval()


def _uniform(generator: np.random.Generator, shape: tuple[int, ...], limit: float) -> Tensor:
    values = generator.random(shape, np.float32)
    values -= np.float32(0.5)
    values *= np.float32(2 * limit)
    return torch.from_numpy(values)
