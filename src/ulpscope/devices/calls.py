"""A call is everything that a GPU library looks at to choose a kernel. Values play no part."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch.nn import functional

from ulpscope.arithmetic.formats import FORMATS, Floats, Format
from ulpscope.arithmetic.geometry import Geometry, Shape
from ulpscope.arithmetic.plans import Plan
from ulpscope.arithmetic.replay import DTYPES, replay
from ulpscope.devices.flags import Flags
from ulpscope.devices.provenance import Provenance, Source

# "" is F.linear's and F.conv2d's usual layout. "other" stands for all that is never recorded:
# unusual strides or alignment, a matrix as bias, a recurrent layer, flags that change kernels.
LAYOUTS = ("", "channels_last", "input.T", "weight.T", "both.T", "mv", "dot", "other")


class Operands(NamedTuple):
    """A call's tensors, shaped as its geometry says."""

    input: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None = None

    def arrays(self) -> tuple[Floats, Floats, Floats | None]:
        bias = None if self.bias is None else to_array(self.bias)
        return to_array(self.input), to_array(self.weight), bias


def to_array(tensor: torch.Tensor) -> Floats:
    return tensor.detach().cpu().float().numpy()


@dataclass(frozen=True)
class Call:
    geometry: Geometry
    dtype: str = "fp32"
    tf32: bool = False  # allowed, which is not to say used
    bias: bool = False
    layout: str = ""

    @classmethod
    def linear(cls, m: int, k: int, n: int, bias: bool = False, tf32: bool = False) -> "Call":
        return cls(Geometry("linear", (m, k), (n, k)), tf32=tf32, bias=bias)

    @classmethod
    def conv2d(
        cls,
        input_shape: Shape,
        weight_shape: Shape,
        stride: int = 1,
        padding: int = 0,
        dilation: int = 1,
        groups: int = 1,
        tf32: bool = True,
    ) -> "Call":
        pairs = (stride, stride), (padding, padding), (dilation, dilation)
        geometry = Geometry("conv2d", tuple(input_shape), tuple(weight_shape), *pairs, groups)
        return cls(geometry, tf32=tf32)

    @property
    def format(self) -> Format:
        return FORMATS[self.dtype]

    @property
    def flags(self) -> Flags:
        """Flags under which `run` makes this call."""
        return replace(
            Flags(), **{"conv_tf32" if self.geometry.is_conv else "matmul_tf32": self.tf32}
        )

    def place(self, operands: Operands, device: torch.device) -> Operands:
        """The operands on `device`, in this call's dtype and memory layout."""
        input, weight, bias = (
            None if tensor is None else tensor.to(device, DTYPES[self.dtype]).contiguous()
            for tensor in operands
        )
        assert input is not None
        assert weight is not None
        if self.layout == "channels_last":
            input, weight = (x.to(memory_format=torch.channels_last) for x in (input, weight))
        if self.layout in ("input.T", "both.T"):
            input = _column_major(input)
        if self.layout in ("weight.T", "both.T"):
            weight = _column_major(weight)
        return Operands(input, weight, bias)

    def run(self, operands: Operands) -> torch.Tensor:
        """Make the call with PyTorch, on placed operands."""
        (input, weight, bias), shape = operands, self.geometry
        if shape.op == "conv2d":
            return functional.conv2d(
                input, weight, bias, shape.stride, shape.padding, shape.dilation, shape.groups
            )
        if shape.op == "conv_transpose2d":
            arguments = shape.stride, shape.padding, shape.output_padding, shape.groups
            return functional.conv_transpose2d(input, weight, bias, *arguments, shape.dilation)
        if shape.op == "sum":
            return input.sum(1)
        if shape.op == "bmm":
            return torch.bmm(input, weight.mT)
        if self.layout == "mv":
            return torch.mv(input, weight[0]).view(-1, 1)
        if self.layout == "dot":
            return torch.dot(input[0], weight[0]).view(1, 1)
        return functional.linear(input, weight, bias)

    def replay(self, plan: Plan, operands: Operands) -> Floats:
        return replay(plan, self.geometry, *operands.arrays(), self.format)

    def __str__(self) -> str:
        shape = self.geometry
        words = [f"{shape.op} of {'×'.join(map(str, shape.input_shape))}"]
        if shape.op != "sum":
            words.append(f"weight {'×'.join(map(str, shape.weight_shape))}")
        for name, usual in (("stride", 1), ("padding", 0), ("dilation", 1)):
            down, across = getattr(shape, name)
            if (down, across) != (usual, usual):
                words.append(f"{name} {down}" + (f"×{across}" if across != down else ""))
        words += [f"{shape.groups} groups"] * (shape.groups > 1) + ["bias"] * self.bias
        words += ["channels last"] * (self.layout == "channels_last")
        return ", ".join([*words, self.format.label, *["TF32 allowed"] * self.tf32])


def _column_major(matrices: torch.Tensor) -> torch.Tensor:
    return matrices.mT.clone(memory_format=torch.contiguous_format).mT


@dataclass
class CallLog:
    """What became of the operations in a block. Each list names a call once, in order of use."""

    device_name: str
    is_emulated: bool
    _sources: dict[Call, Source] = field(default_factory=dict, repr=False)
    _left: dict[str, None] = field(default_factory=dict, repr=False)

    @property
    def emulated(self) -> list[Call]:
        """Calls replayed by a plan that was checked in every bit on the real GPU."""
        return [call for call, source in self._sources.items() if source == Source.EMULATED]

    @property
    def estimated(self) -> list[Call]:
        """Calls computed in the GPU's arithmetic, by an assumed plan."""
        return [call for call, source in self._sources.items() if source == Source.ESTIMATED]

    @property
    def left_to_cpu(self) -> list[str]:
        """The other operations that made floating-point values, such as "sigmoid"."""
        return list(self._left)

    @property
    def provenance(self) -> Provenance:
        if not self.is_emulated:
            return Provenance(Source.MEASURED, self.device_name)
        # With nothing emulated, the CPU's result only stands in for the GPU's.
        sure = self.emulated and not self.estimated
        return Provenance(Source.EMULATED if sure else Source.ESTIMATED, self.device_name)

    def __str__(self) -> str:
        lines = [f"emulated: {call}" for call in self.emulated]
        lines += [f"estimated: {call}" for call in self.estimated]
        lines += [f"left to the CPU: {', '.join(self._left)}"] * bool(self._left)
        return "\n  ".join([self.device_name, *lines])

    def note_call(self, call: Call, source: Source) -> None:
        self._sources[call] = source

    def note_left(self, operation: str) -> None:
        self._left[operation] = None
