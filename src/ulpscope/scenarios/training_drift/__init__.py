"""Training drift: two runs with one seed that end far apart."""

from ulpscope.lab import Fix, Preset, Result, Scenario
from ulpscope.scenarios.training_drift.experiment import all_twins, experiment
from ulpscope.scenarios.training_drift.params import Params, check, work_in_one_epoch
from ulpscope.scenarios.training_drift.recorded import record
from ulpscope.scenarios.training_drift.script import script


def _distance(result: Result, epoch: int) -> float:
    """The first seed's distance at a checkpoint."""
    distances = result.tables["distances"]
    return float(distances[distances.epoch == epoch].distance.iloc[0])


PRESETS = (
    Preset(
        "as-reported",
        "As reported",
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
        "TF32 opens a far wider gap from the first epochs.",
        lambda result: _distance(result, 0) == 0 and _distance(result, 10) > 1e-5,
    ),
    Preset(
        "one-ulp",
        "One ULP, no GPU",
        {"twin": "one-ulp"},
        "One weight moved by one ULP is enough for two CPU runs to drift apart.",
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
        "It costs nothing, and both runs then start from the same network. It does not keep them "
        "together, since training still amplifies rounding. Compare devices by the spread of their "
        "results over several seeds, not by one run each."
    ),
    summary="same weights",
)

SCENARIO = Scenario(
    name="training-drift",
    question="Same seed: why does training end differently on a GPU?",
    params_type=Params,
    experiment=experiment,
    presets=PRESETS,
    fix=FIX,
    check=check,
    work=work_in_one_epoch,
    details={"all-twins": all_twins},
    script=script,
    record=record,
)
