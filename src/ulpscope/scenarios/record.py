"""Record what a real GPU does on every page, so that a laptop can do the same."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any

import torch

from ulpscope.devices.recording_device import RecordingDevice
from ulpscope.lab import Device, InputError, Progress, Scenario, Steps
from ulpscope.lab.parameters import Value, parameters_of
from ulpscope.recordings.networks import RESNETS, batched_calls, transformer_calls
from ulpscope.recordings.random_calls import random_calls
from ulpscope.recordings.recorder import record_calls
from ulpscope.recordings.recording import Recording, recording_to_extend, save_recording
from ulpscope.registry import NAMES, load_scenario
from ulpscope.scenarios.diagnose.examples import EXAMPLES, example_report, make_example
from ulpscope.scenarios.environment.survey import survey
from ulpscope.scenarios.home import experiment as first_look
from ulpscope.steps import T
from ulpscope.traces.calls import Call
from ulpscope.traces.flags import ALL_TF32, NO_TF32

_RESNET_BATCHES = {"resnet-18": (1, 2, 3, 4, 8, 16, 32), "resnet-50": (1, 2, 3, 4, 8)}
_RANDOM_CALLS = 400


def record(device: Device, path: Path, names: Sequence[str] | None = None) -> Steps[Recording]:
    """Record the named parts, or all. The file is saved after each, and keeps what it had."""
    for name in names or ():
        if name not in PARTS:
            raise InputError(f"--only must be one of {', '.join(PARTS)}, not {name[:40]!r}")
    recording = recording_to_extend(path, device.architecture, device.environment())
    chosen = list(dict.fromkeys(names or PARTS))
    for number, name in enumerate(chosen):
        recorder, share = RecordingDevice(device.torch_device), 1 / len(chosen)
        yield from _within(PARTS[name](recorder), name, number * share, share / 2)
        finding = record_calls(recorder.calls, device.torch_device, device.architecture)
        recording.calls |= yield from _within(finding, name, (number + 0.5) * share, share / 2)
        recording.figures |= recorder.figures
        save_recording(recording, path)
    return recording


def _within(steps: Steps[T], name: str, start: float, share: float) -> Steps[T]:
    """The same steps, with their progress as a share of the whole."""
    while True:
        try:
            progress = next(steps)
        except StopIteration as done:
            result: T = done.value
            return result
        yield Progress(start + share * progress.fraction, f"{name}: {progress.label}")


def _scenario(name: str, recorder: RecordingDevice) -> Steps[None]:
    scenario = load_scenario(name)
    yield from scenario.record(recorder) if scenario.record else _presets(scenario, recorder)


def _presets(scenario: Scenario[Any], recorder: RecordingDevice) -> Steps[None]:
    shown = [scenario.params(), *(scenario.params(preset.name) for preset in scenario.presets)]
    shown += _at_stops(scenario)
    fixed = [replace(params, **scenario.fix.values) for params in shown] if scenario.fix else []
    experiments = scenario.experiment, *scenario.details.values()
    runs = list(product(dict.fromkeys(shown + fixed), experiments))
    for number, (params, experiment) in enumerate(runs):
        label = f"run {number + 1} of {len(runs)}"
        yield from _within(experiment(params, recorder), label, number / len(runs), 1 / len(runs))


def _at_stops(scenario: Scenario[Any]) -> Iterator[Any]:
    declared = parameters_of(scenario.params_type)
    for names in scenario.recorded_stops:
        choices: list[Iterable[Value]] = [declared[n].stops or declared[n].options for n in names]
        for values in product(*choices):
            with suppress(InputError):  # too large together
                yield scenario.params(**dict(zip(names, values, strict=True)))


def _examples(recorder: RecordingDevice) -> Steps[None]:
    """Those on the pages that are not scenarios."""
    for conv_tf32 in (True, False):
        yield from first_look.experiment(first_look.Params(conv_tf32), recorder)
    for name in EXAMPLES:
        make_example(name, recorder)
    example_report(recorder, timings=False)
    survey(recorder)


def _resnet(name: str, recorder: RecordingDevice) -> Steps[None]:
    model, batches = RESNETS[name](), _RESNET_BATCHES[name]
    for number, batch in enumerate(batches):
        yield Progress(number / len(batches), f"batch of {batch}")
        for flags in (ALL_TF32, NO_TF32):
            recorder.run(model, torch.zeros(batch, 3, 224, 224), flags=flags)


def _listed(calls: Callable[[], Iterable[Call]], recorder: RecordingDevice) -> Steps[None]:
    yield Progress(0, "listing shapes")
    recorder.calls += calls()


PARTS: dict[str, Callable[[RecordingDevice], Steps[None]]] = {
    **{name: partial(_scenario, name) for name in NAMES},
    "examples": _examples,
    **{name: partial(_resnet, name) for name in RESNETS},
    "transformers": partial(_listed, transformer_calls),
    "batched-matmuls": partial(_listed, batched_calls),
    # Calls of many shapes, for estimates to draw on.
    "random-shapes": partial(_listed, lambda: islice(random_calls(seed=0), _RANDOM_CALLS)),
}
