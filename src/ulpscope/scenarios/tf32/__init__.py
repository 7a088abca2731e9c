"""What TF32 costs in accuracy and buys in speed, beside FP32, FP16 and BF16."""

from ulpscope.fixes import TF32_OFF
from ulpscope.lab import Data, Fix, Operation, Preset, Scenario, Story, metric
from ulpscope.scenarios.tf32 import operation
from ulpscope.scenarios.tf32.experiment import experiment, sweep_terms, time_squares
from ulpscope.scenarios.tf32.operation import Params
from ulpscope.text import counted


def _story(params: Params) -> Story:
    x, weight = ("×".join(map(str, shape)) for shape in operation.operand_shapes(params))
    return Story(
        "NVIDIA's GPUs have a faster mode, *TF32*, that rounds float32 inputs to about 3 digits. "
        "PyTorch allows it in convs by default, and in matmuls if you ask.",
        [
            [
                Data("Input and weight", f"{x} and {weight}"),
                Operation("Shorten", marked=True),
                Operation("Multiply and add", counted(params.terms, "product")),
                Data("Output", params.geometry.output_shape),
            ]
        ],
        "Only TF32 takes the dashed step.",
    )


SCENARIO = Scenario(
    name="tf32",
    question="What does TF32 cost, and what does it buy?",
    params_type=Params,
    runs=operation.in_four_formats,
    figures=operation.figures,
    experiment=experiment,
    presets=(
        Preset(
            "matmul",
            "A matmul",
            {"operation": "matmul"},
            "TF32 leaves about 3 digits right, where float32 leaves 6.",
            lambda result: (
                max(2e-4, 100 * metric(result, "rel_l2_fp32"))
                < metric(result, "rel_l2_tf32")
                < 4e-4
            ),
        ),
        Preset(
            "conv",
            "A conv",
            {"operation": "conv"},
            "A conv is a matmul underneath, and TF32 costs it the same.",
            lambda result: 2e-4 < metric(result, "rel_l2_tf32") < 4e-4,
        ),
        Preset(
            "one-row",
            "One row",
            {"m": 1},
            "A matrix-vector product stays in float32, whatever the flag says.",
            lambda result: metric(result, "rel_l2_tf32") < 1e-6,
        ),
        Preset(
            "overflow",
            "Float16 overflows",
            {"distribution": "large"},
            "TF32 has FP16's precision but float32's range, so only FP16 overflows.",
            lambda result: (
                metric(result, "non_finite_fp16") > 0 and metric(result, "rel_l2_tf32") < 4e-4
            ),
        ),
        Preset(
            "integers",
            "Small integers",
            {"distribution": "integers"},
            "Small integers fit in TF32, so a test that uses them can't detect it.",
            lambda result: bool(result.metrics["used_tf32"]) and metric(result, "rel_l2_tf32") == 0,
            show_claim=True,
        ),
    ),
    fix=Fix(
        {"allow_tf32": False},
        TF32_OFF,
        "On a GPU that has TF32, large matmuls and convs can run several times slower.",
        summary="stop using TF32",
    ),
    story=_story,
    check=operation.check,
    check_steps=operation.check_steps,
    work=lambda params: 4 * params.geometry.multiply_adds,
    details={"by-terms": sweep_terms, "timings": time_squares},
    recorded_stops=(("k",), ("operation", "channels")),
)
