"""What `trace` and `diagnose` both need to run a user's model without disturbing it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch

from ulpscope.analysis.runs.isolation import placed_inputs
from ulpscope.analysis.verdicts import Verdict
from ulpscope.devices.base import Device
from ulpscope.errors import InputError
from ulpscope.traces.modules import WatchingError


@dataclass(frozen=True)
class Inputs:
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def placed(self, device: torch.device, dtype: torch.dtype | None = None) -> "Inputs":
        """Fresh copies for one call, since a model may overwrite them."""
        return placed_inputs(self, device, dtype)


@dataclass(frozen=True)
class Conclusion:
    verdict: Verdict
    summary: str
    culprit: str | None = None
    cause: str | None = None
    certain: bool = True

    def doubted(self, reason: str) -> "Conclusion":
        summary = f"Can't tell: {reason}. The best guess: {self.summary}"
        return replace(self, summary=summary, certain=False)


def lost_autocast(device: Device) -> torch.dtype | None:
    """The dtype of a caller's `torch.autocast("cuda")`, which PyTorch turns off without a GPU.

    All that shows of such a block is the count of open autocast blocks. A block with
    `enabled=False` looks the same, so a report must say what it assumed.
    """
    depth = torch.autocast_increment_nesting() - 1
    torch.autocast_decrement_nesting()
    is_lost = depth == 1 and not (torch.cuda.is_available() or torch.is_autocast_enabled("cpu"))
    return torch.get_autocast_dtype("cuda") if is_lost and device.is_emulated else None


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


def listed_layers(names: Iterable[str]) -> str:
    """The first few, for a sentence."""
    unique = [f"'{name}'" if name else "the model itself" for name in dict.fromkeys(names)]
    return ", ".join(unique[:4]) + (f" and {len(unique) - 4} more" if len(unique) > 4 else "")
