"""A picture of the two runs that each cause sets apart."""

from ulpscope.lab import Data, Operation, Story
from ulpscope.scenarios.other_causes.demonstration import Params


def story(params: Params, symptom: str) -> Story:
    start, first, second, end = _runs(params)
    rows = [(start, step, end) for step in (first, second)]
    has_dashes = first.marked or second.marked
    caption = "A dashed step is where the two runs can part." if has_dashes else ""
    return Story(f"**The symptom:** “{symptom}”", rows, caption)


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
