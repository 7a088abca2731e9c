"""Recorded training: real runs, made once by `ulpscope record`, that the page opens on."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, wait
from dataclasses import asdict, replace
from functools import partial

import torch

from ulpscope.devices.catalog import open_device
from ulpscope.lab import Device, Labelled, Progress, Steps
from ulpscope.lab.sources import recorded_figure
from ulpscope.recordings.recording import RECORDING
from ulpscope.scenarios.training_drift.history import History
from ulpscope.scenarios.training_drift.params import TWINS, Params
from ulpscope.scenarios.training_drift.twins import (
    Checkpoint,
    Run,
    Setup,
    checkpoint_epochs,
    pair_for,
)
from ulpscope.steps import finish

GPU_BYTES_PER_WORKER = 3 * 2**29  # a CUDA context and its libraries, with room to spare
RECORDED_PARAMS = Params(seeds=3)
_EPOCHS_IN_A_ROUND = 3  # in which each of the two networks learns

Runs = dict[tuple[Setup, int], list[Checkpoint]]


def figure_key(params: Params) -> str:
    settings = asdict(params)
    del settings["live"], settings["seeds"]
    return "training-drift/" + ",".join(f"{name}={value}" for name, value in settings.items())


def recorded_histories(params: Params, device: Device) -> Labelled[list[History]] | None:
    """A history for each recorded seed, if a recording covers these parameters."""
    found = recorded_figure(device, figure_key(params), list[History])
    if found is None or len(found.value) < params.seeds:
        return None
    if not (found.value[0].first_solution and found.value[0].difference):
        raise RECORDING.damaged("its first training run has no maps")
    return found


def record(device: Device, params: Params = RECORDED_PARAMS) -> Steps[None]:
    """Train every kind of twin. A run that several kinds share is trained once."""
    briefly = replace(params, epochs=_EPOCHS_IN_A_ROUND)
    for twin in ("same-weights", "tf32"):  # a few epochs here, so that their plans are recorded
        _train(pair_for(twin, device)[1], params.seed, briefly, device)
    setups = dict.fromkeys(setup for twin in TWINS for setup in pair_for(twin, device))
    runs = yield from _train_in_parallel(list(setups), params, device)
    for twin in TWINS:
        of_twin = replace(params, twin=twin)
        histories = partial(_stored_histories, runs, of_twin, device)
        device.observe(figure_key(of_twin), list[History], histories)


def _stored_histories(runs: Runs, params: Params, device: Device) -> list[History]:
    first, second = pair_for(params.twin, device)
    stored = []
    for seed in params.all_seeds:
        history = History.empty()
        for checkpoints in zip(runs[first, seed], runs[second, seed], strict=True):
            history.add(*checkpoints)
        stored.append(history.rounded(with_maps=seed == params.seed))
    return stored


def _train_in_parallel(setups: list[Setup], params: Params, device: Device) -> Steps[Runs]:
    """A run is too small to fill a core or a GPU, so each gets a process of its own."""
    # Those on the device wait for each other, so they start first.
    setups = sorted(setups, key=lambda setup: (not setup.on_device, not setup.float64))
    jobs = [(setup, seed) for setup in setups for seed in params.all_seeds]
    # A forked process can't use CUDA.
    pool = ProcessPoolExecutor(_worker_count(device), multiprocessing.get_context("spawn"))
    try:
        futures = {job: pool.submit(_train_alone, *job, params, device.key) for job in jobs}
        while unfinished := wait(futures.values(), timeout=1).not_done:
            done = len(jobs) - len(unfinished)
            yield Progress(done / len(jobs), f"Trained {done} of {len(jobs)} runs")
        return {job: future.result() for job, future in futures.items()}
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _worker_count(device: Device) -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    if device.torch_device.type == "cuda":
        free_bytes, _ = torch.cuda.mem_get_info(device.torch_device)
        count = min(count or 1, free_bytes // GPU_BYTES_PER_WORKER)
    return min(count or 1, 16)


def _train_alone(setup: Setup, seed: int, params: Params, device_key: str) -> list[Checkpoint]:
    torch.set_num_threads(1)
    return _train(setup, seed, params, open_device(device_key if setup.on_device else "cpu"))


def _train(setup: Setup, seed: int, params: Params, device: Device) -> list[Checkpoint]:
    run, epochs = Run(setup, params, seed, device), checkpoint_epochs(params.epochs)
    return [finish(run.train_until(epoch, Progress(0, "Training"))) for epoch in epochs]
