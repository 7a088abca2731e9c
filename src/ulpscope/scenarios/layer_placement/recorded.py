"""What `ulpscope record` keeps, so that every placement works with no GPU."""

from functools import partial

from ulpscope.lab import Device, Progress, Steps
from ulpscope.scenarios.layer_placement.costs import Cost, PlacedGenerator
from ulpscope.scenarios.layer_placement.experiment import device_error
from ulpscope.scenarios.layer_placement.params import Params
from ulpscope.scenarios.layer_placement.profile import Span, profile_stages
from ulpscope.scenarios.layer_placement.route import every_stage


def record(device: Device) -> Steps[None]:
    # A stage that TF32 can't affect has one key for both settings, and is taken once.
    wanted = {
        stage.key("cost", conv_tf32): (stage, Params(conv_tf32=conv_tf32))
        for conv_tf32 in (False, True)
        for stage in every_stage()
    }
    for index, (key, (stage, params)) in enumerate(wanted.items()):
        yield Progress(index / len(wanted), f"Profiling {stage.name}")
        generator = PlacedGenerator(params, device)
        device.observe(key, Cost, partial(generator.measure, stage))
        trace_key = stage.key("trace", params.conv_tf32)
        device.observe(trace_key, list[Span], partial(profile_stages, generator, [stage]))
        if stage.is_transfer:
            continue
        if stage.on_gpu and stage.layer.is_conv:
            # The recorder finds a plan for each call that goes through `run`.
            device.run(generator.function(stage), generator.input(stage), flags=params.flags)
        if stage.position and stage.layer.has_weights:
            device_error(stage, params, device)
