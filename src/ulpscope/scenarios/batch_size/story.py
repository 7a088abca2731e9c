"""The problem behind the page, and a picture of the layer."""

from ulpscope.lab import Data, Operation, Story
from ulpscope.scenarios.batch_size import block
from ulpscope.scenarios.batch_size.block import Params
from ulpscope.text import counted

_PROBLEM = (
    "A PyTorch user ran a small block of convolutions on a CPU and on a GPU. With one sample the "
    "two agreed, but in a batch of two they differed in the fourth decimal. Samples never mix in "
    "these layers, so how can the batch matter?"
)


def story(params: Params) -> Story:
    x, weight, *_ = block.input_shapes(params, params.batch)
    shapes = block.stage_shapes(params)
    sums = [f"sums of {counted(terms, 'product')}" for terms in block.terms_per_sum(params)]
    window = f"{params.kernel}×{params.kernel}"
    middle: list[Data | Operation]
    if params.layer == "block":
        middle = [
            Operation("1×1 conv", sums[0], marked=True),
            Data("Mixed", shapes[0]),
            Operation(f"{window} depthwise conv", sums[1]),
            Data("Filtered", shapes[1]),
            Operation("Sum, and a bias", f"in groups of {params.depth}"),
        ]
    else:
        name = f"{window} Conv2d" if params.layer == "conv" else "Linear"
        detail = f"{sums[0]}, with a weight of {'×'.join(map(str, weight))}"
        middle = [Operation(name, detail, marked=True)]
    axes = "rows × channels" if params.layer == "linear" else "channels × height × width"
    return Story(
        _PROBLEM + " Here your own layer gets the same test." * (params.layer != "block"),
        [[Data("Input", x), *middle, Data("Output", shapes[-1])]],
        f"Shapes are batch × {axes}. The GPU picks a routine for the dashed step by its shape, "
        "which includes the batch size. Inputs and weights are random.",
    )
