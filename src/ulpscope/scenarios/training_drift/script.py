"""The twins as a standalone program."""

from ulpscope.lab import standalone_script
from ulpscope.scenarios.training_drift import problem
from ulpscope.scenarios.training_drift.params import Params
from ulpscope.scenarios.training_drift.twins import PAIRS, Setup

_BODY = """\
from contextlib import nullcontext as on_cpu

from torch.optim.adam import adam


def start(on="cpu", draws_there=False, dtype=torch.float32, nudged=False, flip=False):
    torch.manual_seed(params.seed)
    with as_device() if draws_there else on_cpu():
        u, v = draw_weights(params.width, params.depth, on if draws_there else "cpu")
    if nudged:
        nudge(u)
    u, v = ([weight.to(on, dtype) for weight in weights] for weights in (u, v))
    points = (each.flip(0) if flip else each for each in draw_points(params.points))
    return Training(u, v, *points, params.learning_rate)


{float64_check}torch.backends.cuda.matmul.allow_tf32 = {tf32}
first, second = start({first}), start({second})
report(initial_distance=distance(first.flat_weights(), second.flat_weights()))
for _ in range(params.epochs):
    with {first_place}():
        first.train_one_epoch()
    with {second_place}():
        second.train_one_epoch()
with {first_place}():
    first_error = first.printed_error()
with {second_place}():
    second_error = second.printed_error()
report(
    final_distance=distance(first.flat_weights(), second.flat_weights()),
    first_printed_error=first_error,
    second_printed_error=second_error,
)
"""

_FLOAT64_CHECK = """\
if device.type == "mps":
    print("This script needs float64, which MPS does not have.")
    raise SystemExit(0)
"""


def script(params: Params) -> str:
    first, second = PAIRS[params.twin]
    return standalone_script(
        "Train twins for one seed. Training amplifies rounding, so on another machine, or with\n"
        "another number of threads, the last figures agree with the page's only in kind.",
        params,
        _BODY.format(
            float64_check=_FLOAT64_CHECK if second.float64 else "",
            tf32=second.tf32,
            first_place="as_device" if first.on_device else "on_cpu",
            second_place="as_device" if second.on_device else "on_cpu",
            first=_arguments(first),
            second=_arguments(second),
        ),
        vars(problem),
        needs_gpu=second.on_device,
    )


def _arguments(setup: Setup) -> str:
    arguments = {
        "on=device": setup.on_device,
        "draws_there=True": setup.device_generator,
        # With no GPU, another order of adding stands in for its float64.
        "flip=emulated": setup.float64 and setup.on_device,
        "dtype=torch.float64": setup.float64,
        "nudged=True": setup.nudged,
    }
    return ", ".join(argument for argument, needed in arguments.items() if needed)
