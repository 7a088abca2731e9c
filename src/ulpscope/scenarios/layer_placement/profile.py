"""The profiler's trace of a route, in the Chrome format that Perfetto opens.

There are 256 placements, so a recording holds each stage's events, and a route's are joined up.
"""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import torch
from msgspec import Meta

from ulpscope.lab import Device, Labelled, Provenance, Source, weakest
from ulpscope.lab.sources import recorded_figure
from ulpscope.scenarios.layer_placement.costs import placed
from ulpscope.scenarios.layer_placement.generator import Params
from ulpscope.scenarios.layer_placement.route import Stage, plan_route
from ulpscope.traces.flags import Flags, applied
from ulpscope.traces.kernels import profiling, short_name

FORMAT_VERSION = 1
_TRACK_IDS = {"CPU": 1, "GPU": 2}

# Only these kinds of event are kept. The rest describe the machine, and not the model.
_Category = Literal[
    "user_annotation", "cpu_op", "cuda_runtime", "cuda_driver", "kernel", "gpu_memcpy", "gpu_memset"
]
_Microseconds = Annotated[float, Meta(ge=0, le=1e12)]
Span = tuple[_Category, str, _Microseconds, _Microseconds]  # with its name, start and duration


def chrome_trace(params: Params, device: Device) -> Labelled[str] | None:
    """The trace as JSON text, or None if a stage was never recorded."""
    stages = plan_route(params, device.is_gpu).stages
    if not device.is_emulated:
        events = profile_stages(stages, params, device)
        return _as_json(events, Provenance(Source.MEASURED, device.name), "one forward pass")
    found = [
        recorded_figure(device, stage.key("trace", params.conv_tf32), list[Span])
        for stage in stages
    ]
    parts = [part for part in found if part]
    if len(parts) < len(stages):
        return None
    provenance = weakest(*(part.provenance for part in parts))
    method = "stages profiled one by one, and joined end to end"
    return _as_json(_joined([part.value for part in parts]), provenance, method)


def profile_stages(stages: Sequence[Stage], params: Params, device: Device) -> list[Span]:
    """Run consecutive stages under the profiler. Times count from the first event."""
    functions, inputs = zip(*(placed(stage, params, device) for stage in stages), strict=True)

    def forward() -> None:
        x = inputs[0]
        for stage, function in zip(stages, functions, strict=True):
            with torch.profiler.record_function(stage.name):
                x = function(x)

    with applied(Flags(conv_tf32=params.conv_tf32)):
        forward()  # the first call chooses kernels and allocates memory
        with profiling(device.torch_device) as profiler:
            forward()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "trace.json")
        profiler.export_chrome_trace(str(path))
        exported = json.loads(path.read_text(encoding="utf-8", errors="replace"))["traceEvents"]
    kept = [
        event
        for event in exported
        if event["ph"] == "X" and event.get("cat") in get_args(_Category)
    ]
    # Leave out the profiler's own wait for the GPU, before and after.
    kept = [event for event in kept if event["name"] != "cudaDeviceSynchronize"]
    origin = min(event["ts"] for event in kept)
    return [
        (
            event["cat"],
            short_name(event["name"]) if event["cat"] == "kernel" else event["name"],
            round(event["ts"] - origin, 2),
            round(event["dur"], 2),
        )
        for event in kept
    ]


def _joined(parts: Sequence[Sequence[Span]]) -> list[Span]:
    events: list[Span] = []
    for part in parts:
        end = max((start + length for _, _, start, length in events), default=0.0)
        events += [
            (category, name, round(end + start, 3), length)
            for category, name, start, length in part
        ]
    return events


def _as_json(events: Sequence[Span], provenance: Provenance, method: str) -> Labelled[str]:
    listed: list[dict[str, Any]] = [
        {"ph": "M", "name": "process_name", "pid": number, "args": {"name": track}}
        for track, number in _TRACK_IDS.items()
    ]
    for category, name, start, length in events:
        track = _TRACK_IDS["GPU" if category.startswith(("kernel", "gpu_")) else "CPU"]
        span = {"ts": start, "dur": length, "pid": track, "tid": track}
        listed.append({"ph": "X", "cat": category, "name": name, **span})
    about = {"format_version": FORMAT_VERSION, "source": str(provenance), "method": method}
    document = {"otherData": about, "traceEvents": listed}
    return Labelled(json.dumps(document, allow_nan=False), provenance)
