"""Training drift: two runs with one seed that end far apart."""

from dataclasses import replace

from ulpscope.lab import Data, Fix, Operation, Preset, Result, Scenario, Story
from ulpscope.lab.scripts import script_around
from ulpscope.scenarios.training_drift.experiment import all_twins, experiment
from ulpscope.scenarios.training_drift.params import Params, check, work_in_one_epoch
from ulpscope.scenarios.training_drift.recorded import record
from ulpscope.scenarios.training_drift.twins import Setup, train_twins, twins_of
from ulpscope.text import counted


def _distance(result: Result, epoch: int) -> float:
    """The first seed's distance at a checkpoint."""
    distances = result.tables["distances"]
    return float(distances[distances.epoch == epoch].distance.iloc[0])


PRESETS = (
    Preset(
        "as-reported",
        "The user's script",
        {"twin": "init-on-device"},
        "Weights drawn on the GPU are unrelated to the CPU's before training begins.",
        lambda result: _distance(result, 0) > 1,
    ),
    Preset(
        "same-weights",
        "Same weights",
        {"twin": "same-weights"},
        "From the same weights, CPU and GPU differ by rounding, and training amplifies it.",
        lambda result: 0 < _distance(result, 1) < 1e-5 and _distance(result, 2000) > 1e-2,
    ),
    Preset(
        "tf32",
        "TF32",
        {"twin": "tf32"},
        "TF32 opens a far wider gap than float32 in the first epochs.",
        lambda result: _distance(result, 0) == 0 and _distance(result, 10) > 1e-5,
    ),
    Preset(
        "one-ulp",
        "One bit, no GPU",
        {"twin": "one-ulp"},
        "Changing the last bit of one weight makes two CPU runs drift apart.",
        lambda result: 0 < _distance(result, 0) < 1e-7 and _distance(result, 2000) > 1e-2,
    ),
    Preset(
        "float64",
        "float64",
        {"twin": "float64"},
        "float64 starts with a far smaller gap, which still grows.",
        lambda result: 0 < 1000 * _distance(result, 1) < min(1e-9, _distance(result, 2000)),
    ),
    Preset(
        "nothing",
        "Nothing differs",
        {"twin": "nothing"},
        "The GPU repeats its own run in every bit.",
        lambda result: result.metrics["final_distance"] == 0,
    ),
)

FIX = Fix(
    {"twin": "same-weights"},
    code=(
        "torch.manual_seed(0)\n"
        "model = Network()\n"
        "model.apply(initialise)  # draw the weights on the CPU first,\n"
        "model.to(device)         # and only then move them"
    ),
    cost=(
        "It costs nothing, but training still amplifies rounding. So compare devices over several "
        "seeds, not by one run each."
    ),
    summary="same weights",
    line="model.apply(initialise)\nmodel.to(device)  # afterwards",
)


def _story(params: Params) -> Story:
    hidden = f"{2 * params.depth + 2} Linear layers, {params.width} wide"

    def row(setup: Setup) -> list[Data | Operation]:
        source = "the device" if setup.device_generator else "the CPU"
        drawing = f"on {source}, then change one last bit" if setup.nudged else f"on {source}"
        place = replace(setup, device_generator=False, nudged=False).label("the device")
        return [
            Data("Seed", str(params.seed)),
            Operation("Draw weights", drawing, setup.device_generator or setup.nudged),
            Data("Networks", hidden),
            Operation(
                f"Train on {counted(params.points, 'point')}",
                f"{counted(params.epochs, 'epoch')}; {place}",
                marked=setup.on_device and not setup.device_generator,
            ),
            Data("Final weights"),
        ]

    return Story(
        "A user set every seed, yet training ended differently on the CPU and on the GPU. Here it "
        "runs twice, with one thing changed.",
        [row(setup) for setup in twins_of(params.twin)],
        "A dashed step is where the two runs can first part.",
    )


def _script(params: Params) -> str:
    _, second = twins_of(params.twin)
    title = (
        "Train twins for one seed. Training amplifies rounding, so on another machine, or with\n"
        "another number of threads, the last figures agree with the page's only in kind."
    )
    if second.float64:
        title += "\nOnly a real GPU shows this drift: `ulpscope exec` leaves float64 to the CPU."
    return script_around(train_twins, params, title, needs_gpu=second.on_device)


SCENARIO = Scenario(
    name="training-drift",
    question="Same seed: why does training end differently on a GPU?",
    params_type=Params,
    experiment=experiment,
    presets=PRESETS,
    fix=FIX,
    story=_story,
    check=check,
    work=work_in_one_epoch,
    details={"all-twins": all_twins},
    script=_script,
    record=record,
)
