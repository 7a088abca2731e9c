"""The evidence: the real GPU's bits against the search and against the shipped recording."""

import math
import os
import statistics
import time
from collections import Counter
from itertools import filterfalse, islice

import numpy as np
import pytest
import torch

import ulpscope
from tools.everyday_convs import everyday_convs, kind_of
from ulpscope.devices.catalog import open_device
from ulpscope.ops.dot.geometry import Conv2d
from ulpscope.ops.reduce import SumCall
from ulpscope.ops.tensors import mismatches, to_array
from ulpscope.recordings.random_calls import random_calls
from ulpscope.recordings.recording import shipped_recording

pytestmark = pytest.mark.gpu

# The TF32 guess was fitted to seeds from 100 to 499.
# The recording's random shapes have seed 0. The family of plans was worked out on 0, 1 and 7.
SEED = int(os.environ.get("ULPSCOPE_TEST_SEED", "2026"))


def normal_operands(call, generator):
    if isinstance(call, SumCall):
        return call.revealing_operands(generator, torch.device("cuda"))
    shape = call.geometry
    input, weight, bias = (
        torch.from_numpy(generator.standard_normal(size, np.float32))
        for size in (shape.input_shape, shape.weight_shape, shape.output_shape[1])
    )
    return call.place((input, weight, bias if call.bias else None), torch.device("cuda"))


def explained(call, operands, output):
    shape = call.geometry
    names = ("stride", "padding", "dilation", "groups") if isinstance(shape, Conv2d) else ()
    return ulpscope.explain(shape.op, output, *operands, **{n: getattr(shape, n) for n in names})


def test_fresh_random_calls_are_explained_in_every_bit():
    generator, exact, seconds = np.random.default_rng(SEED), 0, []
    for number, call in enumerate(islice(random_calls(SEED), 400)):
        operands = normal_operands(call, generator)
        output = call.run(operands)[0].contiguous()
        start = time.perf_counter()
        explanation = explained(call, operands, output)
        seconds.append(time.perf_counter() - start)
        exact += explanation.exact
        if not explanation.exact:
            print(f"{call}: {explanation.share:.2%} by {explanation.plan}")
        elif number % 10 < 2:
            bits = output.view(-1).view(torch.int32 if call.dtype == "fp32" else torch.int16)
            bits[generator.integers(len(bits))] += 1
            assert not explained(call, operands, output).exact, call
    print(f"{exact} of {len(seconds)} exact; median search {statistics.median(seconds):.3f} s")
    assert exact >= 0.95 * len(seconds)


def test_estimates_mostly_know_whether_a_fresh_call_uses_tf32():
    if "H100" not in torch.cuda.get_device_name():
        pytest.skip("the estimates are an H100's")
    generator, counts, emulator = np.random.default_rng(SEED), Counter(), open_device("h100")
    for call in islice(random_calls(SEED), 400):
        plan, operands = emulator.foresee(call).plan, normal_operands(call, generator)
        real, replayed = (to_array(x[0]) for x in (call.run(operands), call.replay(plan, operands)))
        counts.update(calls=1, same_bits=not len(mismatches(real, replayed)))
        if call.tf32:
            used = open_device("cuda").uses_tf32(call).value
            counts.update(tf32_allowed=1, tf32_used=used, tf32_right=used == plan.uses_tf32)
    print(dict(counts))
    assert counts["tf32_right"] > 0.75 * counts["tf32_allowed"]


def test_the_tf32_guess_is_right_for_fresh_everyday_convs():
    if "H100" not in torch.cuda.get_device_name():
        pytest.skip("the guesses are an H100's")
    emulator, gpu, counts = open_device("h100"), open_device("cuda"), Counter()
    for call in islice(everyday_convs(SEED), 500):
        is_right = emulator.uses_tf32(call).value == gpu.uses_tf32(call).value
        counts.update({"right": is_right, (kind_of(call), is_right): 1})
    print(dict(counts))
    assert counts["right"] >= 0.95 * 500


def sampled(calls, generator):
    """Another seed gives another sample. Few may be large, since those take seconds each."""
    calls = [calls[index] for index in generator.permutation(len(calls))]

    def is_large(call):
        shape = getattr(call, "geometry", None)
        return shape and (shape.multiply_adds > 1e9 or math.prod(shape.weight_shape) > 1e7)

    return [*filter(is_large, calls)][:5] + [*filterfalse(is_large, calls)][:1000]


def test_recorded_calls_match_their_emulation_on_a_new_seed():
    recording = shipped_recording()
    here = open_device("cuda").environment()
    libraries = ("torch", "cuda", "cudnn")
    if here["device"] != recording.gpu_name or any(
        here[n] != recording.versions[n] for n in libraries
    ):
        pytest.skip("the shipped recording is of another GPU or other libraries")

    generator, wrong, counts = np.random.default_rng(SEED), [], Counter()
    for call in sampled(list(recording.calls), generator):
        entry = recording.calls[call]
        counts["recorded"] += 1
        if not entry.exact:
            continue
        operands = normal_operands(call, generator)
        real = to_array(call.run(operands)[0])
        on_cpu = tuple(each if each is None else each.cpu() for each in operands)
        with ulpscope.emulate("h100") as log:
            emulated = to_array(call.run(on_cpu)[0])
        counts.update(replayed=1, outputs=real.size)
        if log.emulated != [call] or len(mismatches(real, emulated)):
            wrong.append(f"{call}: {len(mismatches(real, emulated))} differ; {entry}")
    print(dict(counts), *wrong, sep="\n")
    assert counts["replayed"] > 0.95 * counts["recorded"]
    assert not wrong
