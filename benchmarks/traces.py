"""The time of `trace`, and the memory of `diagnose`, on SmolLM2-135M.

Run `python -m benchmarks.traces [trace|diagnose] [DEVICE]` from the clone's root. `diagnose` runs
against DEVICE, which is "cpu" unless given. It exits 1 if a target is missed.
"""

import sys
import time
from functools import partial

import torch
import transformers

import ulpscope
from benchmarks.measuring import Table, extra_bytes

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS = (16, 160)  # for `diagnose`
# Reading the weights takes the same time for any input, so the shortest has no target.
TRACED_TOKENS = (32, 100, 1000)


def loaded(tokens):
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY, dtype=torch.float32)
    text = "The ferry left before dawn, and by noon the islands had sunk below the horizon. " * 70
    ids = transformers.AutoTokenizer.from_pretrained(REPOSITORY)(text, return_tensors="pt")
    return model.eval(), ids["input_ids"][:, :tokens]


def diagnosing(tokens, device):
    model, ids = loaded(tokens)
    ulpscope.diagnose(torch.nn.Linear(8, 8), torch.ones(2, 8), device=device)  # loads the libraries

    def run():
        start = time.process_time()
        report = ulpscope.diagnose(model, ids, device=device)
        seconds = time.process_time() - start
        print(f"{tokens} tokens, {seconds:.0f} s: {report.summary}", file=sys.stderr)

    return run


def time_tracing(table):
    model, all_ids = loaded(max(TRACED_TOKENS))
    traced = []
    for tokens in TRACED_TOKENS:
        ids, times = all_ids[:, :tokens], ([], [])
        for _ in range(4 if tokens < 1000 else 1):
            for function, spent in zip((model, partial(ulpscope.trace, model)), times, strict=True):
                start = time.perf_counter()
                with torch.no_grad():
                    function(ids)
                spent.append(time.perf_counter() - start)
        plain, seconds = map(min, times)
        traced.append(seconds)
        result = f"{seconds / plain:.1f}× a forward pass ({seconds:.2f} s)"
        target = ("within 3×", seconds <= 3 * plain) if tokens > TRACED_TOKENS[0] else ()
        table.row(f"`trace`, {tokens:,} tokens", result, *target)
    growth = traced[2] / traced[1]
    table.row("`trace` at ten times the tokens", f"{growth:.1f}×", "within 10×", growth <= 10)


def weigh_diagnosing(table, device):
    weights = sum(each.nbytes for each in loaded(1)[0].parameters())
    extras = [extra_bytes(diagnosing, tokens, device) for tokens in TOKENS]
    for tokens, extra in zip(TOKENS, extras, strict=True):
        result = f"{extra / weights:.1f}× the weights ({extra / 1e9:.1f} GB)"
        measure = f"`diagnose` on {device}, {tokens} tokens: extra memory"
        table.row(measure, result, "within 3×", extra <= 3 * weights)
    growth = extras[1] / extras[0]
    table.row("`diagnose` at ten times the tokens", f"{growth:.1f}×", "within 10×", growth <= 10)


def main(part=None, device="cpu"):
    table = Table()
    if part != "diagnose":
        time_tracing(table)
    if part != "trace":
        weigh_diagnosing(table, device)
    return int(not table.all_met)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
