"""A Linear layer and a 1×1 conv with the same weights answer to different TF32 flags."""

from ulpscope.fixes import TF32_OFF
from ulpscope.lab import Fix, Preset, Result, Scenario, metric
from ulpscope.scenarios.linear_vs_conv import blocks
from ulpscope.scenarios.linear_vs_conv.blocks import Params
from ulpscope.scenarios.linear_vs_conv.experiment import experiment, time_versions


def _large_sum_of_small_gaps(result: Result) -> bool:
    return metric(result, "sum_abs") > 0.3 and metric(result, "max_abs") < 1e-3


SCENARIO = Scenario(
    name="linear-vs-conv",
    question="Why do a Linear and a 1×1 conv disagree?",
    params_type=Params,
    runs=blocks.both_versions,
    figures=blocks.figures,
    experiment=experiment,
    presets=(
        Preset(
            "as-reported",
            "PyTorch's defaults",
            {"conv_tf32": True, "matmul_tf32": False},
            "By default only the conv uses TF32, and tiny gaps add up to an alarming sum.",
            lambda result: (
                _large_sum_of_small_gaps(result) and metric(result, "linear_error") < 1e-6
            ),
        ),
        Preset(
            "both-off",
            "TF32 in neither",
            {"conv_tf32": False, "matmul_tf32": False},
            "With TF32 off in both, they agree to float32 rounding.",
            lambda result: metric(result, "sum_abs") < 0.01 and metric(result, "conv_error") < 1e-6,
        ),
        Preset(
            "matmul-only",
            "TF32 in Linear only",
            {"conv_tf32": False, "matmul_tf32": True},
            "Swap the flags and the gap is as large, but now the conv is the accurate one.",
            lambda result: _large_sum_of_small_gaps(result) and metric(result, "conv_error") < 1e-6,
        ),
        Preset(
            "both-on",
            "TF32 in both",
            {"conv_tf32": True, "matmul_tf32": True},
            "With TF32 in both, they agree with each other while both are far from exact.",
            lambda result: 5 * metric(result, "max_abs") < metric(result, "linear_error"),
        ),
    ),
    fix=Fix(
        {"conv_tf32": False, "matmul_tf32": False},
        TF32_OFF,
        "Large layers can run several times slower.",
        summary="stop using TF32",
    ),
    story=blocks.story,
    check_steps=blocks.check_steps,
    work=lambda params: 8 * params.batch * params.channels * params.hidden,
    details={"timings": time_versions},
    recorded_stops=(("batch",),),
)
