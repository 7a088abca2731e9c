"""What every entry point needs to run a user's code."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from ulpscope.analysis.runs.isolation import placed_inputs
from ulpscope.errors import InputError
from ulpscope.traces.modules import WatchingError

QUIET_SECONDS = 5.0  # work that is shorter than this shows no progress


@dataclass(frozen=True)
class Inputs:
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def placed(self, device: torch.device, dtype: torch.dtype | None = None) -> "Inputs":
        """Fresh copies for one call, since a model may overwrite them."""
        return placed_inputs(self, device, dtype)


def lost_autocast() -> torch.dtype | None:
    """The dtype of a caller's `torch.autocast("cuda")`, which PyTorch turns off without a GPU.

    All that shows of such a block is the count of open autocast blocks. A block with
    `enabled=False` looks the same, so a report must say what it assumed.
    """
    depth = torch.autocast_increment_nesting() - 1
    torch.autocast_decrement_nesting()
    is_lost = depth == 1 and not (torch.cuda.is_available() or torch.is_autocast_enabled("cpu"))
    return torch.get_autocast_dtype("cuda") if is_lost else None


def failure(where: str, error: Exception) -> InputError:
    return InputError(f"model failed {where}: {one_line(error)}")


@contextmanager
def blamed(where: str) -> Iterator[None]:
    """For a block that runs the model: an error is the model's, unless it is marked as ours."""
    try:
        yield
    except (InputError, WatchingError):
        raise
    except Exception as error:
        raise failure(where, error) from error


def one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def announcer(name: str) -> Callable[[str], None]:
    """Gives a function that prints the stage that the work has reached, once it has taken long."""
    start = time.monotonic()

    def announce(stage: str) -> None:
        if (seconds := time.monotonic() - start) >= QUIET_SECONDS:
            print(f"ulpscope.{name}, {seconds:.0f} s: {stage}", file=sys.stderr, flush=True)

    return announce
