"""Everyday code and results that once crashed an analysis, or got a wrong answer from it."""

import copy
import io
import json
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from tests.analysis.models import Apply
from ulpscope import compare, diagnose, diff, noise, trace
from ulpscope.analysis.report import Code
from ulpscope.readers import open_bytes
from ulpscope.traces import writes
from ulpscope.traces.flags import preserved


def is_cleared(result):
    return result.certain and result.verdict not in ("not-rounding", "non-finite")


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * 1.1).where((x * 1.1).isfinite(), 0),
        lambda x: (x * (x == x.amax(-1, keepdim=True))).sum(-1),
        lambda x: (x * (x >= x.amax(-1, keepdim=True))).sum(-1),
        lambda x: x * (x == x.cummax(-1).values),
        lambda x: torch.distributions.Normal(x, 1.5).log_prob(3 * x),
    ],
)
def test_a_value_still_equals_itself_in_a_disturbed_run(function):
    floor = noise(function, torch.randn(20, 30))

    assert floor.digits > 5
    with pytest.raises(AssertionError):
        floor.check(floor.output * 1.001)


@pytest.mark.parametrize("pick", [lambda x: x.median(0), lambda x: x.kthvalue(3), torch.mode])
def test_any_of_the_equal_values_may_be_picked(pick):
    x = torch.tensor([9, 4, 4, 4, 1])
    floor = noise(lambda x: (x.median(), pick(x).indices), x)

    for index in (1, 2, 3):
        assert is_cleared(compare(floor.output, (x[1], torch.tensor(index)), noise=floor))


@pytest.mark.parametrize(
    "result",
    [
        lambda x, n: (x.sum(), n),
        lambda x, n: [x.sum(), n / 7],
        lambda x, n: (8_700_123.5, 6_000_000 + n),
        lambda x, n: (x, (310_000.7, n / 1000)),
        lambda x, n: {"x": x, "mean": np.float32(n)},
    ],
)
def test_each_number_that_a_traced_function_returns_is_compared_by_itself(result):
    x = torch.randn(4)

    assert diff(trace(result, x, 3), trace(result, x, 4)).verdict == "not-rounding"
    assert diff(trace(result, x, 3), trace(result, x, 3)).verdict == "identical"


def as_pt(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    "write", [as_pt, lambda x: repr(x).encode(), lambda x: json.dumps(x).encode()]
)
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: {"totals": x, "step": 1}])
def test_a_count_beside_a_total_in_a_file_is_judged_as_an_integer(write, wrap):
    def compared(*counts):
        files = (open_bytes(write(wrap((7_654_321.5, n))), "file") for n in counts)
        return compare(*(each.for_comparing() for each in files))

    assert compared(8_000_001, 8_000_002).verdict == "not-rounding"
    assert compared(8_000_001, 8_000_001).verdict == "identical"


def test_counts_in_a_float64_array_do_not_get_the_room_of_float32():
    assert not is_cleared(compare(np.array([7e6 + 1, 900_011]), np.array([7e6 + 1, 900_012])))


@pytest.mark.parametrize("make", [list, np.array, torch.tensor])
def test_a_doubled_small_value_is_not_said_to_agree(make):
    found = compare(make([310_000.7, 0.013]), make([310_000.7, 0.026]))

    assert found.summary.startswith("Can't tell")
    assert "7 digits" not in found.summary


@pytest.mark.parametrize("change", [lambda x: 3 * x, lambda x: -x, lambda x: x.roll(1, 0)])
def test_a_large_scale_excuses_noise_but_no_pattern(change):
    x = torch.randn(24, 40)

    assert compare(x, change(x), scale=1e8).verdict == "not-rounding"
    assert is_cleared(compare(x, x + torch.randn(24, 40), scale=1e8))


@pytest.mark.parametrize(
    ("dtype", "factor"), [(torch.float32, 1e-7), (torch.float16, 1e-3), (torch.bfloat16, 0.1)]
)
@pytest.mark.parametrize("fault", [torch.neg, lambda x: x.flip(-1)])
def test_an_output_that_is_only_small_is_not_taken_for_zero(dtype, factor, fault):
    body = [each for _ in range(4) for each in (nn.Linear(48, 48), nn.GELU(), nn.LayerNorm(48))]
    head, x = nn.Linear(48, 8, bias=False), torch.randn(32, 48)
    right = nn.Sequential(*body, Apply(lambda _, x: x * factor), head)
    wrong = copy.deepcopy(right).to(dtype)
    wrong[12] = Apply(lambda _, x: fault(x) * factor)

    assert diff(trace(right, x), trace(wrong, x.to(dtype))).culprit == "12"


def test_the_fix_that_noise_offers_turns_off_the_global_tf32_flag():
    model, x = nn.Conv2d(3, 4, 3), torch.randn(1, 3, 6, 6)
    with preserved():
        torch.backends.fp32_precision = "tf32"
        (fix,) = (each for each in noise(model, x).answer() if isinstance(each, Code))
        exec(fix.text)

        assert noise(model, x).precision == "fp32"


class Forces(nn.Module):
    """The gradient of an energy, as a force field or a physics-informed network takes it."""

    def __init__(self):
        super().__init__()
        self.energy = nn.Sequential(nn.Linear(6, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, x):
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            return torch.autograd.grad(self.energy(x).sum(), x)[0]


@pytest.mark.parametrize("device", ["cpu", "h100"])
def test_a_model_that_takes_gradients_in_forward_is_diagnosed(device):
    report = diagnose(Forces(), torch.randn(10, 6), device=device)

    assert report.verdict in ("identical", "fp32-rounding")


def test_a_module_inside_vmap_counts_as_its_callers_code():
    layer, x = nn.Linear(6, 3), torch.randn(5, 6)
    a, b = (trace(lambda x, k: k * torch.vmap(layer)(x), x, k) for k in (1, 2))

    assert diff(a, b).culprit == ""
    assert diagnose(lambda x: torch.vmap(layer)(x), x, device="cpu").verdict == "identical"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [lambda: nn.Linear(16, 8), lambda: nn.LSTM(16, 8)])
def test_a_dynamically_quantised_model_is_diagnosed(make):
    model = nn.Sequential(nn.LayerNorm(16), make()).eval()
    model = torch.ao.quantization.quantize_dynamic(model, {nn.Linear, nn.LSTM})

    assert diagnose(model, torch.randn(4, 3, 16), device="cpu").verdict == "identical"


@pytest.mark.filterwarnings("ignore:ulpscope")
def test_a_function_may_reach_its_model_through_a_weak_proxy(alone):
    model = nn.BatchNorm1d(3)
    proxy = weakref.proxy(model)
    trace(lambda x: proxy(x), torch.randn(4, 3))

    assert model.num_batches_tracked == 0


@pytest.mark.parametrize("call", [noise, trace, lambda *call: diagnose(*call, device="h100")])
@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.numpy().fill(0),
        lambda weight: np.asarray(weight[3]).fill(0),
        lambda weight: weight.zero_().untyped_storage().resize_(0),
    ],
)
def test_a_large_tensor_that_is_changed_below_pytorchs_operations_is_put_back(call, write):
    weight = torch.randn(200, 200)
    found = weight.clone()

    def function(x):
        output = x @ weight
        write(weight)
        return output

    call(function, torch.randn(2, 200))

    assert torch.equal(weight, found)
    assert "numpy" not in vars(torch.Tensor)


def test_a_large_weight_that_the_emulator_only_reads_is_not_copied(monkeypatch):
    model, copied, copy_bytes = nn.Linear(200, 200), [], writes._bytes_of
    monkeypatch.setattr(writes, "_bytes_of", lambda x: copied.append(x.nbytes()) or copy_bytes(x))
    trace(model, torch.randn(2, 200), device="h100")

    assert max(copied) < model.weight.nbytes


class Editor(nn.Module):
    """Changes its own weight and buffer in each forward pass, and then uses them."""

    def __init__(self, edit):
        super().__init__()
        self.edit, self.linear, self.norm = edit, nn.Linear(8, 8), nn.BatchNorm1d(8)
        self.register_buffer("table", torch.ones(8, 8))
        self.alias, self.array = self.linear.weight.detach(), self.table.numpy()
        self.row = self.table[2]

    def forward(self, x):
        self.edit(self, x)
        return self.linear(x) @ self.table + self.norm.running_mean


EDITS = {
    "detached": lambda m, x: m.linear.weight.detach().mul_(2),
    "a row": lambda m, x: m.linear.weight[0].zero_(),
    "a view of a view": lambda m, x: m.linear.weight.T.reshape(2, 4, 8)[1].add_(x[0]),
    "a chunk": lambda m, x: m.table.chunk(2)[1].neg_(),
    "twice in a row": lambda m, x: m.linear.bias.data.mul_(3).add_(m.linear.bias),
    "a cast that is none": lambda m, x: m.table.float().contiguous().tril_(),
    "out": lambda m, x: torch.tanh(m.table, out=m.linear.weight.data),
    "a list": lambda m, x: torch._foreach_add_([m.linear.weight, m.table], 1),
    "inplace": lambda m, x: nn.functional.relu(m.linear.weight, inplace=True),
    "statistics": lambda m, x: m.norm.train()(x + 5),
    "numpy": lambda m, x: m.linear.weight.detach().numpy()[1].fill(3),
    "asarray": lambda m, x: np.asarray(m.table).fill(0.3),
    "an earlier alias": lambda m, x: m.alias.add_(1),
    "an earlier view": lambda m, x: m.row.mul_(5),
    "an earlier array": lambda m, x: m.array[3].fill(-2),
    "inference": torch.inference_mode()(lambda m, x: m.table[1:].mul_(4)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_weight_that_forward_edits_is_edited_in_float64_too(edit):
    report = diagnose(Editor(EDITS[edit]).eval(), torch.randn(12, 8), device="cpu")

    assert (report.verdict, report.culprit) == ("identical", None)
    assert report.cpu_error < 1e-6


@pytest.mark.parametrize("edit", ["an earlier alias", "an earlier array"])
def test_an_alias_that_converting_the_weights_breaks_is_no_fault(edit):
    reads_bits = Apply(lambda _, x: x + 0 * x.float().view(torch.int32))
    model = nn.Sequential(Editor(EDITS[edit]), reads_bits).eval()

    assert diagnose(model, torch.randn(12, 8), device="cpu").verdict == "identical"


@pytest.mark.parametrize("written", [0, 1], ids=["input", "weight"])
@pytest.mark.parametrize(
    "alias_of",
    [lambda x: x[:10], lambda x: x.numpy()[9::-1], lambda x: x.detach().view(100, 10)[0]],
    ids=["view", "array", "detached"],
)
def test_a_write_through_an_earlier_alias_reaches_the_float64_run(written, alias_of):
    x, weight = tensors = [torch.rand(1000) + 1 for _ in range(2)]
    alias = alias_of(tensors[written])

    def masked_sum(x):
        alias[:] = 0
        return (x * weight).sum()

    floor = noise(masked_sum, x)
    floor.check((x * weight)[10:].sum())
    assert compare(floor.output, (x * weight).sum(), noise=floor).verdict == "not-rounding"
    assert diagnose(masked_sum, x, device="cpu").verdict == "identical"


@pytest.mark.parametrize("is_used", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adam])
def test_a_step_with_a_grad_scaler_has_a_float64_form(kind, is_used):
    model, x, scaler = nn.Linear(8, 8), torch.randn(12, 8), torch.amp.GradScaler("cpu")
    optimizer = kind(model.parameters(), 0.1)

    @torch.enable_grad()
    def step(x):
        optimizer.zero_grad()
        scaler.scale(model(x).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        return model(x)

    if is_used:
        step(x)
    report = diagnose(step, x, device="cpu")

    assert report.verdict == "identical"
    assert 0 < report.cpu_error < 1e-5


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
        lambda f, x: torch.func.jvp(f, (x,), (x,))[1],
        lambda f, x: torch.vmap(torch.func.jacrev(f))(x),
        lambda f, x: torch.func.grad(lambda y: (y[:, :3] * f(x)).sum())(x),
    ],
)
def test_a_module_inside_func_grad_counts_as_its_callers_code(transform):
    inner, x = nn.Sequential(nn.Linear(6, 3), nn.Tanh()), torch.randn(5, 6)
    model = Apply(lambda m, x, k: k * transform(m.inner, x), inner=inner)
    a, b = (trace(model, x, k, backward=True) for k in (1, 2))

    assert diff(a, b).culprit == ""
    assert diagnose(model, x, 1, device="cpu").verdict == "identical"


@pytest.mark.parametrize("analysis", [trace, noise, diagnose])
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: parametrize.remove_parametrizations(layer, "weight"),
        lambda layer: parametrize.register_parametrization(layer, "bias", nn.Tanh()),
    ],
    ids=["removed", "added"],
)
def test_a_layers_parametrizations_are_put_back(analysis, change):
    layer, x = parametrizations.weight_norm(nn.Linear(8, 8)), torch.randn(4, 8)
    before = layer(x)

    def changing(x):
        change(layer)
        return layer(x)

    analysis(changing, x)

    assert torch.equal(layer(x), before)
    assert [*layer.parametrizations] == ["weight"]


@pytest.mark.parametrize("kind", [lambda f: f, staticmethod, classmethod, property])
def test_a_patched_method_is_put_back(kind):
    class Settings:
        factor = kind(lambda *_: 1)

    before = vars(Settings)["factor"]

    def patching(x):
        Settings.factor = kind(lambda *_: 2)
        return x * 2

    trace(patching, torch.ones(2))

    assert vars(Settings)["factor"] is before
