"""The path that the data takes: layers, and a transfer wherever the device changes."""

from dataclasses import dataclass, replace
from itertools import product

from ulpscope.scenarios.layer_placement.generator import LAYER_NAMES, Params


@dataclass(frozen=True)
class Stage:
    """A layer, or a transfer of the tensor that enters it."""

    position: int  # the layer's index; the output is one past the last
    on_gpu: bool  # where the layer runs, or where the transfer goes
    is_transfer: bool = False

    @property
    def is_conv(self) -> bool:
        return not self.is_transfer and self.name.startswith("conv")

    @property
    def has_weights(self) -> bool:
        """A layer without weights has no device of its own: it runs wherever its input is."""
        return not self.is_transfer and self.name.startswith(("conv", "norm"))

    @property
    def place(self) -> str:
        return "GPU" if self.on_gpu else "CPU"

    @property
    def name(self) -> str:
        if not self.is_transfer:
            return LAYER_NAMES[self.position]
        source = f"{LAYER_NAMES[self.position - 1]}'s output" if self.position else "input"
        return f"{source} to {self.place}"

    def key(self, figure: str, conv_tf32: bool) -> str:
        """Names a recorded figure. Shapes are fixed, so the seed does not matter."""
        if self.is_transfer:
            return f"layer-placement/{figure}/transfer{self.position},to={self.place}"
        flag = f",conv_tf32={conv_tf32}" if self.on_gpu and self.is_conv else ""
        return f"layer-placement/{figure}/{self.name},on={self.place}{flag}"


@dataclass(frozen=True)
class Route:
    stages: tuple[Stage, ...]  # those that run, in order
    failure: Stage | None = None  # the layer whose weights are not where its input is

    @property
    def layers(self) -> list[Stage]:
        return [stage for stage in self.stages if not stage.is_transfer]

    @property
    def transfers(self) -> list[Stage]:
        return [stage for stage in self.stages if stage.is_transfer]


def plan_route(params: Params, has_gpu: bool = True) -> Route:
    """With transfers, the input starts on the CPU and the output ends there."""
    wanted = [Stage(at, has_gpu and name in params.on_gpu) for at, name in enumerate(LAYER_NAMES)]
    if params.leave_out_transfers:
        return _without_transfers(wanted)
    stages, data_on_gpu = [], False
    for stage in wanted:
        if stage.on_gpu != data_on_gpu:
            stages.append(Stage(stage.position, stage.on_gpu, is_transfer=True))
        stages.append(stage)
        data_on_gpu = stage.on_gpu
    if data_on_gpu:
        stages.append(Stage(len(LAYER_NAMES), False, is_transfer=True))
    return Route(tuple(stages))


def _without_transfers(wanted: list[Stage]) -> Route:
    data_on_gpu = wanted[0].on_gpu
    stages: list[Stage] = []
    for stage in wanted:
        if stage.has_weights and stage.on_gpu != data_on_gpu:
            return Route(tuple(stages), failure=stage)
        stages.append(Stage(stage.position, data_on_gpu))
    return Route(tuple(stages))


def every_stage() -> list[Stage]:
    """All that any route is made of."""
    positions, places = range(len(LAYER_NAMES) + 1), (False, True)
    return [
        *(Stage(position, on_gpu) for position, on_gpu in product(positions[:-1], places)),
        *(Stage(position, on_gpu, True) for position, on_gpu in product(positions, places)),
    ]


def fix_code(params: Params) -> str:
    """The placement with its transfers, as the lines of a module's two methods."""
    lines = [
        "# In __init__:",
        'device = "cuda" if torch.cuda.is_available() else "cpu"  # or "mps"',
    ]
    forward, given = ["", "# In forward:"], "x"
    for stage in plan_route(replace(params, leave_out_transfers=False)).stages:
        if stage.is_transfer:
            given = "x.to(device)" if stage.on_gpu else 'x.to("cpu")'
            continue
        if stage.on_gpu and stage.has_weights:
            lines.append(f"self.{stage.name}.to(device)")
        forward.append(f"x = self.{stage.name}({given})")
        given = "x"
    return "\n".join([*lines, *forward, f"return {given}"])
