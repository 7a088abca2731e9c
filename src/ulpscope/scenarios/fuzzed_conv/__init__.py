"""Random convs fail a CPU-against-GPU test, mostly because its tolerance ignores their size."""

from ulpscope.lab import Data, Fix, Operation, Preset, Scenario, Story, metric, standalone_script
from ulpscope.scenarios.fuzzed_conv import trials
from ulpscope.scenarios.fuzzed_conv.experiment import experiment
from ulpscope.scenarios.fuzzed_conv.trials import Params
from ulpscope.text import counted, number

_QUESTION = "Why do random convs fail my CPU-against-GPU test?"

_SCRIPT = """
torch.backends.cudnn.allow_tf32 = params.conv_tf32

gaps, failed = [], 0
for index in range(params.first_trial, params.first_trial + params.trials):
    trial, x, weight = draw_trial(params, index)
    on_cpu = convolve(trial, x, weight)
    on_gpu = on_device(lambda *tensors: convolve(trial, *tensors), x, weight)
    gaps.append((on_gpu.double() - on_cpu.double()).abs().max().item())
    if params.tolerance == "absolute":
        failed += gaps[-1] >= params.atol
    else:
        failed += gaps[-1] > rounding_limit(trial, x, weight)
report(failed_trials=failed, max_abs=max(gaps), worst_trial=params.first_trial + np.argmax(gaps))
"""

_FIX = """\
torch.backends.cudnn.allow_tf32 = False

# Allow what float32 rounding can do to sums of this length and size.
sizes = conv2d(x.abs(), weight.abs(), stride=stride, dilation=dilation)
atol = weight[0].numel() * torch.finfo(torch.float32).eps * sizes.max().item()
torch.testing.assert_close(on_gpu.cpu(), on_cpu, atol=atol, rtol=0)"""


def _story(params: Params) -> Story:
    def span(name: str) -> str:
        low, high = (getattr(params, f"{end}_{name}") for end in ("min", "max"))
        return str(low) if low == high else f"{low} to {high}"

    counts = trials.channel_counts(params)
    channels = span("channels") if len(counts) > 8 else " or ".join(map(str, counts))
    limit = number(params.atol) if params.tolerance == "absolute" else "float32's worst case"
    return Story(
        "A PyTorch user tested thousands of random convolutions, a method called *fuzzing*. Each "
        "trial ran on the CPU and the GPU, and failed if they differed by 0.001 or more at any "
        "output. The user reported that the two agreed to only three digits, and to one digit with "
        "several input channels, and nobody could reproduce it.",
        [
            [
                Data("A random input", f"channels: {channels}; side: {span('size')}"),
                Operation("Pad", f"by {span('padding')}"),
                Operation("Conv, on each device", f"filter {span('kernel')}", marked=True),
                Data("Two outputs", f"channels: {params.out_channels}"),
                Operation("Worst gap", f"against {limit}"),
                Data("Pass or fail", counted(params.trials, "trial")),
            ]
        ],
        f"Each device has its own routine for the dashed step. Its stride is {span('stride')}, and "
        f"its dilation {span('dilation')}.",
    )


def script(params: Params) -> str:
    return standalone_script(_QUESTION, params, _SCRIPT, vars(trials))


SCENARIO = Scenario(
    name="fuzzed-conv",
    question=_QUESTION,
    params_type=Params,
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
            "The user's own test",
            {"trials": 6000, "min_channels": 1, "max_channels": 1, "channel_steps": "every"},
            "The user's test only ever tried one channel. No trial runs in TF32, and none fails.",
            lambda result: metric(result, "failed_trials") == metric(result, "tf32_trials") == 0,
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
        "The tolerance costs one more conv, and is a worst case, so a small bug can pass it, as "
        "TF32 can in a long sum. Convs that used TF32 tensor cores can run slower.",
        summary="TF32 off, and a scale-aware tolerance",
        line="torch.backends.cudnn.allow_tf32 = False\natol = terms * eps * sizes.max()",
    ),
    story=_story,
    check=trials.check,
    work=trials.work,
    workloads=trials.workloads,
    script=script,
)
