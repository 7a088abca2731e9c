"""Many runs of the user's model on one device, each from the state that it was given in."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ulpscope.analysis.runs.bystanders import Survey
from ulpscope.analysis.runs.placing import Placement
from ulpscope.analysis.runs.running import (
    Inputs,
    ModelError,
    Setup,
    blamed,
    cuda_autocast,
    lost_autocast,
)
from ulpscope.devices import autocast
from ulpscope.devices.base import Device, Timing
from ulpscope.traces.events import Trace, Traced
from ulpscope.traces.flags import Flags, keep_cudnn_readable
from ulpscope.traces.modules import Keeper, following, own_work
from ulpscope.traces.values import snapshot


@dataclass
class Runner:
    model: nn.Module
    inputs: Inputs
    device: Device
    dtype: torch.dtype | None = None
    survey: Survey | None = None
    edits: tuple[str, ...] = ()  # code that changes `model` before each run, for that run alone
    heeds_autocast: bool = True
    # PyTorch's fused transformer layers are left off, so that all runs take the same path.
    takes_fast_path: bool = False
    # Float64 weights are made one at a time as they are used, to save memory, if the code allows.
    widens_as_it_runs: bool = True
    _reads_flags: bool = field(default=False, init=False)

    @property
    def assumed_autocast(self) -> torch.dtype | None:
        return lost_autocast() if self.device.is_emulated else None

    def run(
        self,
        flags: Flags,
        new_keeper: Callable[[Trace], Keeper] | None = None,
        within: Callable[[Trace], AbstractContextManager[object]] = nullcontext,
        *,
        watched: bool = False,
    ) -> Traced[list[Tensor]]:
        """One forward pass, `within` that block. A keeper is shown each module's tensors."""
        widens = self.dtype == torch.float64 and self.widens_as_it_runs
        trace = Trace(self.device.name, self.device.is_emulated) if watched else None
        setup = self._setup(device=self.device, flags=flags, trace=trace, widens=widens)
        where = "in float64" if self.dtype == torch.float64 else f"on the {self.device.name}"
        try:
            with setup.running(self.model, self.inputs) as run, ExitStack() as stack:
                model: Callable[..., Any] = self.model
                with own_work(run.trace):
                    if new_keeper:
                        place, keeper = self.device.torch_device, new_keeper(run.trace)
                        followed = following(
                            self.model, run.trace, place, keeper, into_compiled=True
                        )
                        model = stack.enter_context(followed)
                    stack.enter_context(within(run.trace))
                output = run.call(model, where)
                with own_work(run.trace):
                    return Traced(snapshot(output), run.trace)
        except ModelError as error:
            if "TF32" in str(error.__cause__) and not self._reads_flags:
                keep_cudnn_readable()
                self._reads_flags = True
            elif widens:
                self.widens_as_it_runs = False
            else:
                raise
        return self.run(flags, new_keeper, within, watched=watched)

    def time(self, flags: Flags) -> Timing | None:
        setup = self._setup(is_timed=True)
        with setup.running(self.model, self.inputs) as run, setup.autocast():
            forward = partial(self.model, *run.inputs.args, **run.inputs.kwargs)
            timing = self.device.time("diagnose", forward, flags=flags)
        return timing.value if timing else None

    def _setup(self, widens: bool = False, **options: Any) -> Setup:
        assumed = partial(cuda_autocast, self.assumed_autocast)
        place = self.device.torch_device
        return Setup(
            placement=Placement(place, self.dtype, Placement(place) if widens else None, widens),
            survey=self.survey,
            changes=self._edit,
            autocast=assumed if self.heeds_autocast else autocast.ignored,
            may_compile=False,
            **options,
        )

    def _edit(self) -> None:
        """The code is ulpscope's own. It runs as text, so that a fix is tried as it is shown."""
        torch.backends.mha.set_fastpath_enabled(self.takes_fast_path)
        with blamed("as it was being changed"):
            exec("\n".join(self.edits), {"model": self.model, "torch": torch})
