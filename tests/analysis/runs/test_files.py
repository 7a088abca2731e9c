import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import xxhash
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import ulpscope
from tests.damage import with_one_wrong_value
from ulpscope import InputError
from ulpscope.analysis.diff.result import DiffReport
from ulpscope.analysis.runs import files
from ulpscope.analysis.runs.sampling import Store, checksum, places
from ulpscope.cli import main

# Files of version 1, which must open for good: never edit them. B has the tanh GELU in layer 1.
DATA = Path(__file__).parents[2] / "data"
A, B = (str(DATA / f"{side}_v1.trace") for side in "ab")
TENSORS = safetensors.torch.load(Path(A).read_bytes())
INDEX = TENSORS["index"].numpy().tobytes()


def with_index(index):
    as_tensor = torch.frombuffer(bytearray(index), dtype=torch.uint8)
    return safetensors.torch.save(TENSORS | {"index": as_tensor})


def test_version_1_traces_open_whole(tmp_path):
    report = ulpscope.diff(A, B)
    assert (report.culprit, report.sampled, report.layers[-1].backward) == ("1", True, True)

    files.load_trace(A).save(tmp_path / "again")
    again = safetensors.torch.load_file(tmp_path / "again")
    index = json.loads(again.pop("index").numpy().tobytes())
    assert holds(index, json.loads(INDEX) | {"version": 2})
    torch.testing.assert_close(again, {k: x for k, x in TENSORS.items() if k != "index"})


def holds(new, old):
    if isinstance(old, dict):
        return all(holds(new[key], each) for key, each in old.items())
    return new == old


def test_version_2_traces_open_whole():
    """These files must open for good too. B has the tanh GELU in layer 1."""
    a, b = (files.load_trace(DATA / f"{side}_v2.trace") for side in "ab")

    assert ulpscope.diff(a, b).culprit == "1"
    assert a.contents.modules["1"].operations == 1
    assert a.contents.loss


def test_an_old_trace_is_comparable_with_a_new_one():
    old = files.load_trace(A)
    key = next(key for key, each in old.contents.wholes.items() if not each.is_sampled)
    new = ulpscope.trace(nn.Identity(), TENSORS[key])

    assert new.contents.wholes["0"].checksum == old.contents.wholes[key].checksum


def flipped(data, bit):
    changed = bytearray(data)
    changed[bit // 8] ^= 1 << bit % 8
    return bytes(changed)


def test_any_flipped_bit_is_refused():
    data = files.trace_bytes(ulpscope.trace(nn.Tanh(), torch.ones(2)))
    for bit in range(8 * len(data)):
        with pytest.raises(InputError):
            files.parse_trace(flipped(data, bit))


def test_version_1_is_checked_by_its_checksums_and_its_fields():
    key = next(k for k, x in json.loads(INDEX)["wholes"].items() if not any(x["halvings"]))
    with pytest.raises(InputError, match="checksum"):
        files.parse_trace(safetensors.torch.save(TENSORS | {key: TENSORS[key] + 1}))
    with pytest.raises(InputError, match="field is missing"):
        files.parse_trace(with_index(INDEX.replace(b'"tracked"', b'"trackee"', 1)))


def test_tensors_whose_checksums_collide_are_kept_apart():
    seen = {}
    for number in itertools.count():
        top = xxhash.xxh3_64_intdigest(np.int64([number, 0, 1]).tobytes()) >> 32
        if (other := seen.setdefault(top, number)) != number:
            break
    store = Store(10**4)
    keys = [store.add(torch.tensor([each, 0, 1])) for each in (number, other)]

    assert [store.values[key][0] for key in keys] == [number, other]
    assert store.wholes[keys[0]].checksum == store.wholes[keys[1]].checksum


def test_a_new_trace_is_for_its_owner_alone(tmp_path):
    ulpscope.trace(nn.Tanh(), torch.ones(2)).save(tmp_path / "mine")
    assert (tmp_path / "mine").stat().st_mode & 0o777 == 0o600


def test_text_inputs_are_told_apart_but_never_stored():
    texts = "secret one", "secret two"
    a, b = (ulpscope.trace(lambda x, **_: x, torch.ones(2), prompt=x, top=3) for x in texts)
    report = ulpscope.diff(a, b)
    assert "prompt" in str(report)
    assert "secret" not in repr(report.differences) + str(files.trace_bytes(a))

    index = json.loads(INDEX) | {"options": {"prompt": repr(texts[0]), "top": "3"}}
    index["modules"]["0"]["weights"]["weight"]["dtype"] = "int8"
    old = files.parse_trace(with_index(json.dumps(index).encode())).contents
    assert old.options == a.contents.options
    assert (old.options["top"], old.modules["0"].is_quantised) == ("3", True)


DTYPES = {str(x): x for x in vars(torch).values() if isinstance(x, torch.dtype)}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", sorted(x for x in DTYPES if not x.startswith("torch.q")))
def test_every_dtype_saves_and_loads(name):
    raw = torch.randint(2, (16,), dtype=torch.uint8)
    small, large = raw.view(DTYPES[name]), raw.repeat(10**4).view(DTYPES[name])
    trace = ulpscope.trace(lambda x: (x, large), small, budget=10**4)
    loaded = files.parse_trace(files.trace_bytes(trace))

    assert torch.equal(loaded.values["0"].flatten().view(torch.uint8), raw)
    assert "float8" not in name or loaded.values["0"].dtype == DTYPES[name]
    assert loaded.contents.wholes["1"].is_sampled


def test_what_could_not_be_loaded_is_not_saved(tmp_path):
    with pytest.raises(InputError, match="more than 32 dimensions"):
        ulpscope.trace(nn.Identity(), torch.ones([1] * 33)).save(tmp_path / "mine")
    assert not list(tmp_path.iterdir())


def test_a_version_1_diff_opens_whole(tmp_path):
    data = (DATA / "diff_v1.json").read_bytes()
    DiffReport.parse(data).save(tmp_path / "again.json")
    expected = json.loads(data) | {"version": 2}
    expected |= {side: expected[side] | {"flags": {}} for side in "ab"}
    assert json.loads((tmp_path / "again.json").read_bytes()) == expected


def test_the_sampled_places_never_change():
    """The file does not list them, so old files rely on this."""
    assert places(100, 3).tolist() == [0, 8, 19, 31, 35, 46, 55, 61, 65, 76, 87, 94, 99]


@pytest.mark.parametrize("length", [1, 7, 768, 50257])
def test_a_smaller_sample_lies_within_a_larger_one(length):
    for halvings in range(12):
        assert np.isin(places(length, halvings + 1), places(length, halvings)).all()


def test_the_file_keeps_to_its_budget_and_other_budgets_still_compare(model, ids, tmp_path):
    ulpscope.trace(model, ids, backward=True, budget=50_000).save(tmp_path / "small")
    kept = safetensors.torch.load_file(tmp_path / "small")

    assert 20_000 < sum(x.nbytes for name, x in kept.items() if name != "index") <= 50_000
    whole = ulpscope.trace(model, ids, backward=True)
    assert ulpscope.diff(tmp_path / "small", whole).verdict == "identical"


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not a trace"),
        (safetensors.torch.save({"x": torch.ones(3)}), "not a trace"),
        (Path(A).read_bytes()[:-50], "cut short"),
        (with_index(INDEX.replace(b'"version": 1', b'"version": 3')), "upgrade ulpscope"),
        (safetensors.torch.save({"index": TENSORS["index"]}), "missing"),
    ],
    ids=range(5),
)
def test_a_damaged_or_newer_trace_is_named(data, cause, tmp_path):
    (tmp_path / "mine").write_bytes(data)
    with pytest.raises(InputError, match=f"mine: .*{cause}"):
        ulpscope.diff(A, tmp_path / "mine")


def test_an_oversized_trace_is_refused_unread(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(files.MAX_BYTES + 1)
    with pytest.raises(InputError, match="larger than the limit"):
        ulpscope.diff(A, tmp_path / "huge")


@given(st.data())
def test_any_one_wrong_value_gives_a_report_or_a_clear_error(data):
    try:
        damaged = files.parse_trace(with_index(with_one_wrong_value(INDEX, data.draw)))
        outcome = str(ulpscope.diff(damaged, B))
    except InputError as error:
        outcome = str(error)
    assert "trace" in outcome or "Layers" in outcome


def test_traces_with_nothing_in_common_are_refused():
    with pytest.raises(InputError, match="nothing in common"):
        ulpscope.diff(A, ulpscope.trace(nn.Tanh(), torch.ones(3)))


def test_the_command(capsys):
    assert main(["diff", A, A, "--fail-on", "fp32-rounding"]) == 0
    assert "identical" in capsys.readouterr().out
    assert main(["diff", A, B, "--json", "--name", "1=1", "--fail-on", "not-rounding"]) == 1
    assert json.loads(capsys.readouterr().out)["culprit"] == "1"
    assert main(["diff", A, "missing.trace"]) == 2
    assert "can't read the trace missing.trace" in capsys.readouterr().err


def test_a_stored_checksum_still_matches_the_same_values():
    trace = files.load_trace(A)
    whole = {key: each for key, each in trace.contents.wholes.items() if not each.is_sampled}
    assert whole
    assert all(checksum(TENSORS[key]) == each.checksum for key, each in whole.items())
