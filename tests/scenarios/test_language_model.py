"""Two greedy runs of a language model: live on a tiny random one, and stored for the real one."""

import copy
import json
import subprocess
import sys
import threading
from itertools import islice

import numpy as np
import pytest
import torch

from tests.tiny_language_model import save_tiny_model
from ulpscope.devices.catalog import open_device
from ulpscope.errors import InputError
from ulpscope.lab import Progress, Source
from ulpscope.lab.parameters import values_of
from ulpscope.lab.pausing import in_steps
from ulpscope.scenarios.language_model import SCENARIO, generation, live, weights
from ulpscope.scenarios.language_model.params import FIXABLE, Params, two_runs
from ulpscope.scenarios.language_model.store import stored_params
from ulpscope.scenarios.language_model.stored import stored_costs
from ulpscope.service.settings import DEFAULT_LANGUAGE_MODEL, read_settings
from ulpscope.steps import finish
from ulpscope.torch_internals import active_modes

VARIABLE = "ULPSCOPE_LANGUAGE_MODEL"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def tiny(folder, monkeypatch):
    monkeypatch.setenv(VARIABLE, folder)
    return folder


def run(device="cpu", **values):
    return finish(SCENARIO.experiment(SCENARIO.params(**values), open_device(device)))


def test_a_stored_preset_shows_two_texts_and_the_fix_makes_them_one():
    def texts(result):
        return {"".join(rows["text"]) for _, rows in result.tables["texts"].groupby("run")}

    assert len(texts(run())) == 2
    assert len(texts(run(**SCENARIO.fix.values))) == 1


@pytest.mark.parametrize(("machine", "source"), [("cpu", "recorded"), ("h100", "emulated")])
def test_every_stored_run_flips_just_where_the_gap_reaches_the_margin(machine, source):
    for params in stored_params(machine):
        result = run(**values_of(params))
        steps = result.tables["steps"].dropna()
        assert (steps["gap"] >= steps["margin"])[steps["flips"]].all()
        assert (steps["gap"] <= steps["margin"])[~steps["flips"]].all()
        assert ("texts part" in result.finding) == steps["flips"].any()
        assert ("origin" in result.tables) == (result.metrics["differing_logits"] > 0)
        assert not (params.invariant and result.metrics["differing_logits"])
        assert result.provenance.source in (source, "estimated")
        assert machine.upper() in result.provenance.device_name
    assert all(cost.provenance.source is Source.RECORDED for cost in stored_costs())


def test_a_run_that_stands_in_for_the_h100s_says_so():
    result = run(stored="h100", dtype="fp32")
    assert result.provenance.device_name.startswith("CPU")
    assert "this one is a CPU's" in result.notes[0]


def test_the_downloads_hold_the_costs():
    costs = run().tables["costs"].set_index(["source", "dtype", "invariant"])["seconds_per_token"]
    for cost in stored_costs():
        assert costs[str(cost.provenance), "bf16", True] == cost.fixed["bf16"]
        assert costs[str(cost.provenance), "fp32", False] == cost.usual["fp32"]


def test_the_command_needs_no_transformers():
    code = (
        "import sys; sys.modules['transformers'] = sys.modules['huggingface_hub'] = None;"
        "from ulpscope.cli import main; sys.exit(main(['run', 'language-model', '--json']))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert json.loads(done.stdout)["metrics"]["first_differing_token"] > 0


def test_the_real_model_remakes_the_start_of_a_stored_run(monkeypatch):
    """In float32, where CPUs differ only in the last digits."""
    pytest.importorskip("transformers")
    monkeypatch.delenv(VARIABLE, raising=False)
    try:
        finish(weights.fetch(DEFAULT_LANGUAGE_MODEL))
    except InputError as error:
        pytest.skip(str(error))
    kept, found = run(dtype="fp32"), run(dtype="fp32", live=True, tokens=7)
    texts, steps = kept.tables["texts"], kept.tables["steps"]
    assert list(found.tables["texts"]["text"]) == list(texts[texts["token"] <= 7]["text"])
    np.testing.assert_allclose(found.tables["steps"]["margin"], steps["margin"][:7], atol=1e-3)


@pytest.mark.parametrize("change", FIXABLE)
def test_each_step_gives_the_logits_that_generate_gives(tiny, change):
    second = two_runs(Params(change, "fp32", tokens=4))[1]
    model, prompt = weights.load_model(tiny, "fp32", torch.device("cpu")), [5, 9, 33, 7, 12]
    with torch.no_grad():
        found = torch.stack([*islice(generation.greedy_logits(model, prompt, second), 4)])
    output = model.generate(
        torch.tensor([prompt]), max_new_tokens=4, output_logits=True, return_dict_in_generate=True
    )
    torch.testing.assert_close(found, torch.cat(output.logits), atol=1e-4, rtol=0)
    exact = generation.float64_logits(model, output.sequences[0, :-1].tolist(), 4)
    torch.testing.assert_close(found.double(), exact, atol=1e-4, rtol=0)


def test_the_reference_rounds_nothing_to_float32(tiny):
    model = weights.load_model(tiny, "bf16", torch.device("cpu"))
    seen = []
    model.model.norm.register_forward_hook(lambda _, args, output: seen.extend([args[0], output]))
    generation.float64_logits(model, [5, 9, 33], 1)
    before, after = (each.numpy() for each in seen)
    wanted = before / np.sqrt((before**2).mean(-1, keepdims=True) + model.config.rms_norm_eps)
    weight = model.model.norm.weight.detach().double().numpy()
    np.testing.assert_allclose(after, wanted * weight, rtol=1e-13)


@pytest.mark.parametrize("device", ["cpu", "h100", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_live_run_names_the_operation_and_the_fix_holds(tiny, device):
    eager = run(device, live=True, tokens=3, change="attention")
    assert eager.tables["origin"]["module"][0] == "model.layers.0.self_attn"
    calls = eager.tables["plans"].groupby("run")["call"].sum()
    assert "attention" in calls["With one-step attention"]
    assert "softmax" in calls["With three-step attention"]
    assert (eager.provenance.source is Source.MEASURED) == (device != "h100")
    assert 0 < eager.metrics["first_rms_error"] < 0.1
    fixed = run(device, live=True, tokens=3, invariant=True)
    assert (fixed.metrics["differing_logits"], len(fixed.notes)) == (0, 1)


def test_a_step_follows_the_token_that_the_second_run_chose():
    first = np.array([1, 5, 4.5, 4], np.float32)
    assert live._step(first, first + np.float32([0, 0, 0.25, 0])) == live.Step(0.5, 0.25, 0.25, 1)
    assert live._step(first, first + np.float32([0, 0, 0, 2])) == live.Step(1, 2, 2, 1)


def test_a_live_run_yields_inside_each_token_and_stops_cleanly(tiny, monkeypatch):
    monkeypatch.setattr(live, "_PAUSE_EVERY", 0)
    steps = SCENARIO.experiment(SCENARIO.params(live=True, invariant=True), open_device("h100"))
    labels = []
    while not labels or not labels[-1].startswith("Token 2"):
        labels.append(next(steps).label)
        assert (active_modes(), torch.is_grad_enabled()) == ((0, 0), True)
    assert labels.count("Token 1 of 16, alone") > 10
    steps.close()
    for thread in threading.enumerate():
        if thread.name == "ulpscope-language-model":
            thread.join(5)
            assert not thread.is_alive()


def test_paused_work_hands_on_its_error():
    def work(pause):
        pause(Progress(0.5, "half"))
        raise InputError("no good")

    with pytest.raises(InputError, match="no good"):
        finish(in_steps(work))


def test_a_character_that_spans_tokens_stays_whole(tiny):
    tokenizer = weights.load_tokenizer(tiny)
    chosen = tokenizer("é!").input_ids
    assert generation.token_texts(tokenizer, tokenizer("caf").input_ids, chosen) == ["", "é", "!"]


@pytest.mark.parametrize(
    ("setting", "values", "message"),
    [
        ("", {"prompt": "Hello"}, r"no stored run .* live=true .*\(272 MB\)"),
        ("off", {"prompt": "Hello"}, "no stored run .* turned off here"),
        ("OFF", {"live": True}, r"turned off here \(ULPSCOPE_LANGUAGE_MODEL\)"),
        ("", {"live": True, "prompt": "a" * 201}, "prompt must be 1 to 200 characters"),
        ("", {"model": "gpt2"}, "unknown parameter 'model'"),
    ],
)
def test_what_cannot_run_says_why(monkeypatch, setting, values, message):
    pytest.importorskip("transformers")
    monkeypatch.setenv(VARIABLE, setting)
    with pytest.raises(InputError, match=message):
        SCENARIO.params(**values)


def test_a_live_run_is_refused_past_its_limits(tiny, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="the prompt has 65 tokens, and may have 1 to 64"):
        run(live=True, prompt="a" * 65)
    with pytest.raises(InputError, match="needs 128 positions, and the model has 100"):
        run(live=True, prompt="a" * 64, tokens=64)
    monkeypatch.setenv(VARIABLE, str(tmp_path))
    with pytest.raises(InputError, match="the model can't be loaded") as raised:
        run(live=True)
    assert str(tmp_path) not in str(raised.value)


def test_the_operator_names_the_model():
    assert read_settings({VARIABLE: "/models/mine"}).language_model == "/models/mine"
    assert read_settings({VARIABLE: " "}).language_model == DEFAULT_LANGUAGE_MODEL


def test_half_a_sharded_download_is_not_whole(tmp_path):
    shards = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    index = json.dumps({"weight_map": dict(zip("ab", shards, strict=True))})
    files = dict.fromkeys([*shards, "config.json", "tokenizer.json"], "")
    files["model.safetensors.index.json"] = index
    for name, text in {**files, "tokenizer_config.json": ""}.items():
        (tmp_path / name).write_text(text)
    assert weights._is_whole(tmp_path)
    for name, text in files.items():
        (tmp_path / name).unlink()
        assert not weights._is_whole(tmp_path), name
        (tmp_path / name).write_text(text)


@pytest.mark.parametrize("template", [None, "Q: {{ messages[0].content }} A:"])
def test_a_prompt_that_gets_only_the_end_marker(folder, tmp_path, monkeypatch, template):
    model = weights.load_model(folder, "fp32", torch.device("cpu"))
    tokenizer = copy.deepcopy(weights.load_tokenizer(folder))
    with torch.no_grad():
        logits = model(torch.tensor([tokenizer("Why?").input_ids])).logits
    model.generation_config.eos_token_id = int(logits[0, -1].argmax())
    tokenizer.chat_template = template
    for each in (model, tokenizer):
        each.save_pretrained(tmp_path)
    monkeypatch.setenv(VARIABLE, str(tmp_path))
    result = run(live=True, prompt="Why?", dtype="fp32", tokens=3)
    assert ("chat message" if template else "only its end marker") in result.notes[-1]
    assert (len(result.tables["steps"]) > 1) == bool(template)


def test_two_runs_can_wait_for_transformers_at_once(tmp_path, monkeypatch):
    """The stand-in is slow to import and then replaces its own module, as the real one does."""
    (tmp_path / "transformers.py").write_text(
        "import sys, time, unittest.mock\n"
        "time.sleep(0.5)\n"
        "sys.modules[__name__] = unittest.mock.Mock(__spec__=None)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "transformers", None)  # so that the real one is put back
    del sys.modules["transformers"]

    first, second = weights.import_transformers(), weights.import_transformers()
    assert next(first).label == next(second).label == "Loading transformers"
    finish(first)
    finish(second)
    assert sys.modules["transformers"].utils.logging.disable_progress_bar.call_count == 2
