"""What `trace` and `diagnose` both need to run a user's model without disturbing it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ulpscope.analysis.verdicts import Verdict
from ulpscope.devices.base import Device
from ulpscope.errors import InputError
from ulpscope.nested import tensors_in
from ulpscope.traces.values import copied, moved


@dataclass(frozen=True)
class Inputs:
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def placed(self, device: torch.device, dtype: torch.dtype | None = None) -> "Inputs":
        """Fresh copies for one call, since a model may overwrite them."""
        # A caller who put some inputs on a GPU left the others on the CPU on purpose.
        is_placed = any(not tensor.is_cpu for tensor in tensors_in(self))

        def place(tensor: Tensor) -> Tensor:
            return moved(tensor, tensor.device if is_placed and tensor.is_cpu else device, dtype)

        return copied(self, place)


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


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise InputError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise InputError("model has lazy layers with no weights yet: run it once first")


def placed_copy(
    model: nn.Module,
    device: torch.device,
    dtype: torch.dtype | None = None,
    *,
    share_weights: bool = False,
) -> nn.Module:
    """With `share_weights`, the parameters keep their memory and their dtype."""

    def place(tensor: Tensor) -> Tensor:
        # Module.to() moves the registered integers; others, such as lengths, stay on the CPU.
        stays = tensor.is_cpu and not (tensor.is_floating_point() or tensor.is_complex())
        return moved(tensor, tensor.device if stays else device, dtype)

    try:
        return copied(model, place, share_weights=share_weights).to(device)
    except Exception as error:
        raise InputError(f"model could not be copied: {_one_line(error)}") from error


def lost_autocast(device: Device) -> torch.dtype | None:
    """The dtype of a caller's `torch.autocast("cuda")`, which PyTorch turns off without a GPU.

    Only the depth of open autocast blocks is left of it. One with `enabled=False` looks the same,
    so a report must say what it assumed.
    """
    depth = torch.autocast_increment_nesting() - 1
    torch.autocast_decrement_nesting()
    is_lost = depth == 1 and not (torch.cuda.is_available() or torch.is_autocast_enabled("cpu"))
    return torch.get_autocast_dtype("cuda") if is_lost and device.is_emulated else None


def failure(where: str, error: Exception) -> InputError:
    return InputError(f"model failed {where}: {_one_line(error)}")


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def listed_layers(names: Iterable[str]) -> str:
    """The first few, for a sentence."""
    unique = [f"'{name}'" if name else "the model itself" for name in dict.fromkeys(names)]
    return ", ".join(unique[:4]) + (f" and {len(unique) - 4} more" if len(unique) > 4 else "")
