"""What `ulpscope record` keeps, so that every placement works with no GPU."""

from functools import partial

from ulpscope.lab import Device, Progress, Steps
from ulpscope.scenarios.layer_placement.costs import stage_cost
from ulpscope.scenarios.layer_placement.experiment import device_error, experiment
from ulpscope.scenarios.layer_placement.generator import Params
from ulpscope.scenarios.layer_placement.profile import Span, profile_stages
from ulpscope.scenarios.layer_placement.route import every_stage
from ulpscope.steps import finish


def record(device: Device) -> Steps[None]:
    """A stage that TF32 can't affect has one key for both settings, and the first is kept."""
    for done, conv_tf32 in enumerate((True, False)):
        params = Params(conv2="gpu", conv3="gpu", conv_tf32=conv_tf32)
        finish(experiment(params, device))  # so that each conv's plan is recorded
        for stage in every_stage():
            yield Progress(done / 2, f"Profiling {stage.name}")
            stage_cost(stage, params, device)
            profile = partial(profile_stages, [stage], params, device)
            device.observe(stage.key("trace", conv_tf32), list[Span], profile)
            if stage.position and stage.has_weights:
                device_error(stage, params, device)
