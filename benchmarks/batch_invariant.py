"""What `batch_invariant()` costs, beside what float32 costs.

    python benchmarks/batch_invariant.py [cpu|cuda]

Each time inside the block is also given as a multiple of the same dtype's outside it. The networks
have their published shapes and seeded weights. The transformers are cut to two layers, and have no
vocabulary to speak of, so the layers decide the time.
"""

import sys
import time
from contextlib import nullcontext

import torch

from ulpscope.invariance import batch_invariant
from ulpscope.recordings.networks import TRANSFORMERS, from_transformers, network, network_input

# The network, what it is given, the batch and the tokens in each sample, and the tile's rows.
CASES = [
    ("smollm2", "one token, as in generating", 1, 1, 8),
    ("smollm2", "one token, as in generating", 8, 1, 8),
    ("smollm2", "128 tokens", 4, 128, 64),
    ("minilm", "128 tokens", 8, 128, 64),
    ("minilm", "512 tokens", 2, 512, 64),
    ("resnet-18", "224×224 images", 2, 0, 64),
]
GPU_BATCH_FACTOR = 8  # a GPU is given larger batches, except when it generates


def build(name):
    if name not in TRANSFORMERS:
        return network(name)
    kind, settings = TRANSFORMERS[name]
    return from_transformers(kind, **settings | {"num_hidden_layers": 2, "vocab_size": 512})


def least_seconds(model, input, block):
    # On a CPU that other programs use too, this process's own time is the steadier clock.
    clock = time.process_time if input.is_cpu else time.perf_counter
    times = []
    with torch.no_grad(), block:
        while len(times) < 2 or (len(times) < 20 and sum(times[1:]) < 0.15):
            start = clock()
            model(input)[0].flatten()[0].item()  # waits for the GPU
            times.append(clock() - start)
    return min(times)


def main(device):
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    print(f"{name}, torch {torch.__version__}, {torch.get_num_threads()} CPU threads\n")
    print("| Network | Batch | Tile | BF16 | In the block | float32 | In the block |")
    print("|---|---|---|---|---|---|---|")
    models = {name: build(name).to(device) for name in dict.fromkeys(case[0] for case in CASES)}
    for name, what, batch, tokens, rows in CASES:
        batch *= GPU_BATCH_FACTOR if device == "cuda" and tokens != 1 else 1
        input = network_input(name, batch=batch, tokens=tokens).to(device)
        cells = []
        for dtype in (torch.bfloat16, torch.float32):
            given = input % 512 if tokens else input.to(dtype)
            usual, inside = (
                1000 * least_seconds(models[name].to(dtype), given, block)
                for block in (nullcontext(), batch_invariant(tile_rows=rows))
            )
            cells += [f"{usual:.1f} ms", f"{inside:.1f} ms ({inside / usual:.1f}×)"]
        print(f"| {name}, {what} | {batch} | {rows} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1] if sys.argv[1:] else "cuda" if torch.cuda.is_available() else "cpu")
