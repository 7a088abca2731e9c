"""The problem behind the page, and a picture of the layer."""

from ulpscope.lab import Data, Operation, Story
from ulpscope.scenarios.batch_size import block
from ulpscope.scenarios.batch_size.block import Params
from ulpscope.text import counted

_PROBLEM = "A sample should give the same output alone as in a batch."
_BLOCK = (
    "Here it goes through a *depthwise-separable conv*: one conv mixes the channels, and another "
    "filters each by itself."
)
_OWN_LAYER = "But a GPU picks its routine by the batch's shape."


def story(params: Params) -> Story:
    x, weight, *_ = block.input_shapes(params, params.batch)
    calls = block.geometries(params)
    sums = [counted(each.channels * each.taps, "product") for each in calls]
    output = params.batch, params.out_channels, *calls[-1].output_shape[2:]
    if params.layer == "linear":
        output = params.batch, *calls[-1].output_shape
    window = f"{params.kernel}×{params.kernel}"
    middle: list[Data | Operation]
    if params.layer == "block":
        middle = [
            Operation("1×1 conv", sums[0], marked=True),
            Operation(f"{window} depthwise conv", sums[1]),
            Operation("Sum", f"of channels, in groups of {params.depth}"),
        ]
    else:
        name = f"{window} Conv2d" if params.layer == "conv" else "Linear"
        detail = f"{sums[0]}, with a weight of {'×'.join(map(str, weight))}"
        middle = [Operation(name, detail, marked=True)]
    return Story(
        f"{_PROBLEM} {_BLOCK if params.layer == 'block' else _OWN_LAYER}",
        [[Data("Input", x), *middle, Data("Output", output)]],
        "The batch size can change the dashed step. Inputs and weights are random.",
    )
