"""The most that each page lets one visitor ask for. Each is a function of a server and a time."""

import io
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

import ulpscope
from benchmarks.visitor import Visitor
from ulpscope.lab.links import write_link
from ulpscope.lab.parameters import parameters_of
from ulpscope.readers import limits
from ulpscope.registry import load_scenario, module_name
from ulpscope.scenarios.language_model.live import MOST_PROMPT_TOKENS
from ulpscope.service.settings import Settings

LIVE_GENERATION = "live generation, 64 tokens after a prompt of 64"

# A scenario, its starting values, and the parameters to raise, in turn, as far as it allows.
CORNERS = [
    ("batch-size", {"in_channels": 1, "out_channels": 1, "kernel": 7}, "size depth batch"),
    ("batch-size", {"layer": "conv"}, "size in_channels out_channels batch"),
    ("batch-size", {"layer": "linear"}, "in_channels out_channels batch"),
    ("fuzzed-conv", {"trials": 1}, "max_channels max_size min_size min_channels trials"),
    ("linear-vs-conv", {}, "channels hidden batch"),
    ("tf32", {"distribution": "wide"}, "k m n"),
    ("tf32", {"operation": "conv"}, "channels out_channels size batch"),
    ("training-drift", {"twin": "tf32", "live": True}, "width depth points seeds"),
    ("layer-placement", {"conv2": "gpu", "conv3": "gpu"}, ""),
    ("reduction-order", {"topic": "many"}, "count shuffles lanes slices"),
    ("reduction-order", {"topic": "stall", "float64": True}, "millions"),
    ("reduction-order", {"topic": "real", "operation": "matmul", "length": "256"}, ""),
    ("mantissa", {"topic": "step"}, "spread"),
    ("other-causes", {"cause": "near-tie"}, ""),
]


def largest_params(scenario, values, names):
    def is_allowed(trial):
        try:
            params = scenario.params(**trial)
            if scenario.check_steps:
                scenario.check_steps(params)
        except ulpscope.InputError:
            return False
        return not scenario.work or scenario.work(params) <= Settings.max_work

    for name in names.split():
        low = getattr(scenario.params(**values), name)
        high = int(parameters_of(scenario.params_type)[name].high)
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if is_allowed(values | {name: middle}) else (low, middle - 1)
        values = values | {name: low}
    return values


def scenario_page(scenario, values, server, seconds):
    with Visitor(
        server, module_name(scenario.name), write_link(scenario.params(**values))
    ) as visitor:
        visitor.run(seconds)
        visitor.open_every_fold()
        visitor.run(seconds)
        return visitor


def live_generation(server, seconds):
    """With no KV cache, each step reads the whole text again, which makes the longest steps."""
    scenario = load_scenario("language-model")
    values = {"live": True, "change": "cache", "prompt": "1" * MOST_PROMPT_TOKENS, "tokens": 64}
    return scenario_page(scenario, values, server, 6 * seconds)  # loading takes a while


def uploads(way, files, server, seconds):
    with Visitor(server, "diagnose", {"input": way}) as visitor:
        visitor.run()
        for key, data in files.items():
            visitor.upload(key, data)
        visitor.run(seconds)
        return visitor


def as_npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def largest_files():
    """Each is made only when its turn comes, since together they would fill the memory."""
    rng = np.random.default_rng(0)
    a = rng.standard_normal((limits.MAX_ELEMENTS // 1000, 1000), np.float32)
    yield (
        "two .npy files",
        "files",
        {"file:a": as_npy(a), "file:b": as_npy(a * np.float32(1 + 1e-7))},
    )

    column = "\n".join(f"{x:.1f}" for x in a.ravel()[: limits.MAX_TEXT_BYTES // 4]).encode()
    column = column[: column.rindex(b"\n", 0, limits.MAX_TEXT_BYTES)]
    yield "two CSV files", "files", {"file:a": column, "file:b": column.replace(b"7", b"8")}

    model = torch.nn.Sequential(*(torch.nn.Tanh() for _ in range(11)))
    with tempfile.TemporaryDirectory() as folder:
        paths = {f"trace:{side}": Path(folder, side) for side in "ab"}
        for scale, path in zip((1, 1 + 1e-6), paths.values(), strict=True):
            ulpscope.trace(model, torch.from_numpy(a[:2000]) * scale, budget=98 * 10**6).save(path)
        yield "two traces", "traces", {key: path.read_bytes() for key, path in paths.items()}


def largest_requests():
    for name, values, names in CORNERS:
        scenario = load_scenario(name)
        values = largest_params(scenario, values, names)
        label = " ".join([name, *(f"{key}={value}" for key, value in values.items())])
        yield label, partial(scenario_page, scenario, values | {"seed": 99})
    for label, way, files in largest_files():
        megabytes = max(map(len, files.values())) / 10**6
        yield f"{label} of {megabytes:.0f} MB", partial(uploads, way, files)
    # This comes last, because the server keeps the model that it loads.
    yield LIVE_GENERATION, live_generation
