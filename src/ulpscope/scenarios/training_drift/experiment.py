"""Read the twins from a recording, or train them live."""

from dataclasses import replace

import pandas as pd

from ulpscope.lab import Device, Progress, Provenance, Result, Source, Steps, cpu_device
from ulpscope.scenarios.training_drift.findings import Setting, final_result, result_so_far
from ulpscope.scenarios.training_drift.history import History
from ulpscope.scenarios.training_drift.params import TWINS, Params
from ulpscope.scenarios.training_drift.recorded import RECORDED_PARAMS, recorded_histories
from ulpscope.scenarios.training_drift.twins import Pair, Run, checkpoint_epochs, pair_for, twins_of
from ulpscope.text import counted

_QUICK_EPOCHS = 200


def experiment(params: Params, device: Device) -> Steps[Result]:
    return _from_recording(params, device) or (yield from _train_live(params, device))


def all_twins(_: Params, device: Device) -> Steps[Result]:
    """Every kind of twin side by side, from the recording alone."""
    tables, provenances = [], []
    for index, (twin, label) in enumerate(TWINS.items()):
        yield Progress(index / len(TWINS), "Reading the recording")
        if found := recorded_histories(replace(RECORDED_PARAMS, twin=twin), device):
            tables.append(found.value[0].curves.assign(twin=label))
            provenances.append(found.provenance)
    if not tables:
        return Result("No training has been recorded.", Provenance(Source.RECORDED, device.name))
    distances = pd.concat(tables, ignore_index=True)[["twin", "epoch", "distance"]]
    return Result(
        f"The recorded runs for seed {RECORDED_PARAMS.seed}, each named by what its two runs "
        "differ in.",
        provenances[0],
        tables={"distances": distances},
    )


def _from_recording(params: Params, device: Device) -> Result | None:
    if params.live or not (found := recorded_histories(params, device)):
        return None
    pair, gpu = twins_of(params.twin), found.provenance.device_name
    # A pair that never touched the GPU must not wear its name.
    provenance = found.provenance if pair[1].on_device else Provenance(Source.RECORDED, "CPU")
    note = f"These runs were recorded earlier, on the machine with the {gpu}."
    setting = Setting(params, pair, provenance, notes=(note,))
    return final_result(found.value, setting)


def _train_live(params: Params, device: Device) -> Steps[Result]:
    pair = pair_for(params.twin, device)
    histories: list[History] = []
    partial, is_exact = None, True
    for index, seed in enumerate(params.all_seeds):
        # A fraction above 0 tells the page at once that this run is slow.
        yield Progress((index + 0.1 / params.epochs) / params.seeds, "Drawing the weights", partial)
        runs = [Run(setup, params, seed, device) for setup in pair]
        histories.append(History.empty())
        for epoch in checkpoint_epochs(params.epochs):
            fraction = (index + (epoch + 0.5) / (params.epochs + 1)) / params.seeds
            progress = Progress(
                fraction, f"Seed {seed}: epoch {epoch:,} of {params.epochs:,}", partial
            )
            first = yield from runs[0].train_until(epoch, progress)
            second = yield from runs[1].train_until(epoch, progress)
            histories[-1].add(first, second)
            is_exact &= all(run.is_exact for run in runs)
            setting = _live_setting(params, pair, device, is_exact)
            partial = result_so_far(histories, setting)
            yield replace(progress, partial=partial)
    return final_result(histories, setting)


def _live_setting(params: Params, pair: Pair, device: Device, is_exact: bool) -> Setting:
    provenance = Provenance(Source.MEASURED, (device if pair[1].on_device else cpu_device()).name)
    if device.is_emulated and pair[1].on_device:
        provenance = Provenance(Source.EMULATED if is_exact else Source.ESTIMATED, device.name)
    notes = _live_notes(params, pair, device, provenance.source)
    return Setting(params, pair, provenance, device.is_gpu, device.has_tf32, notes)


def _live_notes(params: Params, pair: Pair, device: Device, source: Source) -> tuple[str, ...]:
    second = pair[1]
    notes = [
        f"Live training: {counted(2 * params.seeds, 'run')} of {counted(params.epochs, 'epoch')}."
    ]
    if params.seeds * params.epochs > _QUICK_EPOCHS:
        notes[0] += " That can take minutes."
    if source is Source.EMULATED:
        notes.append("The GPU's run is the one that the real GPU would make, in every bit.")
    if source is Source.ESTIMATED:
        notes.append(
            "This is one plausible history, and not the GPU's own, since its order of adding is "
            "not known for this GPU at these sizes. Training amplifies any last bit that differs."
        )
    if second.points_reversed:
        reason = "float64 is not emulated" if device.is_emulated else "This GPU has no float64"
        notes.append(
            f"{reason}, so both runs are on the CPU. To stand in for a GPU's order of addition, "
            "the second takes the same points in reverse."
        )
    if second.tf32 and not device.has_tf32:
        notes.append("This device has no TF32, so allowing it changes nothing.")
    return tuple(notes)
