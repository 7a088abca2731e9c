"""A sample has the same bits alone and anywhere in any batch, in whole models."""

from contextlib import nullcontext
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional

from ulpscope import emulate
from ulpscope.invariance import batch_invariant

transformers = pytest.importorskip("transformers")

TEXT_MODELS = ("gpt2", "bert", "llama")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
ON_GPU = pytest.mark.gpu
SETUPS = [
    *[("cpu", "fp32"), ("cpu", "bf16"), ("emulated", "fp32"), ("emulated", "bf16")],
    *(pytest.param("cuda", dtype, marks=ON_GPU) for dtype in DTYPES),
]
VOCABULARY = 211


@cache
def tiny(name, place, dtype, attention="sdpa"):
    # A CPU's vectors leave elements over at odd widths. A GPU changes kernels at larger ones.
    width, inner = (512, 2056) if place == "cuda" else (40, 70)
    text = {"vocab_size": VOCABULARY, "attn_implementation": attention, "hidden_size": width}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": width**-0.5}
    torch.manual_seed(0)
    if name == "gpt2":
        config = transformers.GPT2Config(**text, n_inner=inner, bos_token_id=0, eos_token_id=0)
        model = transformers.GPT2LMHeadModel(config)
    elif name == "bert":
        model = transformers.BertModel(transformers.BertConfig(**text, intermediate_size=inner))
    elif name == "llama":
        config = transformers.LlamaConfig(**text, intermediate_size=inner, num_key_value_heads=2)
        model = transformers.LlamaForCausalLM(config)
    else:
        sizes = {"embedding_size": width // 4, "hidden_sizes": [width // 4, width]}
        config = transformers.ResNetConfig(**sizes, depths=[1, 1], layer_type="basic", num_labels=9)
        model = transformers.ResNetForImageClassification(config)
    return model.eval().to("cuda" if place == "cuda" else "cpu", DTYPES[dtype])


def on(place):
    return emulate("h100") if place == "emulated" else nullcontext()


@torch.no_grad()
def alone_and_in_batch(model, batch, position, length=9, left=0, right=0):
    """One sample's outputs both ways. The other rows are full, and so force the padding."""
    generator, position = np.random.default_rng([batch, position, length]), position % batch
    if model.config.model_type == "resnet":
        images = torch.from_numpy(generator.standard_normal((batch, 3, 32, 32), np.float32))
        images = images.to(model.device, model.dtype)
        return model(images[[position]]).logits[0], model(images).logits[position]
    tokens = torch.from_numpy(generator.integers(VOCABULARY, size=(batch, left + length + right)))
    tokens, own = tokens.to(model.device), slice(left, left + length)
    mask = torch.ones_like(tokens)
    mask[position, :left] = mask[position, left + length :] = 0
    places = (mask.cumsum(1) - 1).clamp(min=0)
    together = model(tokens, attention_mask=mask, position_ids=places)[0][position, own]
    return model(tokens[[position], own])[0][0], together


def same_bits(a, b):
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


def check_inside(model, place, **case):
    with on(place), batch_invariant(tile_rows=64 if place == "cuda" else 16) as log:
        alone, together = alone_and_in_batch(model, **case)
    assert log.unvouched == []
    assert alone.isfinite().all()
    assert same_bits(alone, together)


@pytest.mark.parametrize(("place", "dtype"), SETUPS)
@pytest.mark.parametrize("name", TEXT_MODELS)
@settings(max_examples=5)
@given(
    batch=st.integers(1, 9),
    position=st.integers(0, 8),
    length=st.integers(1, 20),
    left=st.integers(0, 20),
    right=st.integers(0, 20),
    attention=st.sampled_from(["sdpa", "eager"]),
)
@example(batch=5, position=4, length=13, left=7, right=0, attention="sdpa")
@example(batch=3, position=1, length=7, left=0, right=11, attention="sdpa")
@example(batch=2, position=0, length=11, left=3, right=5, attention="eager")
def test_text_keeps_its_bits_over_batches_and_padding(name, place, dtype, attention, **case):
    check_inside(tiny(name, place, dtype, attention), place, **case)


@pytest.mark.parametrize(("place", "dtype"), SETUPS)
@settings(max_examples=5)
@given(batch=st.integers(2, 20), position=st.integers(0, 19))
def test_an_image_keeps_its_bits_over_batches(place, dtype, **case):
    check_inside(tiny("resnet", place, dtype), place, **case)


@ON_GPU
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", [*TEXT_MODELS, "resnet"])
def test_large_batches_keep_the_bits_on_a_gpu(name, dtype):
    check_inside(tiny(name, "cuda", dtype), "cuda", batch=67, position=41, length=150, left=37)


@pytest.mark.parametrize("place", ["cpu", "emulated", pytest.param("cuda", marks=ON_GPU)])
@pytest.mark.parametrize("name", [*TEXT_MODELS, "resnet"])
def test_the_same_check_fails_outside_the_block(name, place):
    """Libraries differ in where they change kernels, so any of several cases may show it."""
    cases = [(64, 63, 1), (33, 5, 3), (2, 1, 13, 7), (3, 0, 37, 30, 9), (7, 6, 2, 1, 1)]
    with on(place):
        pairs = (alone_and_in_batch(tiny(name, place, "fp32"), *case) for case in cases)
        assert not all(same_bits(*pair) for pair in pairs)


@pytest.mark.parametrize("name", [*TEXT_MODELS, "resnet"])
def test_the_block_computes_what_pytorch_does(name):
    model, case = tiny(name, "cpu", "fp32"), (3, 1, 9, 4, 2)
    with batch_invariant():
        inside = alone_and_in_batch(model, *case)
    torch.testing.assert_close(inside, alone_and_in_batch(model, *case), atol=2e-5, rtol=0)


@pytest.mark.parametrize(("place", "dtype"), SETUPS)
def test_generating_repeats_with_padding_and_without_the_cache(place, dtype):
    model = tiny("llama", place, dtype)
    tokens = torch.arange(1, 25, device=model.device).view(2, 12)
    mask = functional.pad(torch.ones_like(tokens[:, 5:]), (5, 0))
    mask[0] = 1

    def logits(tokens, **options):
        options |= {"max_new_tokens": 3, "min_new_tokens": 3, "pad_token_id": 0}
        output = model.generate(tokens, **options, output_logits=True, return_dict_in_generate=True)
        return torch.stack(output.logits)[:, -1]

    with on(place), batch_invariant(tile_rows=8) as log:
        alone = logits(tokens[1:, 5:])
        assert same_bits(alone, logits(tokens, attention_mask=mask))
        assert same_bits(alone, logits(tokens[1:, 5:], use_cache=False))
    assert log.unvouched == []
