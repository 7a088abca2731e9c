import io
import json
import pickle
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from safetensors.torch import save as save_safetensors

from ulpscope import InputError, compare
from ulpscope.readers import limits, open_bytes, open_path


def saved(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def pt(value, **options):
    return saved(lambda file: torch.save(value, file, **options))


def safetensors(**tensors):
    return save_safetensors(tensors)


def npy_header(shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    return saved(lambda file: np.lib.format.write_array_header_1_0(file, header))


WRITERS = {
    "npy": lambda x: saved(lambda file: np.save(file, x)),
    "fortran": lambda x: saved(lambda file: np.save(file, x.copy("F"))),
    "big-endian": lambda x: saved(lambda file: np.save(file, x.astype(x.dtype.newbyteorder(">")))),
    "npz": lambda x: saved(lambda file: np.savez_compressed(file, y=x)),
    "pt": lambda x: pt({"out": [torch.from_numpy(x), None], "name": "run"}),
    "safetensors": lambda x: safetensors(y=torch.from_numpy(x)),
}
DTYPES = ["float16", "float32", "float64", "int8", "int64", "uint8", "bool", "complex64"]
SAMPLE = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)


@given(
    st.sampled_from(list(WRITERS)),
    arrays.arrays(st.sampled_from(DTYPES), arrays.array_shapes(min_dims=0, max_side=4)),
)
def test_round_trips(writer, array):
    side = open_bytes(WRITERS[writer](array), "file").read()

    expected = np.stack([array.real, array.imag], -1) if array.dtype.kind == "c" else array
    assert (side.dtype, side.shape) == (array.dtype.name, array.shape)
    np.testing.assert_array_equal(side.values, expected)


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor([1.5, -2.25]).bfloat16(),
        torch.tensor([1.5, -2.0]).to(torch.float8_e4m3fn),
        torch.nn.Parameter(torch.ones(2, 3)),
        torch.eye(3).to_sparse(),
        torch.arange(12.0).reshape(3, 4).t()[1:],
    ],
)
def test_other_kinds_of_tensor(tensor):
    assert compare(open_bytes(pt(tensor), "file").read(), tensor).verdict == "identical"


def test_keys_are_listed_and_must_be_chosen():
    contents = open_bytes(pt({"a": torch.ones(2), "b": {"c": (torch.zeros(3),)}}), "two.pt")

    assert contents.read("b.c.0").shape == (3,)
    with pytest.raises(InputError, match=r"two\.pt: it holds 2 tensors: .* 'a', 'b\.c\.0'"):
        contents.read()
    with pytest.raises(InputError, match="has no 'z'"):
        contents.read("z")


@pytest.mark.parametrize("writer", WRITERS)
def test_a_truncated_file_is_always_refused(writer):
    data = WRITERS[writer](SAMPLE)
    for length in range(0, len(data), 7):
        with pytest.raises(InputError):
            open_bytes(data[:length], "file").read()


@pytest.mark.parametrize("writer", ["npy", "npz", "pt", "safetensors"])
@given(st.data())
def test_damaged_bytes_give_a_result_or_one_line(writer, data):
    damaged = bytearray(WRITERS[writer](SAMPLE))
    at = data.draw(st.integers(0, len(damaged) - 1))
    damaged[at : at + 3] = data.draw(st.binary(max_size=4))
    message = ""
    try:
        side = open_bytes(bytes(damaged), "file").read()
    except InputError as error:
        message = str(error)
    else:
        assert compare(side, side).verdict in ("identical", "non-finite")
    assert "\n" not in message


@pytest.mark.parametrize(
    "make",
    [
        lambda: pickle.dumps(SAMPLE),
        lambda: pt(torch.nn.Linear(2, 2)),
        lambda: pt({"x": torch.ones(2), "y": bytearray(4)}),
        lambda: pt(torch.ones(2), _use_new_zipfile_serialization=False),
        lambda: saved(lambda file: np.save(file, np.array([{}, None], object))),
        lambda: saved(lambda file: np.savez(file, np.array([{}, None], object))),
    ],
)
def test_objects_are_never_opened(make):
    with pytest.raises(InputError, match="never opened"):
        open_bytes(make(), "file").read()


def zipped(content):
    def write(file):
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("x.npy", content)

    return saved(write)


def huge_safetensors():
    header = json.dumps({"x": {"dtype": "F32", "shape": [10**12], "data_offsets": [0, 4]}})
    return len(header).to_bytes(8, "little") + header.encode() + bytes(4)


def shared_many_times(innermost, wrap):
    for _ in range(60):
        innermost = wrap(innermost)
    return pt(innermost)


def deep_with_long_keys():
    value = torch.ones(1)
    for _ in range(100):
        value = {"k" * 100: value}
    return pt(value)


@pytest.mark.parametrize(
    "make",
    [
        lambda: npy_header((10**6, 10**6)),
        lambda: npy_header((0, 10**12, 10**12)),
        lambda: zipped(npy_header((10**12,))),
        lambda: zipped(bytes(3_000_000)),
        lambda: pt(torch.ones(1).expand(10**6, 10**6)),
        lambda: shared_many_times(1.0, lambda x: [x, x]),
        lambda: shared_many_times([], lambda x: [x, x]),
        lambda: shared_many_times({}, lambda x: [x, x]),
        lambda: shared_many_times(torch.ones(1), lambda x: {"a": x, "b": x}),
        lambda: pt([[[0.5] * 1000] * 1000] * 1000),
        deep_with_long_keys,
        lambda: b"1\n" * 1_100_000,
    ],
)
def test_sizes_are_checked_before_anything_is_unpacked(make, monkeypatch):
    monkeypatch.setattr(limits, "MAX_BYTES", 2_000_000)
    with pytest.raises(InputError, match="the limit of"):
        open_bytes(make(), "file").read()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (npy_header((0, 3)), "empty"),
        (npy_header((-1,)), "damaged"),
        (WRITERS["npy"](SAMPLE) * 2, "saved twice"),
        (WRITERS["npy"](np.array(["a"])), "no numbers"),
        (pt({"name": "run"}), "no numbers, only 'name'"),
        (huge_safetensors(), "damaged"),
    ],
    ids=range(6),
)
def test_other_faults_are_named(data, message):
    with pytest.raises(InputError, match=message):
        open_bytes(data, "file").read()


def test_a_missing_file_and_a_folder(tmp_path):
    for path in (tmp_path / "missing.npy", tmp_path):
        with pytest.raises(InputError, match="can't read"):
            open_path(str(path))
