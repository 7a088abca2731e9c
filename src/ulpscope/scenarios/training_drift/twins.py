"""Twins: two runs of one problem that differ in one thing."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from ulpscope.analysis.measures import doubles
from ulpscope.arithmetic.formats import Doubles
from ulpscope.lab import Device, Flags, Progress, Steps, cpu_device
from ulpscope.scenarios.training_drift.params import Params
from ulpscope.scenarios.training_drift.problem import Training, distance, draw_points, draw_weights
from ulpscope.steps import T
from ulpscope.traces import randomness

MAP_SIDE = 21


@dataclass(frozen=True)
class Setup:
    """How one run departs from a float32 run on the CPU."""

    on_device: bool = False
    device_generator: bool = False
    tf32: bool = False
    nudged: bool = False
    float64: bool = False
    points_reversed: bool = False  # the same mathematics, summed in another order
    repeat: bool = False  # changes nothing, but keeps the run from being shared with its twin

    def label(self, device_word: str) -> str:
        traits = {
            "own generator": self.device_generator,
            "TF32": self.tf32,
            "one bit off": self.nudged,
            "float64": self.float64,
            "reversed": self.points_reversed,
            "second run": self.repeat,
        }
        place = device_word if self.on_device else "CPU"
        return ", ".join([place, *(trait for trait, present in traits.items() if present)])


Pair = tuple[Setup, Setup]


def twins_of(twin: str) -> Pair:
    return {
        "init-on-device": (Setup(), Setup(on_device=True, device_generator=True)),
        "same-weights": (Setup(), Setup(on_device=True)),
        "tf32": (Setup(), Setup(on_device=True, tf32=True)),
        "one-ulp": (Setup(), Setup(nudged=True)),
        "float64": (Setup(float64=True), Setup(on_device=True, float64=True)),
        "nothing": (Setup(on_device=True), Setup(on_device=True, repeat=True)),
    }[twin]


def start(setup: Setup, params: Params, seed: int, device: torch.device) -> Training:
    torch.manual_seed(seed)
    u, v = draw_weights(params.width, params.depth, device if setup.device_generator else "cpu")
    if setup.nudged:  # the first weight moves up to the next float
        u[0][0, 0] = torch.nextafter(u[0][0, 0], u[0][0, 0] + 1)
    inside, edges = draw_points(params.points)
    if setup.points_reversed:
        inside, edges = inside.flip(0), edges.flip(0)
    place = device if setup.on_device else "cpu"
    dtype = torch.float64 if setup.float64 else torch.float32
    u, v = ([weight.to(place, dtype) for weight in weights] for weights in (u, v))
    return Training(u, v, inside, edges, params.learning_rate)


def train_twins(params: Params, device: torch.device) -> dict[str, float]:
    setups = twins_of(params.twin)
    torch.backends.cuda.matmul.allow_tf32 = setups[1].tf32
    first, second = (start(setup, params, params.seed, device) for setup in setups)
    initial_distance = distance(first.flat_weights(), second.flat_weights())
    for _ in range(params.epochs):
        first.train_one_epoch()
        second.train_one_epoch()
    return {
        "initial_distance": initial_distance,
        "final_distance": distance(first.flat_weights(), second.flat_weights()),
        "first_printed_error": first.printed_error(),
        "second_printed_error": second.printed_error(),
    }


def pair_for(twin: str, device: Device) -> Pair:
    """The twins as this device can run them."""
    first, second = twins_of(twin)
    if second.float64 and (device.is_emulated or not device.has_float64):
        # The CPU would only repeat itself, and wrongly suggest that float64 never drifts.
        return first, replace(first, points_reversed=True)
    return first, second


def checkpoint_epochs(epochs: int) -> list[int]:
    """When to look at a run: most often early on, where the distance grows fastest."""
    marks = [*range(10), *range(10, 200, 10), *range(200, 600, 25), *range(600, epochs, 50)]
    return [*(mark for mark in marks if mark < epochs), epochs]


@dataclass(frozen=True)
class Checkpoint:
    """Holds arrays, since tensors would each need shared memory to leave a worker process."""

    epoch: int
    weights: Doubles
    loss: float
    printed_error: float
    solution: Doubles  # u on a grid of MAP_SIDE by MAP_SIDE, by x and then y


class Run:
    """One twin. The device's flags are put back whenever a method returns or pauses."""

    def __init__(self, setup: Setup, params: Params, seed: int, device: Device) -> None:
        self._device = device if setup.on_device else cpu_device()
        self._flags = Flags(matmul_tf32=setup.tf32)
        self.is_exact = True  # on an emulated GPU: whether all so far had the real one's bits
        drawer = device if setup.device_generator else cpu_device()
        with randomness.preserved(device.torch_device):
            self._training = self._on(
                drawer, partial(start, setup, params, seed, device.torch_device)
            )

    def _on(self, device: Device, work: Callable[[], T]) -> T:
        with torch.enable_grad(), device.active(self._flags) as trace:
            value = work()
        self.is_exact &= trace.exact
        return value

    def train_until(self, epoch: int, progress: Progress) -> Steps[Checkpoint]:
        """Other visitors wait for a step, so it pauses after each loss and after each update."""
        training, on_device = self._training, partial(self._on, self._device)
        while training.epoch < epoch:
            loss = on_device(training.next_loss)
            yield progress
            on_device(partial(training.learn_from, loss))
            yield progress
        loss = on_device(training.loss_of_u)
        yield progress
        side = torch.linspace(0, 1, MAP_SIDE)
        solution = on_device(partial(training.solution, torch.cartesian_prod(side, side)))
        weights, error = training.flat_weights().numpy(), on_device(training.printed_error)
        return Checkpoint(epoch, weights, loss.item(), error, doubles(solution))
