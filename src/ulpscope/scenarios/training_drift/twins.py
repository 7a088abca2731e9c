"""Twins: two runs of one problem that differ in one thing."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from ulpscope.analysis.measures import doubles
from ulpscope.arithmetic.formats import Doubles
from ulpscope.lab import Device, Flags, cpu_device
from ulpscope.scenarios.training_drift import problem
from ulpscope.scenarios.training_drift.params import Params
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

PAIRS: dict[str, Pair] = {
    "init-on-device": (Setup(), Setup(on_device=True, device_generator=True)),
    "same-weights": (Setup(), Setup(on_device=True)),
    "tf32": (Setup(), Setup(on_device=True, tf32=True)),
    "one-ulp": (Setup(), Setup(nudged=True)),
    "float64": (Setup(float64=True), Setup(on_device=True, float64=True)),
    "nothing": (Setup(on_device=True), Setup(on_device=True, repeat=True)),
}


def pair_for(twin: str, device: Device) -> Pair:
    """The twins as this device can run them."""
    first, second = PAIRS[twin]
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
        with randomness.preserved(device.torch_device), self._on(drawer):
            torch.manual_seed(seed)
            u, v = problem.draw_weights(params.width, params.depth, drawer.torch_device)
        if setup.nudged:
            problem.nudge(u)
        inside, edges = problem.draw_points(params.points)
        if setup.points_reversed:
            inside, edges = inside.flip(0), edges.flip(0)
        dtype = torch.float64 if setup.float64 else torch.float32
        u, v = self._device.put([[weight.to(dtype) for weight in each] for each in (u, v)])
        self._training = problem.Training(u, v, inside, edges, params.learning_rate)

    @contextmanager
    def _on(self, device: Device) -> Iterator[None]:
        with torch.enable_grad(), device.active(self._flags) as trace:
            yield
        self.is_exact &= trace.exact

    def epoch_in_halves(self) -> Iterator[None]:
        """Train for one epoch, with a pause after the loss and another after the update."""
        with self._on(self._device):
            loss = self._training.next_loss()
        yield
        with self._on(self._device):
            self._training.learn_from(loss)
        yield

    def loss(self) -> float:
        with self._on(self._device):
            return self._training.loss_of_u().item()

    def checkpoint(self, loss: float) -> Checkpoint:
        """It is given the `loss`, which is most of the work, so that a caller can pause between."""
        side = torch.linspace(0, 1, MAP_SIDE)
        with self._on(self._device):
            return Checkpoint(
                epoch=self._training.epoch,
                weights=self._training.flat_weights().numpy(),
                loss=loss,
                printed_error=self._training.printed_error(),
                solution=doubles(self._training.solution(torch.cartesian_prod(side, side))),
            )
