"""Each bug is planted in a known module, so the right answer does not come from the code."""

import copy
from collections import OrderedDict

import pytest
import torch
from torch import nn

import ulpscope
from tests.analysis.models import Apply, Encoder, layer, with_gradient_of
from ulpscope import InputError
from ulpscope.traces.flags import ALL_TF32, applied

MASK = (torch.arange(12) < torch.tensor([[12], [7], [9]])).long()


def diff(a, b, *inputs, names=None, **options):
    traces = (ulpscope.trace(model, *inputs, **options) for model in (a, b))
    return ulpscope.diff(*traces, names=names)


def changed(model, name, plant):
    other = copy.deepcopy(model)
    plant(other.get_submodule(name))
    return other


def transpose(linear):
    linear.weight.data = linear.weight.data.T.contiguous()


def drop_the_mask(attention):
    attention.register_forward_pre_hook(lambda _, args: args[:1])


BUGS = {
    "blocks.1.norm": (lambda norm: setattr(norm, "eps", 1e-4), ("scale", "settings")),
    "blocks.2.mlp.1": (lambda gelu: setattr(gelu, "approximate", "tanh"), ("another-formula",)),
    "blocks.0.attention.key": (transpose, ("weights",)),
    "blocks.1.mlp.2": (lambda linear: setattr(linear, "bias", None), ("weights",)),
    "blocks.1.attention": (drop_the_mask, (None,)),
    "embedding": (
        lambda x: x.register_forward_hook(lambda *y: y[2].roll(1, 1)),
        ("uncorrelated", "shifted"),
    ),
}


@pytest.mark.parametrize("name", BUGS)
@pytest.mark.parametrize("budget", [10**7, 60_000])
def test_a_bug_is_placed_whether_or_not_tensors_are_sampled(model, ids, name, budget):
    plant, causes = BUGS[name]
    report = diff(model, changed(model, name, plant), ids, attention_mask=MASK, budget=budget)

    assert (report.verdict, report.culprit, report.certain) == ("not-rounding", name, True)
    assert report.sampled == (budget < 10**7) == any("sampled" in x for x in report.notes)
    assert report.sampled or report.cause in causes
    assert str(report).isascii()


def test_a_model_is_identical_to_itself(model, ids):
    report = diff(model, model, ids, backward=True, budget=100_000)

    assert (report.verdict, report.certain, report.differences) == ("identical", True, ())


def test_a_gap_outside_the_sample_is_not_called_identical():
    def one_element(x):
        return x.index_put((torch.tensor(101), torch.tensor(203)), torch.tensor(9.0))

    report = diff(
        nn.Tanh(), layer(lambda x: one_element(x.tanh())), torch.randn(300, 300), budget=10**4
    )

    assert not report.certain


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_another_dtype_has_no_culprit_however_deep(dtype, ids):
    model = Encoder(depth=12).eval()
    report = diff(model, copy.deepcopy(model).to(dtype), ids, attention_mask=MASK, backward=True)

    verdict = "fp32-rounding" if dtype == torch.float64 else "reduced-precision"
    assert (report.verdict, report.culprit, report.certain) == (verdict, None, True)
    assert [each.name for each in report.differences] == ["dtype"]


def test_tf32_is_allowed_only_to_the_layers_that_could_use_it(ids):
    model = nn.Sequential(nn.GELU(), nn.Linear(64, 64), nn.Tanh())
    x, on_cpu = torch.randn(32, 64), {}
    for name in ("sound", "faulty"):
        on_cpu[name] = ulpscope.trace(model, x)
        model[0].approximate = "tanh"
    model[0].approximate = "none"
    with applied(ALL_TF32):
        on_gpu = ulpscope.trace(model, x, device="h100")
        with ulpscope.emulate("h100"):
            inside = ulpscope.trace(model, x)

    report = ulpscope.diff(on_cpu["sound"], on_gpu)
    assert (report.verdict, report.first_layer, report.culprit) == ("reduced-precision", "1", None)
    assert {"flags", "device"} <= {each.name for each in report.differences}
    assert ulpscope.diff(on_cpu["faulty"], on_gpu).culprit == "0"
    assert ulpscope.diff(on_cpu["sound"], inside).culprit is None


@pytest.mark.parametrize("on_the_left", [False, True])
def test_a_sample_alone_is_found_in_its_padded_batch(model, ids, on_the_left):
    mask, real = (MASK.flip(1), slice(5, 12)) if on_the_left else (MASK, slice(0, 7))
    alone = ulpscope.trace(model, ids[1:2, real])
    batch = ulpscope.trace(model, ids, attention_mask=mask)

    for report in (ulpscope.diff(alone, batch), ulpscope.diff(batch, alone)):
        assert report.verdict in ("identical", "fp32-rounding")
        assert f"[1:2, {real.start}:{real.stop}]" in report.differences[0].text
    assert ulpscope.diff(alone, ulpscope.trace(model, ids)).culprit == "blocks.0.attention"


def test_other_inputs_blame_no_layer(model, ids):
    report = ulpscope.diff(ulpscope.trace(model, ids), ulpscope.trace(model, ids.flip(0)))

    assert (report.cause, report.culprit, report.differences[0].name) == ("inputs", None, "inputs")


def test_training_mode_is_named_first_and_placed():
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Tanh()).eval()
    report = diff(model, copy.deepcopy(model).train(), torch.randn(16, 8))

    assert (report.culprit, report.cause, report.differences[0].name) == (
        "1",
        "training-mode",
        "mode",
    )


def port_of(model, activation):
    """The same layers, with other names and nesting, and one ReLU as a function."""
    first, _, second, _, last = copy.deepcopy(model)
    body = nn.Sequential(OrderedDict(fc=second, act=activation, drop=nn.Dropout()))
    forward = lambda m, x: (m.head(m.body(m.stem(x).relu())), None)  # noqa: E731
    return Apply(forward, stem=first, body=body, head=last).eval()


def test_a_port_is_matched_by_order_or_by_the_names_given():
    linear = lambda: nn.Linear(16, 16)  # noqa: E731
    model, x = (
        nn.Sequential(linear(), nn.ReLU(), linear(), nn.GELU(), linear()),
        torch.randn(40, 16),
    )

    report = diff(model, port_of(model, nn.GELU()), x)
    assert (report.verdict, report.only_in_a) == ("identical", ("1",))
    assert "body.drop" in report.only_in_b
    for names in (None, {"3": "body.act"}):
        report = diff(model, port_of(model, nn.GELU("tanh")), x, names=names)
        assert [x.name_in_b for x in report.layers if x.name == report.culprit] == ["body.act"]
    with pytest.raises(InputError, match="B has no module called 'act'"):
        diff(model, port_of(model, nn.GELU()), x, names={"3": "act"})


def test_a_wrapped_model_is_matched_whole(model, ids):
    faulty = changed(model, "blocks.1.attention", drop_the_mask)
    wrapped = Apply(lambda m, *x, **y: m.module(*x, **y), module=faulty).eval()

    for names in (None, {"": "module"}):
        report = diff(model, wrapped, ids, attention_mask=MASK, names=names)
        assert report.culprit == "blocks.1.attention"


def test_a_norm_folded_into_its_conv_is_no_fault():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval()
    model[1].running_var.uniform_(2, 9)
    folded = nn.Sequential(nn.utils.fuse_conv_bn_eval(*model[:2]), nn.Identity(), nn.ReLU()).eval()
    report = diff(model, folded, torch.randn(2, 3, 9, 9))

    assert report.culprit is None
    assert report.verdict == "fp32-rounding"


@pytest.mark.parametrize("name", ["blocks.1.norm", "blocks.0.attention.value", "blocks.2.mlp"])
@pytest.mark.parametrize("hook", [with_gradient_of(lambda y: 0.99 * y), lambda *x: x[2].detach()])
def test_a_wrong_gradient_is_placed(model, ids, name, hook):
    faulty = changed(model, name, lambda module: module.register_forward_hook(hook))

    assert diff(model, faulty, ids).verdict == "identical"
    report = diff(model, faulty, ids, backward=True)
    assert (report.verdict, report.culprit) == ("not-rounding", name)


def test_gradients_that_are_zero_but_for_rounding_raise_no_alarm():
    """Batch norm removes the bias before it, and a softmax's sum is constant."""
    model = nn.Sequential(nn.Linear(24, 24), nn.BatchNorm1d(24), nn.ReLU(True), nn.Softmax(-1))
    x = torch.randn(64, 24)
    for loss in (True, torch.sum):
        a = ulpscope.trace(model, x, backward=loss)
        b = ulpscope.trace(copy.deepcopy(model).double(), x.double(), backward=loss)
        report = ulpscope.diff(a, b)
        assert (report.verdict, report.culprit, report.certain) == ("fp32-rounding", None, True)


def test_a_relu_that_rounding_tips_is_no_wrong_gradient():
    x = torch.randn(50, 50)
    x[7, 7] = 0
    a, b = (nn.Sequential(layer(lambda x, by=by: x + by), nn.ReLU()) for by in (1e-8, -1e-8))

    assert diff(a, b, x, backward=True).culprit is None


def test_nor_is_one_that_is_tipped_outside_the_sample():
    x, mixing = torch.randn(700, 1500), torch.eye(1500) + torch.randn(1500, 1500) / 40
    noise = 3e-7 * torch.randn(700, 1500)
    tipped = (x @ mixing)[0, 77]
    models = []
    for sign in (1, -1):
        shift = sign * noise
        shift[0, 77] = sign * 1e-5 - tipped
        add = layer(lambda y, shift=shift: y + shift)
        models.append(nn.Sequential(layer(lambda y: y @ mixing), add, nn.ReLU()))
    report = diff(*models, x, backward=True, budget=300_000)

    assert report.culprit is None
    assert any("tipped" in note for note in report.notes)


@pytest.mark.parametrize(
    "function", [torch.reciprocal, lambda x: x.topk(20).indices, lambda x: torch.sin(60 * x)]
)
def test_rounding_that_a_layer_magnifies_is_never_a_fault_for_certain(function):
    model, x = nn.Sequential(nn.Linear(64, 300), layer(function)), torch.randn(16, 64)
    narrow = ulpscope.trace(copy.deepcopy(model).half(), x.half())
    report = ulpscope.diff(ulpscope.trace(model, x), narrow)

    assert report.culprit is None or not report.certain


def test_a_large_offset_does_not_make_a_norm_the_culprit():
    model, x = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32)), torch.randn(16, 32)
    model[0].bias.data += 3000
    wide = ulpscope.trace(copy.deepcopy(model).double(), x.double())

    assert ulpscope.diff(ulpscope.trace(model, x), wide).culprit is None


def test_nan_is_placed_whether_one_run_has_it_or_both():
    sound, broken = (nn.Sequential(nn.Tanh(), layer(f), nn.Tanh()) for f in (torch.abs, torch.sqrt))

    for other in (sound, broken):
        report = diff(broken, other, torch.randn(6, 6))
        assert (report.verdict, report.culprit) == ("non-finite", "1")


def test_compiled_code_is_compiled_as_it_would_be_and_said_to_be_hidden(model, ids):
    graphs = []

    def backend(graph, _):
        graphs.append(len(graph.graph.nodes))
        return graph

    compiled = copy.deepcopy(model)
    compiled.blocks[1].mlp[1] = nn.SiLU()
    compiled.blocks[1] = torch.compile(compiled.blocks[1], backend=backend)
    with torch.no_grad():
        compiled(ids)
    plain, graphs[:] = list(graphs), []
    torch.compiler.reset()
    report = diff(model, compiled, ids)

    assert graphs == plain
    assert report.culprit == "blocks.1"
    assert any("hides 8 layers inside 'blocks.1'" in note for note in report.notes)


def test_tracing_leaves_everything_as_it_was():
    def count(module, x):
        module.calls = getattr(module, "calls", 0) + 1
        return x

    model = nn.Sequential(
        nn.ReLU(True), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), Apply(count)
    )
    x = torch.randn(8, 4)
    state, original, random_state = (
        copy.deepcopy(model.state_dict()),
        x.clone(),
        torch.get_rng_state(),
    )
    ulpscope.trace(model, x, backward=True)

    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(x, original)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(weight.grad is None for weight in model.parameters())
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())
    assert not hasattr(model[4], "calls")


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("relu", {}, "must be a module or a function"),
        (nn.Linear(3, 3), {}, "model failed on the CPU"),
        (nn.LazyLinear(3), {}, "lazy layers"),
        (nn.Tanh(), {"budget": 5}, "budget must be"),
        (layer(torch.argmax), {"backward": True}, "needs an output"),
        (nn.Tanh(), {"backward": lambda y: y}, "must return one number"),
    ],
)
def test_bad_input_is_named(model, options, message):
    with pytest.raises(InputError, match=message):
        ulpscope.trace(model, torch.ones(2, 2), **options)
