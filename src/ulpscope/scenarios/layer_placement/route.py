"""The path that the data takes: layers, and a transfer wherever the device changes."""

from dataclasses import dataclass
from itertools import product

from ulpscope.scenarios.layer_placement.generator import LAYER_NAMES, LAYERS, LayerRecipe
from ulpscope.scenarios.layer_placement.params import Params


@dataclass(frozen=True)
class Stage:
    """A layer, or a transfer of the tensor that enters it."""

    position: int  # the layer's index; the output is one past the last
    on_gpu: bool  # where the layer runs, or where the transfer goes
    is_transfer: bool = False

    @property
    def layer(self) -> LayerRecipe:
        return LAYERS[self.position]

    @property
    def place(self) -> str:
        return "GPU" if self.on_gpu else "CPU"

    @property
    def name(self) -> str:
        if not self.is_transfer:
            return self.layer.name
        source = f"{LAYER_NAMES[self.position - 1]}'s output" if self.position else "input"
        return f"{source} to {self.place}"

    def key(self, figure: str, conv_tf32: bool) -> str:
        """Names a recorded figure. Shapes are fixed, so the seed does not matter."""
        if self.is_transfer:
            return f"layer-placement/{figure}/transfer{self.position},to={self.place}"
        flag = f",conv_tf32={conv_tf32}" if self.on_gpu and self.layer.is_conv else ""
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
        stages.append(Stage(len(LAYERS), False, is_transfer=True))
    return Route(tuple(stages))


def _without_transfers(wanted: list[Stage]) -> Route:
    data_on_gpu = wanted[0].on_gpu
    stages: list[Stage] = []
    for stage in wanted:
        if stage.layer.has_weights and stage.on_gpu != data_on_gpu:
            return Route(tuple(stages), failure=stage)
        stages.append(Stage(stage.position, data_on_gpu))
    return Route(tuple(stages))


def every_stage() -> list[Stage]:
    """All that any route is made of."""
    positions, places = range(len(LAYERS) + 1), (False, True)
    return [
        *(Stage(position, on_gpu) for position, on_gpu in product(positions[:-1], places)),
        *(Stage(position, on_gpu, True) for position, on_gpu in product(positions, places)),
    ]
