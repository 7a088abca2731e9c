"""A sample's output changes with the size of its batch, because the kernel does."""

from ulpscope.analysis.measures import FP32_LIMIT
from ulpscope.fixes import TF32_OFF
from ulpscope.lab import Fix, Preset, Result, Scenario, metric
from ulpscope.scenarios.batch_size import block
from ulpscope.scenarios.batch_size.block import Params
from ulpscope.scenarios.batch_size.experiment import experiment, work
from ulpscope.scenarios.batch_size.kernel_map import map_kernels
from ulpscope.scenarios.batch_size.story import story

_SAME_BITS = "For the same bits in any batch, use `ulpscope.batch_invariant()`."


def _shows(result: Result, *, alone: bool, in_batch: bool) -> bool:
    """Whether TF32 was used, and left a gap of its size, just where it is expected."""
    return all(
        result.metrics[f"used_tf32{suffix}"] == expected
        and (metric(result, f"max_abs{suffix}") > FP32_LIMIT) == expected
        for suffix, expected in (("_alone", alone), ("", in_batch))
    )


LINEAR_FIX = Fix(
    {},
    "torch.testing.assert_close(alone, in_batch[:1])  # a tolerance, and not ==",
    "Without TF32, the batch size can move only the last digits, and no flag stops that. Compare "
    "with a tolerance. " + _SAME_BITS,
    "compare with a tolerance",
)
# It sets no parameter, since the page has a switch for the matmul flag already.
LINEAR_TF32_FIX = Fix({}, f"{TF32_OFF}\n{LINEAR_FIX.code}", LINEAR_FIX.cost, "stop using TF32")

SCENARIO = Scenario(
    name="batch-size",
    question="Why does the batch size change my output?",
    params_type=Params,
    runs=block.alone_and_in_batch,
    figures=block.figures,
    experiment=experiment,
    presets=(
        Preset(
            "shows-it",
            "Worse at batch 4",
            {"size": 16, "batch": 4},
            "A batch of 4 gets TF32, and a lone sample does not.",
            lambda result: _shows(result, alone=False, in_batch=True),
        ),
        Preset(
            "as-reported",
            "A user's report",
            {"size": 4, "batch": 2},
            "A user saw it at this size, on an unnamed GPU. An H100 avoids TF32 here.",
            lambda result: _shows(result, alone=False, in_batch=False),
            show_claim=True,
        ),
        Preset(
            "gone-again",
            "Gone again at 32",
            {"size": 16, "batch": 32},
            "There is no threshold: at batch 32, TF32 is gone again.",
            lambda result: (
                _shows(result, alone=False, in_batch=False)
                and bool(result.tables["batches"].query("batch < 32")["tf32"].any())
            ),
        ),
        Preset(
            "reversed",
            "The other way round",
            {"size": 32, "batch": 2},
            "At 32×32, it is the single sample that gets TF32.",
            lambda result: _shows(result, alone=True, in_batch=False),
        ),
        Preset(
            "many-channels",
            "64 channels",
            {"size": 16, "batch": 4, "in_channels": 64},
            "With 64 input channels, both a single sample and a batch get TF32.",
            lambda result: _shows(result, alone=True, in_batch=True),
        ),
        Preset(
            "my-conv",
            "My own Conv2d",
            {"layer": "conv", "in_channels": 64, "out_channels": 128, "batch": 8},
            "By default, an everyday conv usually gets TF32. Enter your own under the chart.",
            lambda result: bool(result.metrics["used_tf32"]),
        ),
        Preset(
            "my-linear",
            "My own Linear",
            {"layer": "linear", "in_channels": 768, "out_channels": 768, "batch": 8},
            "A Linear keeps to float32, yet the batch moves its last bits. Enter your own below.",
            lambda result: 0 < metric(result, "first_sample_max_abs") < FP32_LIMIT,
        ),
    ),
    fix=Fix(
        {"conv_tf32": False},
        TF32_OFF,
        "Large convs can run slower. The last digits may still change, so compare with a "
        "tolerance. " + _SAME_BITS,
        summary="stop using TF32",
    ),
    story=story,
    check=block.check,
    check_steps=block.check_steps,
    work=work,
    details={"map": map_kernels},
    recorded_stops=(("size", "batch"),),
)
