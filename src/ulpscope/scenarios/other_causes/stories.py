"""Each cause's problem, and a picture of the two runs that it sets apart."""

from ulpscope.lab import Data, Operation, Story
from ulpscope.scenarios.other_causes.demonstration import Params

_PROBLEMS = {
    "seeds": "People set every seed and expect a CPU run and a GPU run to start alike. Yet the "
    "first random number already differs, and in its first digit.",
    "atomics": "The same script on the same GPU gives a slightly different answer every time, with "
    "no random numbers in it. Operations that scatter values into shared totals do this.",
    "division": "A user scaled an image with `x / 255`, and got other bits on the GPU. There is no "
    "sum here to reorder, and no TF32.",
    "in-place": "A user asked why `x /= 255` and `x = x / 255` gave different results. Their "
    "arithmetic is the same, so the answer lies in what each overwrites.",
    "fused": "A formula is rewritten as one call, or compiled into one kernel, and its last bit "
    "changes. It has only one product and one sum, so their order is not the cause.",
    "functions": "Two machines apply exp or tanh to the very same numbers, and some last bits "
    "differ. Nothing is being added up, so no order or flag explains it.",
    "batch": "A test checks that a sample gives the same output alone as in a batch, and fails. "
    "Yet rows never mix in a Linear, and the test can fail on a CPU too.",
    "training-mode": "A trained model's outputs differ in the first digit from one call to "
    "the next. That gets blamed on the GPU, but it is far too large for rounding.",
    "near-tie": "A classifier's scores agree between CPU and GPU to three digits, yet a few "
    "predicted classes differ. A tiny error has become a different answer.",
    "planted-bug": "Not every gap is rounding: some that people report are real bugs. We planted "
    "one in a convolution, to show a test that tells the two apart.",
}


def story(params: Params) -> Story:
    start, first, second, end = _runs(params)
    rows = [(start, step, end) for step in (first, second)]
    caption = "A dashed step is where the two runs can part." * (first.marked or second.marked)
    return Story(_PROBLEMS[params.cause], rows, caption)


def _runs(params: Params) -> tuple[Data, Operation, Operation, Data]:
    """What goes in, what each of the two runs does to it, and what comes out."""

    def unless_fixed(label: str, symptom: str, cure: str) -> Operation:
        return Operation(label, cure if params.fixed else symptom, marked=not params.fixed)

    scattering = unless_fixed("index_add_", "on a GPU, in order of arrival", "deterministic mode")
    division, layers = f"x / {params.divisor}", "Dropout or batch norm"
    training = unless_fixed(layers, "in training mode", "after eval()")
    return {
        "seeds": (
            Data("Seed", str(params.seed)),
            Operation("torch.rand", "on the CPU"),
            unless_fixed("torch.rand", "on the device", "on the CPU, then moved"),
            Data("Numbers", (16,)),
        ),
        "atomics": (Data("Values", (32_768,)), scattering, scattering, Data("Totals", (16,))),
        "division": (
            Data("x", "0, 1, …, 255"),
            Operation(division, "on the CPU"),
            unless_fixed(division, "on the device, by a number", "on the device, by a tensor"),
            Data("Quotients", (256,)),
        ),
        "in-place": (
            Data("A white image", (4, 4)),
            unless_fixed("To the CPU, then x /= 255", "with no copy", "with a copy"),
            Operation("To the device, then x /= 255", "a GPU always gets a copy"),
            Data("Scaled image", "on each of 3 passes"),
        ),
        "fused": (
            Data("a, b, c", (3, 400)),
            Operation("a * b + c", "on the CPU"),
            Operation(
                "a * b + c" if params.fixed else "torch.addcmul",
                "on the device",
                marked=not params.fixed,
            ),
            Data("Results", (400,)),
        ),
        "functions": (
            Data("x, from −4 to 4", (600,)),
            unless_fixed("exp and tanh", "by the CPU's library", "on the CPU, in float64"),
            unless_fixed("exp and tanh", "by the device's library", "on the device, in float64"),
            Data("float32 results", (2, 600)),
        ),
        "batch": (
            Data("One row", (1, 1000)),
            unless_fixed("Linear", "alone", f"padded to {params.batch} rows"),
            Operation("Linear", f"in a batch of {params.batch}"),
            Data("Its outputs", (1000,)),
        ),
        "training-mode": (Data("Input", (8, 256)), training, training, Data("Output", (8, 256))),
        "near-tie": (
            Data("Features", (16_384, 32)),
            Operation("Linear, then argmax", "on the CPU"),
            Operation(
                "Linear, then argmax",
                f"on the device, TF32 {'off' if params.fixed else 'allowed'}",
                marked=True,
            ),
            Data("Predictions", (16_384,)),
        ),
        "planted-bug": (
            Data("Image", (16, 16, 16)),
            Operation("PyTorch's 3×3 conv", "padded with zeros"),
            unless_fixed("Our 3×3 conv", "padded with edge pixels", "padded with zeros"),
            Data("Output", (16, 16, 16)),
        ),
    }[params.cause]
