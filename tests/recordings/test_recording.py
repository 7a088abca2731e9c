import json
import os
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.damage import with_one_wrong_value
from ulpscope.devices.catalog import open_device
from ulpscope.devices.emulated_gpu import EmulatedGpu
from ulpscope.errors import InputError
from ulpscope.ops.dot.call import DotCall
from ulpscope.ops.dot.geometry import Conv2d, Linear
from ulpscope.recordings.recording import (
    load_recording,
    parse_recording,
    save_recording,
    shipped_paths,
    shipped_recording,
)
from ulpscope.scenarios import record
from ulpscope.steps import finish

# Written by the first release. It must open for good, so never edit it.
VERSION_1 = Path(__file__).parents[1] / "data" / "recording_v1.json"
VERSION_2 = VERSION_1.with_name("recording_v2.json")
HOME_CONV = DotCall(Conv2d((2, 64, 16, 16), (64, 64, 3, 3), padding=(1, 1)), tf32=True)


def test_a_version_1_file_opens_whole(tmp_path):
    recording = load_recording(VERSION_1)
    assert recording.calls[HOME_CONV].exact
    assert recording.calls[HOME_CONV].plan.uses_tf32
    save_recording(recording, tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(
        VERSION_1.read_text()
    ) | {"version": 3}


def test_a_version_2_file_opens_whole(tmp_path):
    recording = load_recording(VERSION_2)
    for rows in range(1, 41):
        call = DotCall(Linear((rows, 3072), (768, 3072)), "bf16", bias=True, layout="weight.T")
        entry = recording.calls[call]
        assert (entry.matched, entry.checked) == (768 * rows, 768 * rows)
        assert bool(entry.plan.splits) == ("splitK" in entry.kernels[0]) == (rows <= 32)
    save_recording(recording, tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == VERSION_2.read_text().replace('n":2', 'n":3', 1)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ("8..1", "no range"),
        ("0..8", "nothing to compute"),
        ("1..999999999", "limit"),
        ("8", "no range"),
    ],
)
def test_a_damaged_range_is_named(rows, cause):
    with pytest.raises(InputError, match=cause):
        parse_recording(VERSION_2.read_text().replace('"1..8x', f'"{rows}x').encode())


@pytest.mark.parametrize("path", shipped_paths(), ids=lambda path: path.parent.name)
def test_each_part_of_the_shipped_recording_is_of_one_gpu_and_round_trips(tmp_path, path):
    part, whole = load_recording(path), shipped_recording()
    assert "H100" in part.gpu_name == whole.gpu_name
    assert all(part.versions[name] == whole.versions[name] for name in ("torch", "cuda", "cudnn"))
    save_recording(part, tmp_path / "again.json")
    assert (tmp_path / "again.json").read_bytes() == path.read_bytes()


@pytest.mark.parametrize("timing", [{}, None, {"seconds": 0, "busy": False}, {"seconds": "1"}])
def test_a_damaged_timing_is_named(timing):
    recording = load_recording(VERSION_1)
    recording.figures["tf32/square/512/fp32"] = timing
    with pytest.raises(InputError, match="damaged: in the figure tf32/square/512/fp32"):
        EmulatedGpu.of(recording).time("tf32/square/512/fp32", print)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not valid JSON"),
        (b"\xff\xfe\x00", "not valid JSON"),
        (b"[]", "not a recording"),
        (b'{"format": "ulpscope-recording", "version": 4}', "upgrade ulpscope"),
        (b'{"format": "ulpscope-recording", "version": 1}', "missing required field `gpu`"),
    ],
)
def test_a_damaged_or_newer_file_is_named(data, cause):
    with pytest.raises(InputError, match=cause):
        parse_recording(data)


@given(st.data(), st.sampled_from([VERSION_1, VERSION_2]))
def test_any_one_wrong_value_gives_a_recording_or_a_clear_error(data, path):
    damaged = with_one_wrong_value(path.read_bytes(), data.draw)
    try:
        outcome = parse_recording(damaged).gpu_name
    except InputError as error:
        outcome = str(error)
    assert outcome == json.loads(damaged)["gpu"] or "recording" in outcome


def test_a_failed_write_leaves_the_old_file_and_no_other(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "gpu.json"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(InputError, match="No space left"):
        save_recording(load_recording(VERSION_1), path)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "old")


def test_what_is_recorded_is_replayed_and_added_to(tmp_path, monkeypatch):
    def part(recorder):
        recorder.run(torch.mm, torch.ones(4, 1), torch.ones(1, 4))
        recorder.observe("figure", tuple[int, int], lambda: (1, 2))
        yield from ()

    monkeypatch.setattr(record, "PARTS", {"one": part, "nothing": lambda _: (x for x in ())})
    path, cpu = tmp_path / "cpu.json", open_device("cpu")
    finish(record.record(cpu, path, ["one"]))
    finish(record.record(cpu, path, ["nothing"]))

    emulated = open_device("auto", load_recording(path))
    assert (
        emulated.run(torch.mm, torch.ones(4, 1), torch.ones(1, 4)).provenance.source == "emulated"
    )
    assert emulated.observe("figure", list[int]).value == [1, 2]


@pytest.mark.parametrize(
    ("text", "cause"), [("notes", "left as it is"), (None, "recorded on another GPU")]
)
def test_recording_never_overwrites_another_file(tmp_path, text, cause):
    path, text = tmp_path / "gpu.json", text or VERSION_1.read_text()
    path.write_text(text)
    with pytest.raises(InputError, match=cause):
        finish(record.record(open_device("cpu"), path))
    assert path.read_text() == text


def test_no_multiply_add_kernel_was_recorded_with_a_tensor_core():
    entries = shipped_recording().calls.values()
    chains = [each for each in entries if each.exact and "sgemm" in " ".join(each.kernels)]
    assert chains
    assert [each for each in chains if each.plan.core] == []


def test_a_version_3_file_opens_whole(tmp_path):
    path = VERSION_1.with_name("recording_v3.json")
    recording = load_recording(path)
    assert recording.calls[DotCall(Linear((40, 1000), (1, 1000)), layout="mv.T")].exact
    save_recording(recording, tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == path.read_text()
