"""One run of the function whose noise is measured."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from ulpscope.analysis.noise.disturbing import Disturbance
from ulpscope.analysis.runs.bystanders import Survey
from ulpscope.analysis.runs.placing import Placement
from ulpscope.analysis.runs.running import Inputs, Setup, lost_autocast
from ulpscope.devices import autocast
from ulpscope.nested import tensors_in
from ulpscope.traces import randomness


class Subject:
    """The function and its inputs. Every run starts from the same state, and draws alike."""

    def __init__(self, fn: Callable[..., Any], given: Inputs) -> None:
        self._fn, self._given, self._survey = fn, given, Survey(fn, given)
        places = (x.device for x in tensors_in((fn, given), in_modules=True) if not x.is_cpu)
        is_cuda_in_use = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        self.device = next(places, torch.device("cpu"))
        # The function may reach a GPU that its inputs do not show.
        self._generators = (
            torch.device("cuda") if self.device.type == "cpu" and is_cuda_in_use else self.device
        )
        self.autocast = lost_autocast()
        self.draws_random = False

    def run(self, disturbance: Disturbance | None = None, *, in_float64: bool = False) -> Any:
        """Raises `InputError` if the function fails, as it may where it has no float64 form."""
        as_on_cuda = partial(autocast.without_a_gpu, self.autocast)
        setup = Setup(
            placement=Placement(dtype=torch.float64, widens=True) if in_float64 else Placement(),
            survey=self._survey,
            autocast=as_on_cuda if disturbance and self.device.type == "cpu" else nullcontext,
            draws_on=self._generators,
            may_compile=False,
            reports_writes=bool(disturbance),
        )
        where = "in float64" if in_float64 else "in a plain run"
        if disturbance:
            where = "with its rounding disturbed"

        def call_users_function(*args: Any, **kwargs: Any) -> Any:
            """Its name marks where the user's frames begin, for saying where rounding grew."""
            with disturbance.applied() if disturbance else nullcontext():
                return self._fn(*args, **kwargs)

        with setup.running(self._fn, self._given) as run:
            before = randomness.fingerprint(self._generators)
            output = run.call(call_users_function, where)
            self.draws_random |= randomness.fingerprint(self._generators) != before
            kept = run.kept(output)
            if disturbance:  # the copies have the same past
                for tensor, copy in zip(tensors_in(output), tensors_in(kept), strict=True):
                    disturbance.pasts.put(copy, disturbance.pasts.of(tensor))
            return kept
