"""Each output is judged by its own floor, and a verdict is sure only of what that floor covers."""

import copy
import random
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import ulpscope
from ulpscope import compare, noise
from ulpscope.fixes import TF32_OFF
from ulpscope.traces.flags import ALL_TF32, NO_TF32, applied, cpu_precisions_applied


def judged(function, *inputs, actual, **options):
    floor = noise(function, *inputs, **options)
    return compare(floor.output, actual, noise=floor)


def gradient_through(activation):
    def gradient(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(activation(x * 1.3).square().sum(), x)[0]

    return gradient


def recurrent(x):
    weights = [torch.full((12, 12), 0.03, requires_grad=True)] * 2
    return torch.rnn_tanh(x[None], x[None], weights, False, 1, 0.0, False, False, False)[0]


OUTPUTS = {
    "product": lambda x: x @ x.T,
    "conv": lambda x: functional.conv1d(x[None], x[None, :, :3]),
    "recurrent": recurrent,
    "half": lambda x: (x.bfloat16() * 1.3).float(),
    "smooth gradient": gradient_through(torch.tanh),
    "jumping gradient": gradient_through(torch.relu),
    "total": lambda x: (x * 1.3).exp().sum() * 1e5,
    "number": lambda x: x.sigmoid().mean().item(),
    "half number": lambda x: x.bfloat16().exp().mean().item(),
    "count": lambda x: (x > 0.2).sum(),
    "draw": lambda x: x + torch.randn(12, generator=torch.Generator().manual_seed(0)),
    "numpy": lambda x: torch.from_numpy(np.exp(x.numpy())),
    "chaos": lambda x: (x * 1.1e9).sin(),
}


@pytest.mark.parametrize("name", OUTPUTS)
def test_adding_an_unrelated_output_never_changes_the_verdict_on_the_others(name):
    draw, x, function = random.Random(name), torch.randn(10, 12), OUTPUTS[name]
    alone = noise(lambda x: (function(x),), x)
    unrelated = [OUTPUTS[each] for each in draw.sample(sorted(OUTPUTS), 8)]
    at = draw.randrange(len(unrelated) + 1)
    unrelated.insert(at, function)
    beside = noise(lambda x: tuple(each(x) for each in unrelated), x)

    assert beside.tensors[at].floor == alone.tensors[0].floor
    for error in (0, 3e-7, 1e-5, 1e-3, 0.3):
        own = alone.output[0]
        actual = own + bool(error) if name == "count" else own * (1 + error)
        others = (*beside.output[:at], actual, *beside.output[at + 1 :])
        for options in ({}, {}), ({"noise": alone}, {"noise": beside}):
            first = compare(alone.output, (actual,), **options[0]).parts["0"]
            second = compare(beside.output, others, **options[1]).parts[str(at)]
            assert (first.verdict, first.certain, first.cause, first.atol) == (
                (second.verdict, second.certain, second.cause, second.atol)
            )


@pytest.mark.parametrize("pack", [tuple, list, lambda values: [x.item() for x in values]])
def test_a_small_metric_gets_no_room_from_a_large_one(pack):
    def metrics(x):
        return pack([x.square().sum() * 1e4, (x > 2).float().mean()])

    floor = noise(metrics, torch.randn(300, 100))

    floor.check(floor.output)
    with pytest.raises(AssertionError, match=r"^Not rounding"):
        floor.check((floor.output[0], floor.output[1] * 1.5))


def test_a_runs_losses_may_come_as_a_tuple_or_a_tensor():
    floor = noise(lambda x: [x.mul(step).exp().mean().item() for step in range(9)], torch.rand(9))

    floor.check(tuple(floor.output))
    floor.check(torch.tensor(floor.output))


@pytest.mark.parametrize(("dtype", "name"), [(torch.bfloat16, "BF16"), (torch.float16, "FP16")])
def test_a_result_that_went_through_half_precision_fails_a_float32_floor(dtype, name):
    floor = noise(lambda x: x.softmax(-1), torch.randn(12, 30))

    for actual in (floor.output, floor.output * 1.3):
        for each in (actual.to(dtype), actual.to(dtype).float()):
            with pytest.raises(AssertionError, match=f"^Not rounding.*B went through {name}"):
                floor.check(each)


def test_a_function_that_casts_its_own_result_keeps_that_formats_room():
    x = torch.randn(200, 300)
    floor = noise(lambda x: x.exp().half().float(), x)

    floor.check((x.exp() * (1 + 2e-7)).half())


def test_a_pass_that_only_tf32_explains_says_so_unless_a_gpu_is_in_play():
    conv, x = nn.Conv2d(8, 8, 3), torch.randn(2, 8, 12, 12)
    floor = noise(conv, x)
    with pytest.warns(RuntimeWarning, match="Only TF32"):
        floor.check(conv(x * 1.0001))

    with warnings.catch_warnings(action="error"):
        floor.check(copy.deepcopy(conv).double()(x.double()))
        noise(conv, x, precision="tf32").check(conv(x * 1.0001))
        with ulpscope.emulate("h100"):
            floor.check(conv(x * 1.0001))


def one_by_one(x):
    return np.cumsum(x.numpy(), 0)[-1]


def test_a_long_sum_in_plain_order_is_no_sure_fault_and_the_nearer_side_is_named():
    x = torch.full((60_000, 3), 0.1) + torch.rand(3)
    found = judged(lambda x: x.sum(0), x, actual=one_by_one(x))

    assert (found.certain, found.closer) == (False, "a")
    assert "60,000 terms" in found.summary
    assert judged(lambda x: x.sum(0), x, actual=x.sum(0) * 1.05).headline.startswith("Not round")


def in_a_thread(function):
    def run(x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function, x).result()

    return run


def test_work_that_the_floor_never_saw_is_judged_by_float64():
    def spread(x):
        return x.square().sum(1) - x.sum(1) ** 2 / x.shape[1]

    x = torch.randn(40, 48) + 50
    floor = noise(lambda x: in_a_thread(spread)(x) * 0.3, x)
    exact, reordered, wrong = (
        compare(floor.output, actual * 0.3, noise=floor)
        for actual in (spread(x.double()), spread(x.flip(1)), spread(x) * 1.1)
    )

    assert (exact.verdict, exact.certain, exact.closer) == ("fp32-rounding", True, "b")
    assert (reordered.verdict, reordered.certain) == ("fp32-rounding", False)
    assert (wrong.verdict, wrong.certain) == ("not-rounding", False)
    assert floor.undisturbed == ("work in another thread",)


def test_unseen_work_with_no_float64_form_is_no_sure_fault():
    weight, x = torch.randn(30, 30), torch.randn(8, 30)

    def only_in_float32(x):
        assert x.dtype == torch.float32
        return x @ weight

    assert not judged(in_a_thread(only_in_float32), x, actual=x @ weight + 0.01).certain


def test_work_in_numpy_is_no_sure_fault_but_a_result_that_is_only_handed_to_it_is():
    x = torch.randn(50)

    assert not judged(lambda x: np.exp(x.numpy()), x, actual=x.exp() * 1.1).certain
    assert judged(lambda x: x.exp().numpy(), x, actual=x.exp() * 1.1).certain


def test_a_conv_that_is_zero_throughout_may_have_an_ffts_error():
    x, weight = torch.rand(16, 1, 96), torch.rand(1, 1, 96)
    x[..., 40:] = weight[..., :40] = 0
    by_fft = torch.fft.irfft(torch.fft.rfft(x) * torch.fft.rfft(weight).conj())[..., :1]
    floor = noise(functional.conv1d, x, weight)

    assert "discrete" not in floor.summary
    assert by_fft.any()
    assert not compare(floor.output, by_fft, noise=floor).certain


@pytest.mark.filterwarnings("ignore:Nothing can be tested")
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_equal_values_may_be_sorted_in_any_order(dtype):
    floor = noise(torch.sort, torch.tensor([5, 9, 5, 1, 5, 7], dtype=dtype))
    values = floor.output.values

    floor.check({"values": values, "indices": torch.tensor([3, 2, 4, 0, 5, 1])})
    with pytest.raises(AssertionError):
        floor.check({"values": values, "indices": torch.tensor([3, 0, 2, 4, 1, 5])})


def test_sides_that_differ_only_where_nothing_can_be_tested_are_not_called_identical():
    x = torch.tensor([4, 4, 1])
    found = judged(lambda x: tuple(x.topk(2)), x, actual=(x[:2], x.topk(2).indices.flip(0)))

    assert (found.verdict, found.certain) == ("fp32-rounding", True)


@pytest.mark.parametrize("terms", [8, 100, 8000])
def test_a_gap_of_tf32s_size_fails_with_its_flag_and_its_fix(terms):
    a, b = torch.randn(20, terms), torch.randn(terms, 24)
    floor = noise(torch.mm, a, b)

    with pytest.raises(AssertionError, match=r"^Can't tell.*cuda\.matmul\.allow_tf32") as caught:
        floor.check(ulpscope.mma(a, b, gpu="h100", format="tf32"))
    assert TF32_OFF in str(caught.value)
    for actual in (a.bfloat16().float() @ b * 1.01, a @ b + 0.3 * torch.randn(20, 24) * terms**0.5):
        assert "TF32" not in str(compare(floor.output, actual, noise=floor))


def test_tf32_is_not_blamed_where_nothing_can_use_it():
    x = torch.randn(20, 24)
    found = judged(torch.exp, x, actual=x.exp() * (1 + 3e-4 * torch.randn(20, 24)))

    assert (found.verdict, found.certain) == ("not-rounding", True)
    assert "TF32" not in str(found)


@pytest.mark.parametrize(
    "function",
    [
        torch.bernoulli,
        functional.dropout,
        lambda x: x.multinomial(3),
        lambda x: x.clone().normal_(),
    ],
)
def test_other_draws_are_named_as_the_cause(function):
    x = torch.rand(30, 20)
    function(x)
    floor = noise(function, x)
    torch.manual_seed(1)
    found = compare(floor.output, function(x), noise=floor)

    assert (found.verdict, found.cause) == ("not-rounding", "random-numbers")


def test_flags_count_when_an_operation_runs_even_if_the_function_sets_them():
    def product(x):
        with applied(ALL_TF32):
            fast = x @ x.T
        return fast, x @ x.T

    with applied(NO_TF32):
        fast, exact = noise(product, torch.randn(20, 64)).tensors

    assert fast.floor > 100 * exact.floor


@pytest.mark.parametrize(
    ("operation", "layer"), [("matmul", nn.Linear(32, 32)), ("conv", nn.Conv1d(32, 32, 1))]
)
def test_the_floor_allows_for_bf16_where_the_cpus_setting_does(operation, layer):
    x = torch.randn(32, 32)
    with cpu_precisions_applied({operation: "bf16"}):
        floor = noise(layer, x)

    assert floor.precision == "bf16"
    floor.check(copy.deepcopy(layer).bfloat16()(x.bfloat16()).float())


def test_affine_grid_has_a_matmul_that_may_use_tf32():
    def grid(theta):
        return functional.affine_grid(theta, (1, 1, 14, 22), align_corners=False)

    identity = torch.eye(2, 3)[None]
    with applied(ALL_TF32):
        floor = noise(grid, identity)

    assert (floor.precision, noise(grid, identity).precision) == ("tf32", "fp32")
    floor.check(grid(identity).half())  # FP16 has as many digits as TF32


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_cudnn_runs_a_recurrent_layer_in_fp16_under_autocast(kind):
    def cast(model, x):
        with torch.autocast("cuda"):
            return model(x)[0]

    model, x = kind(16, 16), torch.randn(6, 4, 16)
    with applied(NO_TF32):
        floor = noise(cast, model, x)

    floor.check(copy.deepcopy(model).half()(x.half())[0])


def test_a_floor_prints_briefly_however_many_tensors_it_has():
    floor = noise(lambda x: {str(at): x.exp() + at for at in range(30)}, torch.randn(20))

    assert len(str(floor).splitlines()) <= 3
    assert "'29'" in floor.as_page().replace("&#x27;", "'")


def written_into_a_tensor(values):
    tensor = torch.zeros(len(values))
    for at, value in enumerate(values):
        tensor[at] = value
    return tensor


PACKS = {
    "stack": torch.stack,
    "written": written_into_a_tensor,
    "array": lambda values: np.array([x.item() for x in values]),
    "table": lambda values: torch.stack(values).view(-1, 2),
    "list": lambda values: [x.item() for x in values],
}


@pytest.mark.parametrize("pack", PACKS)
@pytest.mark.parametrize("count", [1, 6])
@pytest.mark.parametrize(
    "metric", [lambda x: (x > 1).float().mean(), lambda x: (x > 1).sum() * 1.0]
)
def test_a_small_value_gets_no_room_from_large_ones_in_the_same_tensor(pack, count, metric):
    def metrics(x, error=1.0):
        pairs = [(row.square().sum() * 1e6, metric(row)) for row in x]
        pairs[-1] = pairs[-1][0], pairs[-1][1] * error
        return PACKS[pack]([value for pair in pairs for value in pair])

    x = torch.randn(count, 3000)
    floor = noise(metrics, x)

    floor.check(metrics(x.flip(1)))
    with pytest.raises(AssertionError):
        floor.check(metrics(x, 1.003))
