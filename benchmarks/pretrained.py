"""Pretrained models with real inputs. The weights come from the Hugging Face hub."""

from dataclasses import dataclass, replace

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from sklearn.datasets import load_sample_images
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ulpscope.recordings.resnet import resnet18

REPOSITORIES = {
    "distilgpt2": "distilbert/distilgpt2",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "resnet18": "timm/resnet18.a1_in1k",
}
SENTENCES = (
    "The ferry left before dawn, and by noon the islands had sunk below the horizon behind it.",
    "Add the flour slowly, or the sauce will turn lumpy.",
    "Nobody in the village could remember a winter when the lake had frozen from shore to shore.",
    "The committee will meet again on Thursday.",
    "A compiler may reorder these two additions, because it assumes that the result is the same.",
    "She repaired the clock with a hairpin and some oil.",
    "Prices rose by 4.2% in March, the steepest climb since records began in 1987, officials said.",
    "Why do cats sleep so much during the day?",
)
_PRODUCTS = (functional.linear, torch.addmm, torch.matmul, torch.Tensor.matmul, torch.conv2d)


@dataclass(frozen=True)
class Subject:
    """A model in eval mode, which is called as `model(*inputs, **keyword_inputs)`."""

    model: nn.Module
    inputs: tuple
    keyword_inputs: dict

    def run(self):
        """The logits, or MiniLM's last hidden state."""
        dtype = next(self.model.parameters()).dtype
        with torch.no_grad(), _Float32Accumulators():
            inputs = (x.to(dtype) if x.is_floating_point() else x for x in self.inputs)
            output = self.model(*inputs, **self.keyword_inputs)
        return output if isinstance(output, torch.Tensor) else output[0]

    def rows(self, index):
        """The same model, with part of the batch."""
        return replace(
            self,
            inputs=tuple(each[index] for each in self.inputs),
            keyword_inputs={name: each[index] for name, each in self.keyword_inputs.items()},
        )


class _Float32Accumulators(TorchFunctionMode):
    """Half-precision products add up in float32, as on a GPU. Many CPUs' own are very slow."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function not in _PRODUCTS or arguments[0].element_size() != 2:
            return function(*arguments, **(keywords or {}))
        widened = (x.float() if isinstance(x, torch.Tensor) else x for x in arguments)
        return function(*widened, **(keywords or {})).to(arguments[0].dtype)


def load(name, draw=0):
    """One of `REPOSITORIES`, with a batch of two. Each `draw` from 0 to 3 gives other inputs."""
    if name == "resnet18":
        model = resnet18()
        model.load_state_dict(load_file(hf_hub_download(REPOSITORIES[name], "model.safetensors")))
        return Subject(model, (photographs(draw),), {})
    transformers.logging.disable_progress_bar()
    if name == "distilgpt2":
        model = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORIES[name])
        model.config.use_cache = False
    else:
        model = transformers.AutoModel.from_pretrained(REPOSITORIES[name])
    return Subject(model.eval(), (), sentences(REPOSITORIES[name], draw))


def sentences(repository, draw):
    """A long sentence, and a short one with padding after it."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(SENTENCES[2 * draw : 2 * draw + 2], padding=True, return_tensors="pt")
    return {key: batch[key] for key in ("input_ids", "attention_mask")}


def photographs(draw):
    """A crop of each of scikit-learn's two sample photographs, normalised as for ImageNet."""
    top, left = 50 * draw, 60 + 100 * draw
    crops = np.stack(load_sample_images().images)[:, top : top + 224, left : left + 224]
    normalised = (crops / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return torch.from_numpy(normalised).permute(0, 3, 1, 2).float().contiguous()
