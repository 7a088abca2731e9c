"""Each covered operation gives PyTorch's answer, with bits that the batch can't change."""

import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from ulpscope import InputError, emulate
from ulpscope.invariance import batch_invariant, sums, tiles
from ulpscope.torch_internals import active_modes

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def draw(*shape, like=None):
    values = torch.from_numpy(np.random.default_rng(shape).standard_normal(shape, np.float32))
    return values if like is None else values.to(like)


def encoder(x):
    torch.manual_seed(0)
    return nn.TransformerEncoderLayer(70, 2, 33, activation="gelu", batch_first=True).eval().to(x)


def with_weights(function, *shapes):
    return lambda x: lambda y: function(y, *(draw(*shape, like=x) for shape in shapes))


def plain(function):
    return lambda _: function


# Each makes a function of a batch of 6×70 samples.
CASES = {
    "linear": with_weights(functional.linear, (300, 70), (300,)),
    "linear of a slice": with_weights(
        lambda x, *w: functional.linear(x[:, -1:], *w), (9, 70), (9,)
    ),
    "batch in the columns": with_weights(lambda x, w: (w @ x[:, 0].T).T, (9, 70)),
    "matrix on the left": with_weights(lambda x, w: w @ x, (9, 6)),
    "vector on the left": with_weights(lambda x, w: w @ x, (6,)),
    "vector on the right": with_weights(lambda x, w: x @ w, (70,)),
    "einsum": with_weights(lambda x, w: torch.einsum("btc,oc->bto", x, w), (9, 70)),
    "scaled addmm": with_weights(
        lambda x, w, b: torch.addmm(b, x[:, 0], w, beta=0.5, alpha=3), (70, 9), (1, 9)
    ),
    "a bias for each token": with_weights(functional.linear, (9, 70), (6, 9)),
    "one bias, batch in the columns": with_weights(
        lambda x, w, b: torch.addmm(b, w, x[:, 0].T).T, (9, 70), (1,)
    ),
    "scaled subtraction from a number": plain(lambda x: torch.rsub(x, 0.37, alpha=0.3)),
    "baddbmm": plain(lambda x: torch.baddbmm(x[..., :6], x, x.mT, alpha=0.25)),
    "conv1d": with_weights(functional.conv1d, (4, 6, 3), (4,)),
    "conv2d, channels last": with_weights(
        lambda x, w: functional.conv2d(x.view(-1, 6, 7, 10).permute(0, 3, 1, 2), w), (4, 10, 3, 3)
    ),
    "sum": plain(lambda x: x.sum(1)),
    "mean": plain(lambda x: x.mean((-1, 1), keepdim=True)),
    "variance": plain(lambda x: x.var(-1, unbiased=False) + x.std(-1) + torch.var_mean(x, 2)[1]),
    "normalize": plain(lambda x: functional.normalize(x, dim=-1) + functional.normalize(x, 1)),
    "softmax": plain(lambda x: x.softmax(1) + x.log_softmax(-1) + x.logsumexp(2, True)),
    "norms": plain(lambda x: functional.rms_norm(functional.layer_norm(x, [70]), [70])),
    "group norm": plain(lambda x: functional.group_norm(x, 3)),
    "batch norm": with_weights(
        lambda x, w: functional.batch_norm(x, w, w.abs(), w.flip(0), w), (6,)
    ),
    "pooling": plain(lambda x: functional.adaptive_avg_pool1d(functional.avg_pool1d(x, 3), 4)),
    "activations": plain(
        lambda x: functional.mish(functional.gelu(x.mT).sigmoid().add(x.mT, alpha=3))
    ),
    "in place": plain(lambda x: functional.elu(functional.silu(x.clone(), True), inplace=True)),
    "attention": plain(lambda x: functional.scaled_dot_product_attention(x, x, x, is_causal=True)),
    "encoder layer": encoder,
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_sample_alone_equals_that_sample_in_a_batch(name, device, mode):
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        batch = draw(19, 6, 70).to(device, dtype)
        function = CASES[name](batch)
        with mode(), batch_invariant(tile_rows=16) as log:
            together = function(batch)
            for position in (0, 7, 18):
                assert torch.equal(function(batch[position, None])[0], together[position])
        assert log.unvouched == []
    torch.testing.assert_close(together, function(batch))


@given(count=st.integers(1, 300), left=st.integers(0, 300), right=st.integers(0, 300))
def test_zeros_at_either_end_change_no_bit_of_a_sum(count, left, right):
    terms = draw(5, count) ** 5
    assert torch.equal(
        sums.total(functional.pad(terms, (left, right)), [1]), sums.total(terms, [1])
    )


def test_terms_are_joined_by_halves():
    a, b, c, d, e = terms = draw(5, 100) ** 5
    assert torch.equal(sums.total(terms, [0]), ((a + e) + c) + (b + d))


def test_a_kernel_that_favours_some_rows_gets_one_row_at_a_time(monkeypatch):
    def uneven(left, right, bias):
        terms = left[:, None] * right.T
        terms[1::2] = terms[1::2].roll(5, -1)
        return sums.total(terms, [-1])

    monkeypatch.setattr(tiles, "_multiply", uneven)
    output = tiles.product(draw(1, 53).repeat(7, 1), nn.Parameter(draw(53, 31)), None, 4)
    tiles._try_kernel.cache_clear()
    assert (output == output[0]).all()
    assert len(uneven(draw(1, 53).repeat(4, 1), draw(53, 31), None).unique(dim=0)) == 2


def test_gradients_are_pytorchs():
    x = draw(3, 6, 70).double().requires_grad_()
    model = encoder(x)
    with batch_invariant():
        loss = (model(x) * draw(70)).sum()
    wanted = torch.autograd.grad((model(x) * draw(70)).sum(), [x, *model.parameters()])
    torch.testing.assert_close(torch.autograd.grad(loss, [x, *model.parameters()]), wanted)


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_keeps_its_dtypes(device):
    x = draw(5, 6, 70).to(device)
    model = encoder(x).self_attn
    with torch.autocast(device, torch.bfloat16), batch_invariant():
        alone, together = (model(y, y, y, need_weights=False)[0] for y in (x[3:4], x))
    assert together.dtype == torch.bfloat16
    assert torch.equal(alone[0], together[3])


def test_what_it_cannot_vouch_for_is_named():
    x = draw(4, 6, 70)
    with pytest.warns(RuntimeWarning, match="can't vouch for cumsum, native_batch_norm, bernoulli"):  # noqa: PT031, SIM117
        with batch_invariant() as outer, batch_invariant(tile_rows=2) as inner:
            assert torch.equal(x.cumsum(1)[:, 0], x[:, 0])
            functional.batch_norm(x, None, None, training=True)
            functional.dropout(x)
            torch.arange(9).cumsum(0).sum()
    assert outer.unvouched == inner.unvouched == ["cumsum", "native_batch_norm", "bernoulli"]


def test_an_error_is_pytorchs_own_and_leaves_nothing_behind():
    x = draw(40, 300)
    before = x.sum(1)
    with emulate():
        emulating = active_modes()
    with pytest.raises(RuntimeError, match="cannot be multiplied"), emulate(), batch_invariant():
        x @ x
    assert active_modes() == (0, 0)
    with emulate():
        assert active_modes() == emulating
    assert torch.equal(x.sum(1), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_it_nests_with_emulate_in_either_order(dtype):
    x = draw(5, 6, 70).to(dtype)
    model = encoder(x)
    with torch.no_grad():
        with emulate() as inside, batch_invariant(tile_rows=8):
            together = model(x)
        with batch_invariant(tile_rows=8) as log, emulate() as around:
            assert torch.equal(model(x), together)
            assert torch.equal(model(x[3:4])[0], together[3])
    assert log.unvouched == []
    for trace in (inside, around):
        calls = [str(event.call) for event in trace.calls if event.name in ("mm", "addmm")]
        assert calls
        assert all(call.startswith("linear of 8×") for call in calls)


def test_empty_tensors_and_single_numbers_pass():
    with batch_invariant() as log:
        assert functional.linear(torch.ones(0, 3), torch.ones(2, 3)).softmax(1).shape == (0, 2)
        assert torch.tensor(0.0).exp().sum().softmax(0).item() == 1
        assert (torch.ones(3) @ torch.ones(3)).shape == ()
    assert log.unvouched == []


def test_other_threads_are_left_alone():
    seen = []
    with batch_invariant():
        thread = threading.Thread(target=lambda: seen.append(active_modes()))
        thread.start()
        thread.join()
    assert seen == [(0, 0)]


@pytest.mark.parametrize("rows", [0, 5000, 8.0, True, "8"])
def test_a_bad_tile_is_refused(rows):
    with pytest.raises(InputError, match="tile_rows"), batch_invariant(tile_rows=rows):
        pass
