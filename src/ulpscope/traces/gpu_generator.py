"""The state of an emulated GPU's random generator. Like a real one's, it is the whole process's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any

import torch

_SAVED = "emulated_gpu"  # the attribute under which a saved CPU state carries this one


@dataclass
class GpuGenerator:
    seed: int
    calls: int = 0  # that each thread has made since it was seeded
    # False after a draw that was not emulated, which moves a real generator on by an unknown count.
    is_known: bool = True

    @property
    def state(self) -> tuple[int, int, bool]:
        return self.seed, self.calls, self.is_known

    def take(self, calls: int) -> int:
        """Move on by this many calls, and return the number of the first."""
        self.calls += calls
        return self.calls - calls

    def reset(self, seed: int, calls: int = 0, is_known: bool = True) -> None:
        self.seed, self.calls, self.is_known = int(seed) % 2**64, calls, is_known


@cache
def gpu_generator() -> GpuGenerator:
    """PyTorch has no hook for seeding, so its functions are wrapped, once, to tell this one too."""
    generator = GpuGenerator(torch.initial_seed())

    def follow(owner: Any, name: str, react: Callable[..., None]) -> None:
        original = getattr(owner, name)

        @wraps(original)
        def followed(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            react(*args, *kwargs.values(), *[result] * (result is not None))
            return result

        setattr(owner, name, followed)

    def restore(state: torch.Tensor) -> None:
        generator.reset(*getattr(state, _SAVED, generator.state))

    # `torch.manual_seed` calls the first of these.
    follow(torch.cuda, "manual_seed_all", generator.reset)
    follow(torch.cuda, "manual_seed", generator.reset)
    # A checkpoint's second run must draw the same masks, and it saves only the CPU's state.
    follow(torch, "get_rng_state", lambda state: setattr(state, _SAVED, generator.state))
    follow(torch, "set_rng_state", restore)
    return generator
