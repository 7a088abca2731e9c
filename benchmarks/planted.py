"""Bugs and harmless changes to plant in the models of `pretrained.py`.

`change.applied_to(subject)` is a changed copy, and `change.output(subject)` is what it returns.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import nn
from torch.nn import functional

from benchmarks.pretrained import Subject


@dataclass(frozen=True)
class Change:
    model: str
    name: str
    layer: str  # the path of the module that `plant` alters; "" for the whole model
    plant: Callable[[nn.Module], object]
    precision: str = "fp32"  # the coarsest format that either side computes in
    run: Callable[[Subject], torch.Tensor] = Subject.run

    def applied_to(self, subject):
        model = copy.deepcopy(subject.model)
        self.plant(model.get_submodule(self.layer))
        return replace(subject, model=model)

    def output(self, subject):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return self.run(self.applied_to(subject))


def setting(**attributes):
    """Sets the attributes on each module that has them."""

    def plant(root):
        for module in root.modules():
            for name in attributes.keys() & vars(module).keys():
                setattr(module, name, attributes[name])

    return plant


def replacing(name, module):
    return lambda parent: setattr(parent, name, module)


def editing(name, edit):
    """Replaces a parameter or buffer by `edit` of it."""

    def plant(module):
        tensor = getattr(module, name)
        tensor.data = edit(tensor.data).contiguous()

    return plant


def after(edit):
    return lambda module: module.register_forward_hook(lambda _, __, output: edit(output))


def before(edit):
    return lambda module: module.register_forward_pre_hook(lambda _, x: (edit(x[0]), *x[1:]))


def unbiased_variance(norm):
    norm.forward = lambda x: (
        (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + norm.eps).sqrt() * norm.weight
        + norm.bias
    )


def zero_last_column(x):
    return torch.cat([x[..., :-1], torch.zeros_like(x[..., -1:])], -1)


def ignoring_the_mask(model):
    model.register_forward_pre_hook(
        lambda _, x, keywords: (x, keywords | {"attention_mask": None}), with_kwargs=True
    )


def tf32_products(model):
    def rounded(x):
        # Adding half a step to the bits and cutting the rest rounds to nearest, ties away.
        return ((x.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)

    for module in model.modules():
        if type(module).__name__ in ("Linear", "Conv1D", "Conv2d"):
            module.weight = nn.Parameter(rounded(module.weight.data))
            before(rounded)(module)


def norms_by_hand(model):
    def by_hand(norm):
        def forward(x):
            centred = x - x.mean(-1, True)
            scale = torch.rsqrt(centred.square().mean(-1, True) + norm.eps)
            return centred * (scale * norm.weight) + norm.bias

        return forward

    for module in model.modules():
        if isinstance(module, nn.LayerNorm):
            module.forward = by_hand(module)


def split_sums(model):
    """Each linear layer adds two halves, as tensor parallelism and split-K kernels do."""

    def in_halves(layer):
        def forward(x):
            halves = zip(x.chunk(2, -1), layer.weight.chunk(2, -1), strict=True)
            total = sum(functional.linear(*half) for half in halves)
            return total if layer.bias is None else total + layer.bias

        return forward

    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.forward = in_halves(module)


def folded_batch_norms(model):
    for parent in list(model.modules()):
        for conv, norm in (("conv1", "bn1"), ("conv2", "bn2")):
            if hasattr(parent, norm):
                fused = nn.utils.fuse_conv_bn_eval(getattr(parent, conv), getattr(parent, norm))
                setattr(parent, conv, fused)
                setattr(parent, norm, nn.Identity())


def eager_attention(model):
    model.set_attn_implementation("eager")


def channels_last(model):
    model.to(memory_format=torch.channels_last)


def nothing(_):
    pass


def one_at_a_time(subject):
    return torch.cat([subject.rows([row]).run() for row in (0, 1)])


def in_a_larger_batch(subject):
    return subject.rows([0, 1] * 3).run()[:2]


_G, _M, _R = "distilgpt2", "minilm", "resnet18"
_H, _L = "transformer.h.", "encoder.layer."

BUGS = (
    Change(_G, "a norm's eps is 1e-6", _H + "0.ln_1", setting(eps=1e-6)),
    Change(_G, "every norm's eps is 1e-12", "", setting(eps=1e-12)),
    Change(_G, "the exact GELU for the tanh one", _H + "2.mlp", replacing("act", nn.GELU())),
    Change(_G, "ReLU for GELU", _H + "4.mlp", replacing("act", nn.ReLU())),
    Change(_G, "attention is not scaled", _H + "3.attn", setting(scaling=1.0)),
    Change(_G, "a square weight is transposed", _H + "5.attn.c_proj", editing("weight", torch.t)),
    Change(_G, "a bias is lost", _H + "1.mlp.c_proj", editing("bias", torch.zeros_like)),
    Change(_G, "positions start at 1", "transformer.wpe", before(lambda x: x + 1)),
    Change(_G, "dropout is left on", _H + "4.mlp.dropout", nn.Module.train),
    Change(_G, "a norm divides by n - 1", _H + "3.ln_2", unbiased_variance),
    Change(_M, "every norm's eps is 1e-5", "", setting(eps=1e-5)),
    Change(
        _M,
        "the tanh GELU for the exact one",
        _L + "1.intermediate",
        replacing("intermediate_act_fn", nn.GELU("tanh")),
    ),
    Change(_M, "padding is attended to", "", ignoring_the_mask),
    Change(_M, "the other token type", "embeddings.token_type_embeddings", before(lambda x: 1 - x)),
    Change(_M, "a bias is lost", _L + "3.attention.self.value", editing("bias", torch.zeros_like)),
    Change(_M, "a weight is transposed", _L + "4.attention.self.key", editing("weight", torch.t)),
    Change(_M, "dropout is left on", _L + "0.output.dropout", nn.Module.train),
    Change(_M, "the last norm divides by n - 1", _L + "5.output.LayerNorm", unbiased_variance),
    Change(_M, "a last column is unwritten", _L + "2.intermediate.dense", after(zero_last_column)),
    Change(_R, "every norm's eps is 1e-3", "", setting(eps=1e-3)),
    Change(_R, "a norm's eps is 1e-3", "layer3.0.bn1", setting(eps=1e-3)),
    Change(_R, "a norm is in training mode", "layer2.1.bn2", nn.Module.train),
    Change(_R, "padding by reflection", "layer1.0.conv1", setting(padding_mode="reflect")),
    Change(_R, "a kernel is flipped", "layer4.1.conv1", editing("weight", lambda w: w.flip(2, 3))),
    Change(_R, "BGR for RGB", "conv1", before(lambda x: x.flip(1))),
    Change(_R, "average for max pooling", "", replacing("maxpool", nn.AvgPool2d(3, 2, 1))),
    Change(_R, "a last column is unwritten", "layer1.1.conv2", after(zero_last_column)),
    Change(_R, "a bias is lost", "fc", editing("bias", torch.zeros_like)),
)

HARMLESS = (
    *(
        change
        for model in (_G, _M, _R)
        for change in (
            Change(model, "float64", "", nn.Module.double),
            Change(model, "one sample at a time", "", nothing, run=one_at_a_time),
            Change(model, "in a larger batch", "", nothing, run=in_a_larger_batch),
            Change(model, "sums in two halves", "", split_sums),
            Change(model, "TF32", "", tf32_products, "tf32"),
            Change(model, "float16", "", nn.Module.half, "fp16"),
            Change(model, "bfloat16", "", nn.Module.bfloat16, "bf16"),
        )
    ),
    *(Change(model, "eager attention", "", eager_attention) for model in (_G, _M)),
    *(Change(model, "norms written out", "", norms_by_hand) for model in (_G, _M)),
    Change(_R, "channels last", "", channels_last),
    Change(_R, "norms folded into the convs", "", folded_batch_norms),
)
