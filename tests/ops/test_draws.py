"""The emulated generator's state. test_rules.py holds its numbers against a real GPU's."""

import pytest
import torch
from torch import nn

import ulpscope
from ulpscope.arithmetic import philox
from ulpscope.traces.flags import Flags, applied


def drawn(function=lambda: torch.rand(5), gpu="h100"):
    with ulpscope.emulate(gpu) as log:
        return function(), log


def seed(number):
    """Inside a block, so that an earlier test's `fork_rng` casts no doubt on it."""
    drawn(lambda: torch.manual_seed(number))


def test_philox_gives_the_answer_that_its_authors_published():
    """The first test vector of Random123, for a counter and a key of zero."""
    assert philox.words(0, 0, 1, 1).ravel().tolist() == [
        0x6627E8D5,
        0xE169C58D,
        0xBC57AC4C,
        0x9B00DBD8,
    ]


def test_draws_go_on_from_block_to_block_until_the_next_seed():
    torch.manual_seed(3)
    together, _ = drawn(lambda: torch.cat([torch.rand(5), torch.rand(5)]))
    torch.manual_seed(3)
    first, on_cpu, second = drawn()[0], torch.rand(5), drawn()[0]

    assert torch.equal(torch.cat([first, second]), together)
    assert not torch.equal(first, second)
    assert torch.equal(on_cpu, torch.rand(5, generator=torch.Generator().manual_seed(3)))


@pytest.mark.parametrize(
    "draw",
    [
        lambda generator: torch.randn(50, generator=generator),
        lambda generator: torch.randint(9, (50,), generator=generator),
        lambda generator: torch.full((50,), 0.5).bernoulli(generator=generator),
        lambda generator: torch.ones(50).multinomial(9, generator=generator),
    ],
)
def test_a_generator_that_is_passed_stays_the_cpus(draw):
    seed(0)
    found, log = drawn(lambda: draw(torch.Generator().manual_seed(1)))
    assert torch.equal(found, draw(torch.Generator().manual_seed(1)))
    assert not log.exact
    assert drawn()[1].exact


@pytest.mark.parametrize(
    "unknown",
    [
        lambda: torch.randperm(5),
        lambda: torch.rand(5, dtype=torch.float64),
        lambda: nn.functional.scaled_dot_product_attention(
            *torch.ones(3, 1, 1, 4, 8), dropout_p=0.5
        ),
        lambda: nn.GRU(2, 2, 2, dropout=0.5)(torch.ones(3, 2)),
    ],
)
def test_after_a_draw_that_is_not_emulated_none_is_exact_until_the_next_seed(unknown):
    assert not drawn(unknown)[1].exact
    assert not drawn()[1].exact
    seed(0)
    assert drawn()[1].exact


@pytest.mark.parametrize(
    ("size", "is_deterministic", "is_exact"),
    [(1920, False, True), (1921, False, False), (9, True, False)],
)
def test_picks_from_one_row_are_exact_only_where_its_scan_was_checked(
    size, is_deterministic, is_exact
):
    seed(0)
    with applied(Flags(deterministic=is_deterministic)):
        assert drawn(lambda: torch.ones(size).multinomial(2, True))[1].exact is is_exact


@pytest.mark.parametrize("replacement", [False, True])
def test_sampling_is_not_called_exact_for_a_gpu_that_was_never_tried(replacement):
    assert not drawn(lambda: torch.ones(2, 4).multinomial(2, replacement), "a100")[1].exact


def test_a_tie_between_the_two_zeros_is_not_called_exact():
    seed(0)
    assert not drawn(lambda: torch.tensor([1, -0.0, 0]).multinomial(2))[1].exact


class Sampler(nn.Linear):
    def forward(self, x):
        chances = super().forward(x).softmax(1)
        return chances.gather(1, chances.multinomial(3, True))


@pytest.mark.gpu
@pytest.mark.usefixtures("known_gpu")
def test_a_model_that_samples_is_recorded_exactly(tmp_path):
    assert ulpscope.record(Sampler(16, 50), torch.randn(8, 16), path=tmp_path / "plans.json").exact


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shape", [(1,), (301,), (3, 1300)])
def test_an_option_with_no_weight_is_never_picked(shape, dtype):
    weights = torch.ones(shape, dtype=dtype)
    weights[..., 1::2] = 0
    seed(0)
    picked, _ = drawn(lambda: weights.requires_grad_().multinomial(5000, True))
    assert picked.shape == (*shape[:-1], 5000)
    assert weights.gather(-1, picked).all()


def test_a_diagnosis_leaves_the_emulated_generator_where_it_was():
    seed(0)
    wanted, _ = drawn()
    seed(0)
    ulpscope.diagnose(nn.Dropout(), torch.ones(2, 9), device="h100")
    assert torch.equal(drawn()[0], wanted)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: torch.empty(3).uniform_(1, 0),
        lambda: torch.empty(3).normal_(0, -1),
        lambda: torch.empty(3, dtype=torch.long).normal_(),
        lambda: torch.randint(5, 5, (3,)),
        lambda: torch.randint(999, (3,), dtype=torch.int8),
        lambda: torch.full((3,), 2.0).bernoulli(),
        lambda: torch.zeros(3).multinomial(1),
        lambda: torch.ones(3).multinomial(4),
        lambda: torch.dropout(torch.ones(3), 1.5, True),
        lambda: torch.ones(1).expand(3).normal_(),
    ],
)
def test_a_mistake_raises_as_it_does_without_emulation(mistake):
    with pytest.raises(RuntimeError):
        mistake()
    with pytest.raises(RuntimeError):
        drawn(mistake)
