"""Each network's emulated time over its plain CPU time, on one thread, and whether its output has
the bits that a real H100 gave. Run it from the repository's root:

    python -m benchmarks.networks [NAME ...]
"""

import copy
import json
import math
import sys
import time
import warnings
from contextlib import nullcontext

import torch

import ulpscope
from tests.ops import digests, networks
from tests.ops.cases import digest

ROUNDS = 2  # after one to warm up
TURNS = 3  # the sides alternate, so that a machine that changes speed favours neither


def timed(name, model, input, gpu):
    """The least CPU time of a forward pass, its output and its log. Decoding times one token."""
    seconds, options = [], {}
    with torch.no_grad(), ulpscope.emulate(gpu) if gpu else nullcontext() as log:
        if name.endswith("decoding"):
            options, input = (
                {"past_key_values": model(input[:, :-1]).past_key_values},
                input[:, -1:],
            )
        for _ in range(1 + ROUNDS):
            fresh, start = copy.deepcopy(options), time.process_time()
            output = model(input, **fresh)
            seconds.append(time.process_time() - start)
    return min(seconds), output if isinstance(output, torch.Tensor) else output[0], log


def main(names):
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", message=".*past_key_values")
    wanted = json.loads(digests.PATH.read_text())
    print(f"{'network':18}{'dtype':10}{'CPU, ms':>9}{'emulated':>10}{'ratio':>7}  the H100's bits")
    for name in names:
        model, input = networks.build(name)
        gpu = networks.RECORDING if name in networks.RECORDED else "h100"
        plain = emulated = math.inf
        for _ in range(TURNS):
            plain = min(plain, timed(name, model, input, None)[0])
            seconds, output, log = timed(name, model, input, gpu)
            emulated = min(emulated, seconds)
        bits = "yes" if digest(output) == wanted[name] else "NO"
        print(
            f"{name:18}{str(networks.NETWORKS[name])[6:]:10}{plain * 1e3:9.1f}"
            f"{emulated * 1e3:10.1f}{emulated / plain:7.1f}  {bits}, exact={log.exact}",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:] or networks.NETWORKS)
