"""A GPU that is not there: its matrix products and convolutions run on the CPU, by plans."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from ulpscope.arithmetic.architectures import find_core
from ulpscope.arithmetic.formats import TF32
from ulpscope.arithmetic.plans import Plan
from ulpscope.devices.base import Device, Labelled, T, Timing
from ulpscope.devices.calls import Call, CallLog
from ulpscope.devices.estimates import Estimator
from ulpscope.devices.flags import DEFAULT_FLAGS, Flags, applied, tf32_allowed
from ulpscope.devices.interception import intercepting
from ulpscope.devices.provenance import Provenance, Source
from ulpscope.devices.recognition import Recognised
from ulpscope.devices.recording import Entry, Recording
from ulpscope.devices.recurrent import Unfused

# These make or move values, and round nothing.
_PLUMBING = (
    *("empty", "zeros", "ones", "full", "new_", "clone", "copy_", "fill_", "zero_", "cat"),
    *("stack", "_unsafe_view", "constant_pad_nd", "unsafe_split", "lift_fresh"),
)


class EmulatedGpu(Device):
    torch_device = torch.device("cpu")
    is_emulated = is_gpu = has_float64 = True

    def __init__(
        self, key: str, name: str, architecture: str | None, recording: Recording, *, own: bool
    ) -> None:
        """Unless the recording is this GPU's `own`, it only guides estimates."""
        self.key, self.name, self.architecture = key, name, architecture
        self.has_tf32 = find_core(architecture or "", TF32) is not None
        self.recording = recording if own else Recording(name, architecture, {})
        self._estimator = Estimator(recording, architecture)

    @classmethod
    def of(cls, recording: Recording) -> "EmulatedGpu":
        """The GPU that a user's recording was made on."""
        return cls("recording", recording.gpu_name, recording.architecture, recording, own=True)

    def entry(self, call: Call) -> Entry | None:
        return None if call.layout == "other" else self.recording.calls.get(call)

    def plan(self, call: Call) -> Labelled[Plan]:
        entry = self.entry(call)
        if entry and entry.exact:
            return Labelled(entry.plan, Provenance(Source.EMULATED, self.name))
        return Labelled(self._estimator.plan(call), Provenance(Source.ESTIMATED, self.name))

    @contextmanager
    def active(self, flags: Flags = DEFAULT_FLAGS) -> Iterator[CallLog]:
        with applied(flags), self.emulating() as log:
            yield log

    @contextmanager
    def emulating(
        self, observer: Callable[[Recognised, torch.Tensor], object] | None = None
    ) -> Iterator[CallLog]:
        """Emulate under whatever flags are set. `observer` sees each call and its output."""
        log, unfused = CallLog(self.name, is_emulated=True), Unfused()

        def compute(found: Recognised, natively: Callable[[], torch.Tensor]) -> torch.Tensor:
            call, operands, shape = found
            if operands.input.is_meta:
                return natively()
            if unfused.in_recurrent_layer and call.dtype == "fp32":
                tf32 = tf32_allowed("rnn" if torch.backends.cudnn.enabled else "matmul")
                call = replace(call, tf32=tf32, layout="other")
            plan = self.plan(call)
            log.note_call(call, plan.provenance.source)
            # An enclosing emulation must not see the conversions below.
            with torch._C._DisableTorchDispatch():
                is_last = call.layout == "channels_last" and len(shape) == 4
                layout = torch.channels_last if is_last else torch.contiguous_format
                output = torch.empty(shape, dtype=torch.float32, device="cpu", memory_format=layout)
                # A copy by torch would leave its threads spinning on the emulator's cores.
                output.numpy()[...] = call.replay(plan.value, operands).reshape(shape)
                output = output.to(operands.input.device, operands.input.dtype)
            if observer:
                observer(found._replace(call=call), output)
            return output

        def note(operation: Any, output: Any) -> None:
            first = output[0] if isinstance(output, tuple | list) and output else output
            if isinstance(first, torch.Tensor) and first.is_floating_point():
                name = operation.overloadpacket.__name__
                if not operation.is_view and not name.startswith(_PLUMBING):
                    log.note_left(name)

        with unfused, intercepting(compute, note):
            yield log

    def uses_tf32(self, call: Call) -> Labelled[bool]:
        if entry := self.entry(call):
            return Labelled(entry.uses_tf32, Provenance(Source.RECORDED, self.name))
        plan = self.plan(call)
        return Labelled(plan.value.uses_tf32, plan.provenance)

    def observe(self, key: str, measure: Callable[[], T]) -> Labelled[T] | None:
        if key not in self.recording.figures:
            return None
        return Labelled(self.recording.figures[key], Provenance(Source.RECORDED, self.name))

    def time(
        self, key: str, function: Callable[..., Any], *inputs: Any, flags: Flags = DEFAULT_FLAGS
    ) -> Labelled[Timing] | None:
        figure = self.observe(key, dict[str, Any])
        return Labelled(Timing(**figure.value), figure.provenance) if figure else None

    def environment(self) -> dict[str, str]:
        recorded = {f"recorded_{name}": value for name, value in self.recording.versions.items()}
        return {"device": f"{self.name} (emulated)", "torch": str(torch.__version__), **recorded}
