import json
from pathlib import Path

import numpy as np
import pytest
import torch

from ulpscope.cli import main

PAIRS = Path(__file__).parents[1] / "data" / "pairs.npz"
BOTH = ["compare", str(PAIRS), str(PAIRS), "--key-a", "conv_tf32/a", "--key-b", "conv_tf32/b"]


@pytest.mark.parametrize(
    ("options", "status"),
    [([], 0), (["--fail-on", "not-rounding"], 0), (["--fail-on", "fp32-rounding"], 1)],
)
def test_a_comparison_that_ran_exits_0_unless_told(capsys, options, status):
    assert main([*BOTH, "--json", *options]) == status
    assert json.loads(capsys.readouterr().out)["verdict"] == "reduced-precision"


def test_a_table_against_an_array_with_a_reference(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exact = np.random.default_rng(0).standard_normal((20, 20))
    np.save("exact.npy", exact)
    np.save("half.npy", exact.astype(np.float16))
    np.savetxt("single.csv", exact.astype(np.float32), delimiter=",")
    assert main(["compare", "half.npy", "single.csv", "--reference", "exact.npy"]) == 0
    assert "B is closer to the reference" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "cause"), [(BOTH[:5], "choose a key"), (["compare", "x", "y"], "can't read x")]
)
def test_bad_input_exits_2_with_one_line(capsys, arguments, cause):
    assert main(arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.parametrize(
    "second", [{"x": torch.ones(9)}, {"x": torch.ones(9), "loss": float("nan")}], ids=str
)
def test_what_one_side_lacks_or_spoils_fails_unless_a_key_is_chosen(tmp_path, monkeypatch, second):
    monkeypatch.chdir(tmp_path)
    torch.save({"x": torch.ones(9), "loss": 1.0}, "a.pt")
    torch.save(second, "b.pt")
    command = ["compare", "a.pt", "b.pt", "--fail-on", "not-rounding"]
    assert (main(command), main([*command, "--key", "x"])) == (1, 0)


def test_the_offered_test_passes_on_files_of_several_tensors(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    a = {"hidden": torch.randn(40), "cache": [torch.randn(3, 9), torch.randn(5)]}
    b = {"cache": [x * 3 / 3 for x in a["cache"]], "hidden": a["hidden"] * 7 / 7}
    torch.save(a, "a.pt")
    torch.save(b, "b.pt")
    main(["compare", "a.pt", "b.pt", "--json"])
    lines = json.loads(capsys.readouterr().out)["assert_close"]

    exec(lines, {"torch": torch, "a": a, "b": b})
    b["cache"][1] += 0.01
    with pytest.raises(AssertionError):
        exec(lines, {"torch": torch, "a": a, "b": b})
