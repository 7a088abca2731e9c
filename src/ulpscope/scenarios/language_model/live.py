"""Run the model twice, and compare the runs."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace

from ulpscope.analysis.measures import log_histogram
from ulpscope.arithmetic.formats import Floats
from ulpscope.lab import Device, InputError, Progress, Provenance, Steps, weakest
from ulpscope.lab.pausing import Pause, in_steps
from ulpscope.scenarios.language_model import weights
from ulpscope.scenarios.language_model.generation import (
    float64_logits,
    greedy_logits,
    running,
    token_texts,
)
from ulpscope.scenarios.language_model.origin import Search
from ulpscope.scenarios.language_model.params import Params, Run, run_labels, run_names, two_runs
from ulpscope.scenarios.language_model.records import Bin, Comparison, Step

MOST_PROMPT_TOKENS = 64
_PAUSE_EVERY = 0.03  # seconds
_GENERATING = 0.45  # each run's share of the progress bar


@dataclass
class Written:
    """What one run has written so far."""

    provenance: Provenance
    tokens: list[int] = field(default_factory=list)
    logits: list[Floats] = field(default_factory=list)
    unvouched: list[str] = field(default_factory=list)
    has_ended: bool = False  # with the model's own end marker


def compare_live(
    params: Params,
    device: Device,
    as_partial: Callable[[Comparison], Any] = lambda _: None,
    done: dict[Run, Written] | None = None,
) -> Steps[Comparison]:
    """`done` keeps finished runs, for a caller who makes several comparisons on one device."""
    source = weights.model_source()
    folder = yield from weights.fetch(source)
    yield from weights.import_transformers()

    def work(pause: Pause) -> Comparison:
        session = _Session(params, device, folder, weights.model_label(source), pause)
        return session.compare(as_partial, {} if done is None else done)

    return (yield from in_steps(work))


class _Session:
    def __init__(self, params: Params, device: Device, folder: str, name: str, pause: Pause):
        self._params, self._device, self._folder, self._name = params, device, folder, name
        self._pause = pause
        self._report(Progress(0, "Loading the model"))
        self._tokenizer = weights.load_tokenizer(folder)
        self._prompt: list[int] = self._tokenizer(params.prompt).input_ids
        if not 1 <= len(self._prompt) <= MOST_PROMPT_TOKENS:
            raise InputError(
                f"the prompt has {len(self._prompt)} tokens, and may have 1 to {MOST_PROMPT_TOKENS}"
            )

    def compare(
        self, as_partial: Callable[[Comparison], Any], done: dict[Run, Written]
    ) -> Comparison:
        runs = two_runs(self._params)
        first = done.get(runs[0]) or self._write(0, lambda _: None)
        # A chat model takes a bare question for a finished message, and only marks its end.
        as_chat = self._is_blank(first) and bool(self._tokenizer.chat_template)
        if as_chat:
            message = {"role": "user", "content": self._params.prompt}
            self._prompt = self._tokenizer.apply_chat_template(
                [message], add_generation_prompt=True, return_dict=True
            )["input_ids"]
            first = self._write(0, lambda _: None)
        done[runs[0]] = first
        second = done[runs[1]] = done.get(runs[1]) or self._write(
            1, lambda so_far: as_partial(self._side_by_side(first, so_far))
        )
        found = self._scored(self._side_by_side(first, second), first, second)
        found = replace(found, as_chat=as_chat, is_blank=self._is_blank(first))
        unlike = [number for number, step in enumerate(found.steps, 1) if step.differing]
        if not unlike:
            return found
        self._report(Progress(0.95, "Finding the first operation that differs"))
        search = Search(self._device, self._prompt, self._model_for)
        return replace(found, origin=search.origin(runs, unlike[0]))

    def _is_blank(self, written: Written) -> bool:
        text: str = self._tokenizer.decode(written.tokens[:-1])
        return written.has_ended and not text.strip()

    def _write(self, which: int, as_partial: Callable[[Written], Any]) -> Written:
        run, name = two_runs(self._params)[which], run_names(self._params)[which]
        model = self._model_for(run)
        ends = np.atleast_1d(model.generation_config.eos_token_id)
        with running(run, self._device) as (trace, unvouched):
            written = Written(trace.provenance, unvouched=unvouched)
            for count, logits in enumerate(greedy_logits(model, self._prompt, run), 1):
                written.tokens.append(int(logits.argmax()))
                written.logits.append(logits.numpy())
                if not np.isfinite(written.logits[-1]).all():
                    raise InputError(f"the model's logits are not all finite {name}")
                written.provenance = trace.provenance
                fraction = _GENERATING * (which + count / run.tokens)
                so_far = as_partial(written)
                self._report(Progress(fraction, f"Token {count} of {run.tokens}, {name}", so_far))
                written.has_ended = written.tokens[-1] in ends
                if count == run.tokens or written.has_ended:
                    break
        return written

    def _side_by_side(self, first: Written, second: Written) -> Comparison:
        pairs = enumerate(zip(first.tokens, second.tokens, strict=False), 1)
        parting = next((number for number, (one, other) in pairs if one != other), None)
        comparable = second.logits[:parting]
        texts = [token_texts(self._tokenizer, self._prompt, x.tokens) for x in (first, second)]
        return Comparison(
            model=self._name,
            provenance=weakest(first.provenance, second.provenance),
            prompt_tokens=len(self._prompt),
            vocabulary=len(first.logits[0]),
            texts=(texts[0], texts[1]),
            first_differing_token=parting,
            steps=[_step(own, *comparable[at : at + 1]) for at, own in enumerate(first.logits)],
            unvouched=list(dict.fromkeys(first.unvouched + second.unvouched)),
        )

    def _scored(self, found: Comparison, *both: Written) -> Comparison:
        self._report(Progress(2 * _GENERATING, "Running it in float64"))
        count = found.first_differing_token or len(both[0].tokens)
        model = self._model_for(two_runs(self._params)[0], torch.device("cpu"))
        exact = float64_logits(model, self._prompt + both[0].tokens[: count - 1], count).numpy()
        one, other = (np.stack(each.logits[:count]) - exact for each in both)
        table = log_histogram(dict(zip(run_labels(self._params), (one, other), strict=True)))
        choices = [each.tokens[count - 1] for each in both] if found.first_differing_token else []
        best = int(exact[-1].argmax())
        others = np.flatnonzero(exact.argmax(1) != both[0].tokens[:count])
        return replace(
            found,
            float64_parts_at=int(others[0]) + 1 if others.size else None,
            errors=[Bin(*row) for row in table[table["kind"] != "non-finite"].values.tolist()],
            rms_errors=(float(np.mean(one**2) ** 0.5), float(np.mean(other**2) ** 0.5)),
            float64_choice=choices.index(best) if best in choices else None,
        )

    def _model_for(self, run: Run, device: torch.device | None = None) -> Any:
        place = device or self._device.torch_device
        model = weights.load_model(self._folder, run.dtype, place, run.attention)
        needed = len(self._prompt) + run.padding + run.tokens
        if needed > (most := getattr(model.config, "max_position_embeddings", needed)):
            raise InputError(f"this needs {needed} positions, and the model has {most}")
        for module in model.modules():
            module.register_forward_pre_hook(self._pause_if_due)
        return model

    def _pause_if_due(self, *_: object) -> None:
        if time.monotonic() - self._resumed_at > _PAUSE_EVERY:
            self._report(self._progress)

    def _report(self, progress: Progress) -> None:
        self._progress = progress
        self._pause(progress)
        self._resumed_at = time.monotonic()


def _step(first: Floats, second: Floats | None = None) -> Step:
    chosen = first.argmax()
    rival = np.where(np.arange(len(first)) == chosen, -np.inf, first).argmax()
    if second is None:
        return Step(float(first[chosen]) - float(first[rival]))
    rival = rival if second.argmax() == chosen else second.argmax()
    margin, left = (float(each[chosen]) - float(each[rival]) for each in (first, second))
    gaps = np.abs(first - second)
    return Step(margin, margin - left, float(gaps.max()), int(np.count_nonzero(gaps)))
