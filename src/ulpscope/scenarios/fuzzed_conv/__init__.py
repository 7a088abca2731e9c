"""Random convs fail a CPU-against-GPU test, mostly because its tolerance ignores their size."""

from ulpscope.fixes import TF32_OFF
from ulpscope.lab import Data, Fix, Operation, Preset, Scenario, Story, metric
from ulpscope.scenarios.fuzzed_conv import trials
from ulpscope.scenarios.fuzzed_conv.experiment import experiment
from ulpscope.scenarios.fuzzed_conv.trials import Params

# Its lines are short enough to stand beside the chart.
_FIX = f"""\
{TF32_OFF}
sums = F.conv2d(x.abs(), w.abs(),
    stride=stride, dilation=dilation)
atol = 1.2e-7 * w[0].numel() * sums.max()
assert (gpu.cpu() - cpu).abs().max() <= atol"""


def _story(params: Params) -> Story:
    def span(name: str) -> str:
        low, high = (getattr(params, f"{end}_{name}") for end in ("min", "max"))
        return str(low) if low == high else f"{low} to {high}"

    limit = f"{params.atol:g}" if params.tolerance == "absolute" else "a scaled tolerance"
    return Story(
        "A test runs random convs on a CPU and a GPU. It fails any trial whose two outputs differ "
        f"by {limit} or more.",
        [
            [
                Data("Random input", f"channels: {span('channels')}"),
                Operation("Pad", f"by {span('padding')}"),
                Operation("Conv, on each device", f"filter: {span('kernel')}", marked=True),
                Data("Worst gap", f"against {limit}"),
            ]
        ],
        "Each device does the dashed step its own way.",
    )


SCENARIO = Scenario(
    name="fuzzed-conv",
    question="Why do random convs fail my CPU-against-GPU test?",
    params_type=Params,
    runs=trials.random_convs,
    figures=trials.figures,
    experiment=experiment,
    presets=(
        Preset(
            "quick-look",
            "A quick look",
            {"trials": 100, "min_channels": 8, "max_channels": 64, "channel_steps": "doubling"},
            "With many channels, a fixed tolerance fails correct convs, with TF32 and without.",
            lambda result: metric(result, "failed_trials") > metric(result, "failed_scaled") > 0,
        ),
        Preset(
            "as-reported",
            "A user's report",
            {"trials": 6000, "min_channels": 1, "max_channels": 1, "channel_steps": "every"},
            "A user reported failures, but their test tried only one channel, and then none fails.",
            lambda result: metric(result, "failed_trials") == metric(result, "tf32_trials") == 0,
            show_claim=True,
        ),
        Preset(
            "few-channels",
            "2 to 5 channels",
            {"trials": 2000, "min_channels": 2, "max_channels": 5, "channel_steps": "every"},
            "A few trials fail, yet all are within float32 rounding: the tolerance is at fault.",
            lambda result: (
                0 < metric(result, "failed_trials") < 0.05 * metric(result, "trials")
                and metric(result, "failed_scaled") == 0
            ),
        ),
        Preset(
            "many-channels",
            "8 to 64 channels",
            {"trials": 1000, "min_channels": 8, "max_channels": 64, "channel_steps": "doubling"},
            "About half of the trials fail, and some of those ran in plain float32.",
            lambda result: (
                0.3 < metric(result, "failed_trials") / metric(result, "trials") < 0.7
                and 0 < metric(result, "tf32_trials") < metric(result, "failed_trials")
            ),
        ),
    ),
    fix=Fix(
        {"conv_tf32": False, "tolerance": "scaled"},
        _FIX,
        "Larger sums round by more, so no fixed `atol` suits them all. Each float32 addition can "
        "lose about 1.2e-7 of its total, which is where that factor comes from. It is a worst "
        "case, so a small bug can pass it. Large convs can run slower.",
        summary="stop using TF32, and scale the tolerance",
        line=_FIX,
    ),
    story=_story,
    check=trials.check,
    work=trials.work,
)
