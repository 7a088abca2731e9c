"""What can be changed about the training."""

from dataclasses import dataclass

from ulpscope.lab import InputError
from ulpscope.lab.parameters import choice, integer, random_seed, real, switch

# A live run holds the device for half an epoch at a time, so an epoch must stay short.
LARGEST_SIZE = 80_000_000

TWINS = {
    "init-on-device": "Who draws the first weights",
    "same-weights": "Device only",
    "tf32": "Device and TF32",
    "one-ulp": "The last bit of one weight",
    "float64": "Device, both in float64",
    "nothing": "Nothing at all",
}


@dataclass(frozen=True)
class Params:
    twin: str = choice(
        "init-on-device",
        TWINS,
        "The two runs differ in",
        "Both runs have one problem and one seed, with only this changed.",
    )
    epochs: int = integer(
        2000,
        1,
        2000,
        "Epochs",
        "Optimiser steps in each run. A number that was not recorded trains live.",
        stops=(10, 25, 50, 100, 200, 400, 600, 1000, 1500, 2000),
    )
    live: bool = switch(
        False, "Train live, even if recorded", "Settings that were not recorded always train live."
    )
    width: int = integer(40, 2, 128, "Width", "Units in each hidden layer.")
    depth: int = integer(4, 1, 8, "Depth", "Residual blocks, of two Linear layers each.")
    points: int = integer(
        1000,
        10,
        4000,
        "Points",
        "Training points inside the square. Each edge gets a fifth as many.",
        stops=(50, 100, 250, 500, 1000, 2000, 4000),
    )
    learning_rate: float = real(
        1e-2,
        1e-5,
        1.0,
        "Learning rate",
        "Adam's first rate. It halves after each 1,000 of an optimiser's own steps.",
        stops=(1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1),
    )
    seeds: int = integer(
        1,
        1,
        5,
        "Seeds to train live",
        "Pairs of runs, from the seed upwards. The recording has three.",
    )
    seed: int = random_seed()

    @property
    def all_seeds(self) -> range:
        return range(self.seed, self.seed + self.seeds)

    @property
    def size(self) -> int:
        return self.points * self.depth * self.width**2


def check(params: Params) -> None:
    if params.size > LARGEST_SIZE:
        raise InputError(
            f"points × depth × width² must be at most {LARGEST_SIZE:,}, not {params.size:,}: "
            "lower points, depth or width"
        )


def work_in_one_epoch(params: Params) -> int:
    """Roughly. The size limit counts one epoch of a pair, and the time limit covers the rest."""
    twins, layers_per_block, passes = 2, 2, 11  # of u and v: values, slopes, edges and gradients
    return twins * layers_per_block * passes * params.size
