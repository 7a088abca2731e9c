"""Greedy generation, one token at a time, and the same logits in float64."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ulpscope.analysis.runs.widening import InFloat64
from ulpscope.invariance import batch_invariant
from ulpscope.lab import Device
from ulpscope.scenarios.language_model.params import TILE_ROWS, Run
from ulpscope.traces.events import Trace


@contextmanager
def running(
    run: Run, device: Device, trace: Trace | None = None
) -> Iterator[tuple[Trace, list[str]]]:
    """Gives the trace, and the operations that the fix can't vouch for."""
    fix = batch_invariant(tile_rows=TILE_ROWS) if run.invariant else nullcontext()
    with torch.no_grad(), device.active(trace=trace) as trace, fix as log:
        yield trace, log.unvouched if log else []


def greedy_logits(model: Any, prompt: list[int], run: Run) -> Iterator[Tensor]:
    """The prompt's logits for each next token, without end. It makes the calls of `generate`."""
    # A neighbour's words can't reach the prompt, only its length can. So any tokens will do.
    length = len(prompt) + run.padding
    rows = [[prompt[(row + at) % len(prompt)] for at in range(length)] for row in range(run.batch)]
    rows[0] = [0] * run.padding + prompt
    tokens = torch.tensor(rows, device=model.device)
    mask = torch.ones_like(tokens)
    mask[0, : run.padding] = 0
    accepted = inspect.signature(model.forward).parameters
    cache_name = "cache" if "cache" in accepted else "past_key_values"  # transformers renamed it
    cache, seen = None, 0
    while True:
        places = (mask.cumsum(1) - 1).clamp(min=0)
        optional = {"position_ids": places[:, seen:], "logits_to_keep": 1}
        output = model(
            input_ids=tokens[:, seen:],
            attention_mask=mask,
            use_cache=run.has_cache,
            **{cache_name: cache},
            **{name: value for name, value in optional.items() if name in accepted},
        )
        logits = output.logits[:, -1]
        yield logits[0].float().cpu()
        if run.has_cache:
            cache, seen = output[cache_name], tokens.shape[1]
        tokens = torch.cat([tokens, logits.argmax(1, keepdim=True)], 1)
        mask = torch.cat([mask, torch.ones_like(mask[:, :1])], 1)


def float64_logits(model: Any, tokens: list[int], count: int) -> Tensor:
    """The logits after each of the last `count` tokens, from a model on the CPU."""
    with torch.no_grad(), InFloat64(Trace("CPU", is_emulated=False)):
        logits: Tensor = model(input_ids=torch.tensor([tokens]), use_cache=False).logits
    return logits[0, -count:]


def token_texts(tokenizer: Any, prompt: list[int], chosen: list[int]) -> list[str]:
    """What each token adds to the text. A character that spans tokens goes to the last of them."""
    texts = [
        tokenizer.decode(prompt + chosen[:count], clean_up_tokenization_spaces=False)
        for count in range(len(chosen) + 1)
    ]
    ends = [len(text.rstrip("\ufffd")) for text in texts[:-1]] + [len(texts[-1])]
    return [texts[-1][start:end] for start, end in pairwise(ends)]
