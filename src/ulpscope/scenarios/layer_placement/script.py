"""Code for the chosen placement: a snippet to copy, and a standalone program around it."""

from dataclasses import replace

from ulpscope.lab import standalone_script
from ulpscope.scenarios.layer_placement import generator
from ulpscope.scenarios.layer_placement.generator import LAYERS
from ulpscope.scenarios.layer_placement.params import Params
from ulpscope.scenarios.layer_placement.route import Stage, plan_route

_MOVE_TO = '''\
from torch import nn


class MoveTo(nn.Module):
    """A transfer as a layer. Gradients flow back through it."""

    def __init__(self, device):
        super().__init__()
        self.device = device

    def forward(self, x):
        return x.to(self.device)
'''

_RUN = """
torch.backends.cudnn.allow_tf32 = params.conv_tf32
x = draw_weights_and_input(model, params.seed)
on_cpu = nn.Sequential(*(deepcopy(each).cpu() for each in model if not isinstance(each, MoveTo)))
expected = on_cpu(x)
{place_input}transfers = 0
try:
    for layer in model:
        before, x = x.device, layer(x)
        transfers += x.device != before
except RuntimeError as error:
    print(f"PyTorch stopped at {{layer}}:\\n{{error}}")
else:
    report(max_abs=(x.cpu().double() - expected).abs().max())
report(transfers=transfers)
"""


def working_code(params: Params) -> str:
    """The placement with its transfers, even if the page is leaving them out."""
    model = _model_code(replace(params, leave_out_transfers=False))
    return (
        f'import torch\n{_MOVE_TO}\n\ndevice = "cuda"  # or "mps"\n{model}'
        "picture = model(torch.rand(1, 10, 1, 1))  # don't call model.to(): it moves every layer\n"
    )


def script(params: Params) -> str:
    input_on_gpu = params.leave_out_transfers and params.conv1 == "gpu"
    run = _RUN.format(place_input="x = x.to(device)\n" if input_on_gpu else "")
    return standalone_script(
        "Run a generator with some of its layers on the GPU, and compare it with the CPU.\n"
        "To change the placement, edit `model`: `params` only records it.",
        params,
        f"from copy import deepcopy\n\n{_MOVE_TO}\n\n{_model_code(params)}{run}",
        vars(generator),
        needs_gpu=bool(params.on_gpu),
    )


def _model_code(params: Params) -> str:
    if params.leave_out_transfers:
        stages = tuple(Stage(at, each.name in params.on_gpu) for at, each in enumerate(LAYERS))
    else:
        stages = plan_route(params).stages
    return "model = nn.Sequential(\n" + "".join(f"    {_line(each)}\n" for each in stages) + ")\n"


def _line(stage: Stage) -> str:
    if stage.is_transfer:
        return "MoveTo(device)," if stage.on_gpu else 'MoveTo("cpu"),'
    moved = ".to(device)" if stage.on_gpu and stage.layer.has_weights else ""
    return f"{stage.layer.code}{moved},  # {stage.name}"
