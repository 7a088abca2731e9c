import copy
import json
import math
import re
import sys
import textwrap
from contextlib import nullcontext
from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest
import torch

import ulpscope
from ulpscope.cli import main
from ulpscope.devices.catalog import open_device
from ulpscope.lab.following import follow_event
from ulpscope.lab.guesses import Tf32Use
from ulpscope.lab.parameters import parameters_of
from ulpscope.registry import load_scenario
from ulpscope.scenarios.your_model import offered_models, passes, turns
from ulpscope.scenarios.your_model.advice import Outcome, advice
from ulpscope.scenarios.your_model.building import built
from ulpscope.scenarios.your_model.layer import layers_call
from ulpscope.scenarios.your_model.store import store
from ulpscope.steps import finish
from ulpscope.traces import flags

TEAM = Path(__file__).parents[1] / "data" / "team.py"
HEAD = "import torch, ulpscope\nfrom torch import nn\nfrom typing import Literal\n"
DEVICES = ["h100", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def team(monkeypatch):
    monkeypatch.setenv("ULPSCOPE_MODELS", str(TEAM))
    monkeypatch.setattr(sys, "path", sys.path.copy())
    store.cache_clear()
    yield
    store.cache_clear()


@pytest.fixture
def write_models(monkeypatch, tmp_path):
    """The text starts on line 4."""

    def write(text):
        (tmp_path / "ours.py").write_text(HEAD + textwrap.dedent(text).lstrip("\n"))
        monkeypatch.setenv("ULPSCOPE_MODELS", str(tmp_path / "ours.py"))

    return write


@pytest.fixture
def write_model(write_models):
    return lambda returned: write_models(f"@ulpscope.scenario\ndef ours():\n    return {returned}")


def steps(detail=None, device="h100", **values):
    scenario = load_scenario("your-model", values)
    experiment = scenario.details[detail] if detail else scenario.experiment
    return experiment(scenario.params(**values), open_device(device))


def run(detail=None, device="h100", **values):
    return finish(steps(detail, device, **values))


def plainly(model, x, device, conv=True, matmul=False, half=None):
    """As a user would, with none of the page's code."""
    model = copy.deepcopy(model)
    if device == "cuda":
        model, x = model.cuda(), x.cuda()
    with flags.preserved(), torch.no_grad():
        torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = conv, matmul
        with (
            nullcontext() if device == "cuda" else ulpscope.emulate(device),
            torch.autocast("cuda", half) if half else nullcontext(),
        ):
            return model(x).cpu()


@pytest.mark.parametrize("device", DEVICES)
def test_the_table_equals_a_plain_loop(device):
    entry = offered_models()["classifier"]
    model, x = entry.function(batch=16)
    with torch.no_grad():
        exact = copy.deepcopy(model).double()(x.double())
    found = run("arithmetics", device, batch=16)
    table = found.tables["table"].set_index("arithmetic")
    for name, settings in {
        "float32": (False, False),
        "defaults": (True, False),
        "tf32": (True, True),
        "fp16": (True, False, torch.float16),
        "bf16": (True, False, torch.bfloat16),
    }.items():
        output, row = plainly(model, x, device, *settings), table.loc[name]
        assert row["error"] == pytest.approx(float((output - exact).norm() / exact.norm()), 1e-6)
        assert row["changed"] == (output.argmax(1) != exact.argmax(1)).sum()
        assert row["metric"] == entry.metric(output)
    assert list(table["seconds"].notna()) == [device == "cuda"] * 5
    assert table["error"]["float32"] < 1e-5 < table["error"]["defaults"] < table["error"]["bf16"]
    assert "16 samples" in found.finding
    assert run(None, device, batch=16).metrics["gpu_error"] == pytest.approx(table["error"].iloc[1])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("layer", "depth"), [("0", 1), ("5", 6)])
def test_the_followed_number_ends_on_the_layers_own_output(device, layer, depth):
    entry = offered_models()["classifier"]
    model, x = entry.function()
    wanted = plainly(model[:depth], x, device).flatten()
    params = load_scenario("your-model").params(layer=layer)
    event = finish(layers_call(entry, params, open_device(device)))
    for index in (None, 0, 17):
        followed = finish(follow_event(open_device(device), event, index))
        last = followed.stages[-1].sides[1]
        assert followed.answers[1].value == wanted[followed.index]
        if last.plan:
            assert last.steps.end.total == wanted[followed.index]
        else:
            assert (device, layer) == ("cuda", "5")


@pytest.mark.parametrize("device", DEVICES)
def test_the_layers_show_where_tf32_came_in_and_the_fix_removes_it(device):
    layers = run(device=device).tables["layers"].set_index("layer")
    assert list(layers.index[layers["used_tf32"]]) == ["0"]
    assert layers["cpu_error"].max() < 1e-5 < layers["gpu_error"].min()
    fixed = run(device=device, **load_scenario("your-model").fix.values).tables["layers"]
    assert not fixed["used_tf32"].any()
    assert fixed["gpu_error"].max() < 1e-5
    # The Linear inherits TF32's error, and adds almost none. The batch norm has no matmul.
    assert run("layer", device, layer="5").tables["rows"]["typical"].max() < 1e-5
    inherited = run("layer", device, layer="1").tables["rows"]["typical"]
    assert list(inherited) == pytest.approx([*layers.loc["1", ["cpu_error", "gpu_error"]]])


@pytest.mark.parametrize("device", DEVICES)
def test_the_first_sample_alone_equals_a_plain_run(device):
    model, x = offered_models()["classifier"].function(batch=16)
    alone, in_batch = plainly(model, x[:1], device).double(), plainly(model, x, device)[:1]
    gap = (alone - in_batch).norm() / alone.norm()
    assert run("batch", device, batch=16).metrics["batch_gap"] == pytest.approx(float(gap), 1e-2)
    assert not run("batch", device, batch=1).tables


def test_arguments_become_controls_and_reach_the_function_as_written():
    declared = parameters_of(load_scenario("your-model", {"model": "function"}).params_type)
    assert [*declared["batch"].options, declared["batch"].default] == [4, 8, 8]
    with_tanh, without = (run(model="function", activation=x) for x in ("gelu", "None"))
    assert with_tanh.metrics["outputs"] == 8 * 64
    assert with_tanh.metrics["gpu_error"] != without.metrics["gpu_error"]
    assert "'vectors'" in with_tanh.notes[0]
    assert run("arithmetics", model="function").metrics["predictions"] == 0
    for values in ({"batch": "3"}, {"model": "os.system"}, {"file": "x"}):
        with pytest.raises(ulpscope.InputError, match=next(iter(values))):
            run(**values)


def test_a_failed_check_comes_first_and_no_advice_rests_on_dropout():
    assert run(model="in_training").finding.startswith("A check failed. In training mode")
    assert run("arithmetics", model="in_training", dropout=0.5).finding.startswith("Can't tell")
    assert not run("batch", model="in_training").tables


def test_a_model_is_built_once_for_each_setting_and_no_run_changes_it(capsys):
    for detail, values in ((None, {}), ("batch", {}), (None, {"batch": 1}), (None, {"layer": "0"})):
        run(detail, **values)
    assert capsys.readouterr().err == "Building 2 False\nBuilding 1 False\n"
    entry, scenario = offered_models()["in_training"], load_scenario("your-model", IN_TRAINING)
    run("arithmetics", **IN_TRAINING)
    norm = finish(built(entry, scenario.params())).runner.model[1]
    assert (norm.num_batches_tracked, norm.running_mean.abs().max()) == (0, 0)


IN_TRAINING = {"model": "in_training"}


def test_visitors_who_take_turns_inside_a_pass_see_what_they_would_alone(monkeypatch):
    asked = [{"arithmetic": "float32"}, {"arithmetic": "bf16"}, IN_TRAINING | {"dropout": 0.5}]
    other = load_scenario("linear-vs-conv")
    alone = [run(**values).metrics for values in asked]
    alone.append(finish(other.experiment(other.params(), open_device("h100"))).metrics)
    store.cache_clear()
    monkeypatch.setattr(turns, "_STEP_SECONDS", 0)
    jobs = [steps(**values) for values in asked]
    jobs.append(other.experiment(other.params(), open_device("h100")))
    together, at_rest = {}, flags.current_flags()
    for turn in count():
        try:
            next(jobs[turn % 4])
        except StopIteration as done:
            together.setdefault(turn % 4, done.value)
        assert flags.current_flags() == at_rest
        torch.rand(1)  # as another page might
        if len(together) == 4:
            break
    assert turn > 60
    assert [together[at].metrics for at in range(4)] == alone


@pytest.mark.parametrize("steps_taken", [3, 8, 20, 27])
def test_a_run_that_is_stopped_leaves_nothing_behind(monkeypatch, steps_taken):
    wanted, at_rest = run(arithmetic="tf32", **IN_TRAINING).metrics, flags.current_flags()
    store.cache_clear()
    monkeypatch.setattr(turns, "_STEP_SECONDS", 0)
    stopped = steps(arithmetic="tf32", **IN_TRAINING)
    for _ in range(steps_taken):
        next(stopped)
    stopped.close()
    assert flags.current_flags() == at_rest
    assert torch.backends.mha.get_fastpath_enabled()
    assert not torch.nn.modules.module._global_forward_pre_hooks
    assert run(arithmetic="tf32", **IN_TRAINING).metrics == wanted


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ("1 / 0", r"could not be built \(line 6 of ours.py\): ZeroDivisionError"),
        ("__import__('sys').exit(3)", "could not be built .*SystemExit"),
        (
            "nn.Linear(2**20, 2**20, device='meta'), ()",
            "4,400 GB or more, past the limit of 4.0 GB",
        ),
        ("nn.ReLU()", "must return two things"),
        ("nn.Linear(3, 3), torch.ones(2, 4)", "failed on the CPU: RuntimeError: mat1 and mat2"),
        ("torch.argmax, torch.ones(3)", "must return a tensor"),
        ("nn.LazyLinear(3), torch.ones(2, 4)", "lazy layers"),
        ("nn.quantized.dynamic.Linear(4, 3), torch.ones(2, 4)", "no float64 form.*quantised"),
        ("lambda x: x.view(torch.int32).view(2).float(), torch.ones(2)", "no float64 form"),
        ("lambda x: x.expand(2**24 + 1), torch.ones(1)", "16,777,217 values, past the limit"),
    ],
)
def test_a_model_that_cannot_run_gets_its_cause(write_model, returned, message):
    write_model(returned)
    with pytest.raises(ulpscope.InputError, match=message):
        run()
    assert not turns._LINE


def test_a_square_matrix_is_neither_a_batch_nor_scores(write_model):
    write_model("lambda x: (x @ x).log(), torch.randn(8, 8)")
    assert "NaN" in run().finding
    assert run("batch").finding.startswith("Can't tell")
    found = run("arithmetics")
    assert found.finding.startswith("Can't tell")
    assert found.metrics["predictions"] == 0


SHARED_CHANGES = {
    "weights": "net.load_state_dict({k: 2 * x for k, x in net.state_dict().items()})",
    "data": "net[0].weight.data[1:].neg_()",
    "numpy": "net[0].weight.detach().numpy()[0] += 1",
    "dtype": "net.bfloat16().float()",
    "layer": "net[1] = nn.Tanh()",
    "hook": "net.register_forward_hook(lambda *args: args[2] * 3)",
    "input": "IMAGES.mul_(2)",
    "label": "globals().update(OFFSET=OFFSET + 1)",
    "generator": "torch.rand(1, generator=DRAWS)",
    "array": "x = torch.from_numpy(ARRAY[:50]).div_(255)",
    "method": "Network.forward = lambda self, x: self[0](x)",
    "norm": "nn.utils.parametrize.remove_parametrizations(net[2], 'weight').weight.data *= 2",
}


@pytest.mark.parametrize("change", SHARED_CHANGES)
@pytest.mark.parametrize(
    ("shared", "returned"),
    [
        ("NET", "net"),
        ("NET", "lambda x: net(x)"),
        ("cached()", "net"),
        ("cached()", "lambda x: cached()(x)"),
    ],
)
def test_no_setting_sees_what_another_did_to_a_shared_object(
    write_models, shared, returned, change
):
    text = f"""
        import functools

        class Network(nn.Sequential):
            def forward(self, x):
                return super().forward(x)

        def network():
            torch.manual_seed(1)
            last = nn.utils.parametrizations.weight_norm(nn.Linear(256, 4))
            return Network(nn.Linear(256, 256), nn.ReLU(), last)

        NET, cached, OFFSET = network(), functools.cache(network), 0
        IMAGES, DRAWS = torch.randn(100, 256), torch.Generator().manual_seed(2)
        ARRAY = IMAGES.numpy().copy()

        @ulpscope.scenario(metric=lambda output: output.sum() + OFFSET)
        def ours(changed: bool):
            net, x = {shared}, IMAGES[:50]
            if changed:
                {SHARED_CHANGES[change]}
            return {returned}, x[: torch.randint(1, 50, (), generator=DRAWS)]
    """
    wanted = {}
    for changed in (False, True):  # each in a fresh copy of the file, as if in its own process
        names = {}
        exec(HEAD + textwrap.dedent(text), names)
        model, x = names["ours"](changed)
        wanted[changed] = pytest.approx(model(x).sum().item() + names["OFFSET"], 1e-6)
    assert wanted[False] != wanted[True].expected

    write_models(text)
    for changed in (True, False):
        run(device="cpu", changed=changed)
    for changed in (True, False):
        assert run("arithmetics", "cpu", changed=changed).metrics["tf32_metric"] == wanted[changed]


def test_a_neighbours_model_may_be_picked_by_name(write_models, tmp_path):
    (tmp_path / "our_zoo.py").write_text("import torch\nsmall = torch.nn.Linear(8, 8)")
    write_models("""
        import our_zoo

        @ulpscope.scenario
        def ours(half: bool, name: Literal["small"]):
            net, x = getattr(our_zoo, name), torch.randn(2, 8)
            return (net.half(), x.half()) if half else (net, x)
    """)
    assert run(half=True).metrics["gpu_error"] > 1e-5 > run(half=False).metrics["gpu_error"]


def test_a_model_from_a_librarys_own_store_keeps_its_weights(write_models, monkeypatch):
    monkeypatch.setattr(torch, "our_network", torch.nn.Linear(200, 100), raising=False)
    write_models("""
        @ulpscope.scenario(metric=lambda output: output.mean())
        def ours(checkpoint: Literal[1, 2]):
            nn.init.constant_(torch.our_network.weight, checkpoint)
            nn.init.zeros_(torch.our_network.bias)
            return torch.our_network, torch.ones(2, 200)
    """)
    for checkpoint in (1, 2):
        run(device="cpu", checkpoint=checkpoint)
    for checkpoint in (1, 2):
        found = run("arithmetics", "cpu", checkpoint=checkpoint)
        assert found.metrics["tf32_metric"] == 200 * checkpoint


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "made",
    ["torch.jit.script(net)", "torch.jit.trace(net, x)", "torch.export.export(net, (x,)).module()"],
)
def test_a_function_may_convert_its_model(write_models, made):
    write_models(f"""
        @ulpscope.scenario
        def ours():
            net, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).eval(), torch.randn(1, 8)
            return {made}, x
    """)
    assert 0 < run().metrics["gpu_error"] < 1e-6


@pytest.mark.gpu
def test_a_real_gpu_runs_once_for_all_sections_and_again_when_asked(write_models, capsys):
    write_models("""
        @ulpscope.scenario
        def ours():
            net = nn.Sequential(nn.Linear(8, 8), nn.Tanh())
            net.register_forward_hook(lambda _, args, y: print("ran" * y.is_cuda, end=""))
            return net, torch.randn(4, 8)
    """)
    for detail, passes_made in ((None, 2), ("layer", 0), ("batch", 1), ("batch", 0), (None, 2)):
        run(detail, "cuda", layer="1")
        assert capsys.readouterr().out.count("ran") == passes_made


def test_a_metric_that_is_not_finite_is_ignored(write_models):
    write_models("""
        @ulpscope.scenario(metric=lambda output: (-output.abs()).log().mean())
        def ours():
            return nn.Linear(8, 3), torch.ones(2, 8)
    """)
    found = run("arithmetics")
    assert "NaN" in found.notes[0]
    assert found.tables["table"]["metric"].isna().all()


@pytest.mark.parametrize("mask", ["-1e9", "-1e4", "torch.finfo(y.dtype).min", "-torch.inf"])
def test_a_masked_score_does_not_set_the_scale(write_models, mask):
    write_models(f"""
        @ulpscope.scenario
        def ours(masked: bool):
            layer = nn.Linear(512, 64)

            def scores(x):
                y = layer(x).float()
                return y.index_fill(1, torch.tensor([0]), {mask}) if masked else y

            return scores, torch.randn(64, 512)
    """)
    plain, masked = (run(masked=x, arithmetic="tf32").metrics["gpu_error"] for x in (False, True))
    assert masked == pytest.approx(plain, rel=0.1)
    assert run("arithmetics", masked=True).metrics["tf32_error"] == pytest.approx(plain, rel=0.1)


def test_padding_is_left_out(write_models):
    write_models("""
        @ulpscope.scenario
        def ours():
            layer, mask = nn.Linear(8, 5), torch.tensor([[0, 1, 1], [1, 1, 1]])

            def tag(x, attention_mask):
                junk = (1 - attention_mask[..., None]) * x.element_size()
                return {"logits": layer(x) + junk}

            return tag, {"x": torch.randn(2, 3, 8), "attention_mask": mask}
    """)
    assert run().metrics["gpu_error"] < 1e-5
    assert run().tables["layers"]["gpu_error"].max() < 1e-5
    assert run("arithmetics").metrics.items() >= {"predictions": 5, "samples": 2}.items()
    assert list(run("batch").tables["rows"]["total"]) == [10] * 3


@pytest.mark.parametrize(
    ("returned", "is_encoder_decoder", "outputs"),
    [("y", False, 5 * 3), ("y[:, 0]", False, 2 * 3), ("y", True, 6 * 3)],
    ids=["by token", "pooled", "a decoder's"],
)
def test_a_mask_applies_only_to_its_own_tokens(write_models, returned, is_encoder_decoder, outputs):
    write_models(f"""
        import types

        class Network(nn.Linear):
            config = types.SimpleNamespace(is_encoder_decoder={is_encoder_decoder})

            def forward(self, x, attention_mask):
                y = super().forward(x)
                return {returned}

        @ulpscope.scenario
        def ours():
            mask = torch.tensor([[1, 1, 0], [1, 1, 1]])
            return Network(8, 3), dict(x=torch.randn(2, 3, 8), attention_mask=mask)
    """)
    assert run().metrics["outputs"] == outputs


def test_the_exact_answer_says_where_it_is_not(write_model):
    weights, ends = "torch.randn(2, 16, 8)", "torch.tensor([1, 4]).int()"
    write_model(f"torch._grouped_mm, (torch.randn(4, 16), {weights}, {ends})")
    assert any("float32 for '_grouped_mm'" in note for note in run().notes)


@pytest.mark.parametrize(
    ("returned", "predictions"),
    [
        ("nn.Sequential(nn.Linear(256, 64), nn.Softmax(-1))", 4 * 16),
        ("nn.Sequential(nn.Linear(256, 64), nn.LayerNorm(64))", 0),
        ("lambda x, conv=nn.Conv1d(16, 3, 1): {'logits': conv(x)}", 0),
    ],
)
def test_predictions_are_counted_only_along_classes(write_model, returned, predictions):
    write_model(f"{returned}, torch.randn(4, 16, 256)")
    found = run("arithmetics")
    assert found.metrics["predictions"] == predictions
    assert (f"scores, none of {predictions} predictions" in run().finding) == bool(predictions)
    assert ("assumes" in found.finding) == bool(predictions)


def test_a_module_under_vmap_and_a_sorted_output(write_model):
    write_model("lambda x, f=nn.Linear(6, 6): torch.vmap(f)(x).topk(2).values, torch.randn(4, 6)")
    assert any("topk" in note for note in run().notes)


def test_under_autocast_the_cpu_stays_in_float32_inside_a_layer():
    on_cpu, on_gpu = run("layer", layer="0", arithmetic="bf16").tables["rows"]["typical"]
    assert on_cpu < 1e-5 < 1e-3 < on_gpu


def test_models_stay_within_their_memory(monkeypatch, write_models):
    monkeypatch.setenv("ULPSCOPE_MODEL_MEMORY", "0.012")
    write_models("""
        @ulpscope.scenario
        def wide(width: Literal[1000, 1001, 1002, 2000]):
            return nn.Linear(width, width), torch.ones(1, width)
    """)
    for width in (1000, 1001, 1002):
        run(width=width)
    assert 4e6 < store().currsize <= 12e6
    with pytest.raises(ulpscope.InputError, match="ULPSCOPE_MODEL_MEMORY"):
        run(width=2000)


def test_a_metric_that_fails_costs_only_its_column(write_models):
    write_models("""
        @ulpscope.scenario(metric=lambda output: output.loss)
        def ours():
            return nn.Linear(8, 3), torch.ones(2, 8)
    """)
    found = run("arithmetics")
    assert "The metric failed (line 4 of ours.py)" in found.notes[0]
    assert found.metrics["defaults_changed"] == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x = 1\ndef f(:\n", "line 5 of ours.py.*SyntaxError"),
        ("\n\nx = 1\nimport missing_module", "line 5 of ours.py.*missing_module"),
        ("x = 1", "no function that is marked"),
        ("@ulpscope.scenario\ndef f(size: int): ...", r"size of f \(line 4 .*needs a default"),
        ("@ulpscope.scenario\ndef f(device: bool): ...", "device of f .*another name"),
        ("@ulpscope.scenario\ndef f(n: Literal[1] = 2): ...", "default that its type"),
        ("@ulpscope.scenario\ndef f(n: 'Unknown' = 2): ...", "annotations of f .*Unknown"),
        ("@ulpscope.scenario\ndef f(n: Literal[1, '1']): ...", "can't tell apart"),
        ("@ulpscope.scenario('name')\ndef f(): ...", "line 4 .*write @ulpscope.scenario"),
    ],
)
@pytest.mark.parametrize("command", [["app"], ["run", "your-model"]])
def test_an_error_in_the_file_stops_the_start(write_models, capsys, text, message, command):
    write_models(text)
    assert main(command) == 2
    assert re.search(message, capsys.readouterr().err)


def test_the_file_can_import_its_neighbours_and_sets_no_flag(write_models, tmp_path):
    (tmp_path / "our_networks.py").write_text("from torch.nn import Tanh")
    write_models("""
        from our_networks import Tanh
        torch.set_float32_matmul_precision("high")

        @ulpscope.scenario
        def ours():
            torch.set_default_dtype(torch.float64)
            return Tanh(), torch.ones(2, dtype=torch.float32)
    """)
    assert run().metrics["outputs"] == 2
    assert torch.get_float32_matmul_precision() == "highest"
    assert torch.get_default_dtype() == torch.float32


def test_under_autocast_the_fix_says_to_remove_it():
    view = pytest.importorskip("ulpscope.scenarios.your_model.view").view_for({})
    for arithmetic in passes.ARITHMETICS:
        fix = view.fix_for(view.scenario.params(arithmetic=arithmetic))
        assert ("autocast" in fix.short_code) == arithmetic.endswith("16")


def test_the_command_gives_the_table_too(capsys):
    words = ["run", "your-model", "--models", str(TEAM), "--set", "model=classifier"]
    assert main([*words, "--set", "batch=16", "--device", "h100", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    assert printed["params"]["batch"] == 16
    assert printed["metrics"].items() >= run("arithmetics", batch=16).metrics.items()


OFF = Outcome(1e-7, 0, None, None, Tf32Use(False), [])
ON = replace(OFF, error=3e-4, tf32=Tf32Use(True))


@pytest.mark.parametrize(
    ("off", "on", "start", "evidence"),
    [
        ({}, {}, "Leave it on", "none of 24 predictions"),
        ({"seconds": 2.1}, {"seconds": 1.0}, "Leave it on", "2.1 times as fast"),
        ({"seconds": 1.02}, {"seconds": 1.0}, "Turn it off:", "no faster"),
        ({}, {"changed": 2}, "Turn it off if", "2 of 24"),
        ({"changed": 1}, {"changed": 1}, "Leave it on", "1 did without"),
        ({"metric": 0.75}, {"metric": 0.7}, "Turn it off if", "0.7500 to 0.7000"),
        ({"metric": 49577.0}, {"metric": 49581.0}, "Leave it on", "to 4 digits"),
        ({"tf32": Tf32Use(True)}, {}, "Can't tell", "by itself"),
        ({"changed": None}, {"changed": None}, "That depends", "3 digits"),
        ({}, {"error": math.inf}, "Turn it off:", "NaN"),
        ({"error": math.inf}, {"error": math.inf}, "Can't tell", "NaN"),
        ({}, {"unseen": ["lstm"]}, "Can't tell", "lstm"),
        ({}, {"tf32": Tf32Use(False, True)}, "There is probably nothing", "everywhere"),
    ],
)
def test_the_advice_follows_from_the_table(off, on, start, evidence):
    on = replace(ON, **on)
    outcomes = {"float32": replace(OFF, **off), "defaults": on, "tf32": on}
    said = advice(outcomes, 24, 24, open_device("h100"), are_logits=True)
    assert said.startswith(start)
    assert evidence in said


@pytest.mark.parametrize(("are_logits", "start"), [(True, "Turn it off"), (False, "Leave it on")])
def test_a_metric_decides_where_class_scores_are_only_assumed(are_logits, start):
    off, on = replace(OFF, metric=1.01), replace(ON, metric=1.01, changed=1)
    outcomes = {"float32": off, "defaults": on, "tf32": on}
    assert advice(outcomes, 24, 24, open_device("h100"), are_logits).startswith(start)
