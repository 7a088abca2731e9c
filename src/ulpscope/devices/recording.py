"""A recording: for each call, the kernels that one real GPU chose and their plan.

It holds plans and no outputs, so it serves for any data of the recorded shapes.
"""

import json
import os
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

from ulpscope.arithmetic.architectures import GPUS
from ulpscope.arithmetic.plans import Plan
from ulpscope.devices import codec
from ulpscope.devices.calls import Call
from ulpscope.errors import InputError
from ulpscope.files import write_whole

FORMAT = "ulpscope-recording"
VERSION = 1
MAX_BYTES = 20_000_000
SHIPPED_PATH = Path(__file__).with_name("h100.json")


@dataclass(frozen=True)
class Entry:
    kernels: tuple[str, ...]
    plan: Plan  # the closest, if it is not exact
    uses_tf32: bool  # judged from the numbers, so it holds even where no plan is exact
    matched: int
    checked: int

    @property
    def exact(self) -> bool:
        return self.matched == self.checked


@dataclass(eq=False)
class Recording:
    gpu_name: str
    architecture: str | None
    versions: dict[str, str]
    calls: dict[Call, Entry] = field(default_factory=dict)
    figures: dict[str, Any] = field(default_factory=dict)  # what can't be emulated


@cache
def shipped_recording() -> Recording:
    """The H100's. It is shared, so leave it unchanged."""
    return load_recording(SHIPPED_PATH)


def load_recording(path: str | os.PathLike[str]) -> Recording:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"can't read the recording {os.fspath(path)}: {error.strerror}") from None
    return parse_recording(data)


def parse_recording(data: bytes) -> Recording:
    if len(data) > MAX_BYTES:
        raise InputError(f"the recording is larger than the limit of {MAX_BYTES // 10**6} MB")
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the recording is damaged: it is not valid JSON ({error})") from None
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError("this is not a recording: make one with `ulpscope record`")
    try:
        version = codec.whole(document["version"], "version")
        if version > VERSION:
            raise InputError(
                f"the recording has format version {version}, and this ulpscope reads up to "
                f"version {VERSION}: upgrade ulpscope"
            )
        return _decode(document)
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"the recording is damaged: it has no {error}") from None
    except (ValueError, TypeError) as error:
        raise InputError(f"the recording is damaged: {error}") from None


def save_recording(recording: Recording, path: Path) -> None:
    write_whole(path, _layout(_encode(recording)), "recording")


def _encode(recording: Recording) -> dict[str, Any]:
    names = sorted({name for entry in recording.calls.values() for name in entry.kernels})
    numbers = {name: number for number, name in enumerate(names)}
    # Thousands of calls differ in their shapes alone, so they share one group.
    groups: dict[str, dict[str, Any]] = defaultdict(dict)
    for call, entry in recording.calls.items():
        shared = codec.encode_call(call) | {
            "kernels": [numbers[name] for name in entry.kernels],
            "plan": codec.encode_plan(entry.plan),
            "uses_tf32": entry.uses_tf32,
        }
        check = entry.checked if entry.exact else [entry.matched, entry.checked]
        groups[json.dumps(shared)][codec.encode_shapes(call.geometry)] = check
    return {
        "format": FORMAT,
        "version": VERSION,
        "gpu": recording.gpu_name,
        "architecture": recording.architecture,
        "versions": recording.versions,
        "kernels": names,
        "calls": [
            json.loads(shared) | {"shapes": dict(sorted(shapes.items()))}
            for shared, shapes in sorted(groups.items())
        ],
        "figures": dict(sorted(recording.figures.items())),
    }


def _layout(document: dict[str, Any]) -> str:
    """JSON with one line for each kernel, group and figure, so that diffs can be read."""

    def compact(value: object) -> str:
        return json.dumps(value, separators=(",", ":"))

    def spread(value: object) -> str:
        if isinstance(value, list):
            return "[\n" + ",\n".join(map(compact, value)) + "\n]"
        if isinstance(value, dict):
            return (
                "{\n" + ",\n".join(f"{compact(k)}:{compact(v)}" for k, v in value.items()) + "\n}"
            )
        return compact(value)

    return "{\n" + ",\n".join(f'"{key}":{spread(v)}' for key, v in document.items()) + "\n}\n"


def _decode(document: dict[str, Any]) -> Recording:
    versions = codec.typed(document["versions"], dict, "versions")
    recording = Recording(
        codec.typed(document["gpu"], str, "gpu"),
        codec.one_of(document["architecture"], (None, *GPUS.values()), "architecture"),
        {name: codec.typed(value, str, "a version") for name, value in versions.items()},
        figures=codec.typed(document["figures"], dict, "figures"),
    )
    names = [
        codec.typed(n, str, "a kernel") for n in codec.typed(document["kernels"], list, "kernels")
    ]
    for group in codec.typed(document["calls"], list, "calls"):
        numbers = codec.typed(codec.typed(group, dict, "a call")["kernels"], list, "kernels")
        kernels = tuple(names[codec.whole(n, "a kernel", 0, len(names) - 1)] for n in numbers)
        uses_tf32 = codec.typed(group["uses_tf32"], bool, "uses_tf32")
        for call, plan, check in codec.decode_group(group):
            matched, checked = check if isinstance(check, list) else (check, check)
            matched = codec.whole(
                matched, "the outputs matched", 0, codec.whole(checked, "a count")
            )
            recording.calls[call] = Entry(kernels, plan, uses_tf32, matched, checked)
    return recording
