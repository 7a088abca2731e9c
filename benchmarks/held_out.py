"""Models, outputs and bugs that the rules of `compare` were not tuned on. Keep it that way."""

import numpy as np
import torch
import transformers
from torch import nn
from torch.nn import functional

from benchmarks import planted
from benchmarks.planted import Change, after, editing
from benchmarks.pretrained import Subject, photographs, sentences

REPOSITORIES = {
    "distilbert": "distilbert/distilbert-base-uncased",
    "t5": "google-t5/t5-small",
    "dinov2": "facebook/dinov2-small",
}
# What a user might save, given a model's hidden states.
VIEWS = {
    "hidden states": lambda x: x,
    "unit embeddings": lambda x: functional.normalize(x.float().mean(1), dim=-1),
    "probabilities": lambda x: x[:, :4].float().softmax(-1),
}


def load(name, draw=2):
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    kind = transformers.T5EncoderModel if name == "t5" else transformers.AutoModel
    model = kind.from_pretrained(REPOSITORIES[name]).eval()
    if name == "dinov2":
        return Subject(model, (photographs(draw)[..., :112, :112],), {})
    return Subject(model, (), sentences(REPOSITORIES[name], draw))


def _larger_eps(norm):
    for name in vars(norm).keys() & {"eps", "variance_epsilon"}:
        setattr(norm, name, 1e-3)


def _swap_two_rows(weight):
    return weight[[1, 0, *range(2, len(weight))]]


def _stale_last_token(x):
    return torch.cat([x[:, :-1], x[:, -2:-1]], 1)


def bugs(name, model):
    """Each kind of bug, in a layer that is drawn at random."""
    modules = [(path, each) for path, each in model.named_modules() if "pooler" not in path]
    linears = [path for path, each in modules if isinstance(each, nn.Linear)]
    norms = [path for path, each in modules if "LayerNorm" in type(each).__name__]
    kinds = {
        "eps is 1e-3": (norms, _larger_eps),
        "a norm's weight is lost": (norms, editing("weight", torch.ones_like)),
        "a weight is 1% too large": (linears, editing("weight", lambda w: w * 1.01)),
        "two channels are swapped": (linears, editing("weight", _swap_two_rows)),
        "outputs are clamped": (linears, after(lambda x: x.clamp(max=x.max() * 0.9))),
        "the last token is stale": (linears, after(_stale_last_token)),
        "a last column is unwritten": (linears, after(planted.zero_last_column)),
    }
    rng = np.random.default_rng(0)
    return [
        Change(name, kind, str(rng.choice(paths)), plant) for kind, (paths, plant) in kinds.items()
    ]


def harmless():
    """The changes that fit any model."""
    return [each for each in planted.HARMLESS if each.model == "minilm"]
