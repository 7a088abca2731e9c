"""A draw is called exact only if a real GPU's generator would be in the same state."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import ulpscope
from ulpscope import torch_internals
from ulpscope.arithmetic import philox
from ulpscope.traces import randomness


def nth_draw(seed, number):
    """What a GPU's `rand(1)` gives, by Philox alone."""
    return philox.uniform(philox.words(seed, number, 1, 1))[0, 0, 0].item()


def draw():
    with ulpscope.emulate("h100") as log:
        return torch.rand(1).item(), log.exact


# With no GPU, older releases leave no sign of whether `fork_rng` was used outside a block.
TRUSTS_OUTER_SEEDS = torch.__version__ >= "2.13" or torch.cuda.is_available()


def seed_in_a_block(seed):
    with ulpscope.emulate("h100"):
        torch.manual_seed(seed)


class CudaGenerator:
    """Stands in for the generator of an initialised GPU."""

    seed = offset = 0

    def manual_seed(self, seed):
        self.seed, self.offset = seed % 2**64, 0

    def initial_seed(self):
        return self.seed

    def get_offset(self):
        return self.offset

    def set_offset(self, offset):
        assert offset % 4 == 0
        self.offset = offset


@pytest.fixture(params=["as it is", "mock GPU", pytest.param("real GPU", marks=pytest.mark.gpu)])
def any_machine(request, monkeypatch):
    if request.param == "real GPU":
        torch.cuda.init()
    if request.param == "mock GPU":
        generator = CudaGenerator()
        monkeypatch.setattr(torch_internals, "is_cuda_initialised", lambda: True)
        monkeypatch.setattr(torch.cuda, "default_generators", [generator])
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "manual_seed", generator.manual_seed)
        monkeypatch.setattr(torch.cuda, "manual_seed_all", generator.manual_seed)


on_any_machine = pytest.mark.usefixtures("any_machine")
in_or_out_of_a_block = pytest.mark.parametrize("block", [nullcontext, ulpscope.emulate])


@on_any_machine
@in_or_out_of_a_block
@pytest.mark.parametrize("name", ["manual_seed", "manual_seed_all"])
def test_the_last_cuda_seed_counts_even_if_it_repeats(name, block):
    if block is nullcontext and not TRUSTS_OUTER_SEEDS:
        pytest.skip("this PyTorch can't show that a seed outside a block was not undone")
    seed_in_a_block(0)
    with block():
        for seed in (11, 11, -2):
            torch.manual_seed(5)
            getattr(torch.cuda, name)(seed)
            assert [draw(), draw()] == [(nth_draw(seed % 2**64, n), True) for n in (0, 1)]
        torch.manual_seed(5)
        assert draw() == (nth_draw(5, 0), True)


@on_any_machine
@pytest.mark.parametrize("copied", [torch.clone, lambda state: state])
def test_restoring_the_cpus_state_leaves_the_gpus_alone(copied):
    seed_in_a_block(8)
    state = copied(torch.get_rng_state())
    draw()
    torch.set_rng_state(state)
    assert draw() == (nth_draw(8, 1), True)


def restoring(copied):
    state = copied(torch.get_rng_state())
    draw()
    torch.set_rng_state(state)


def forking(work, **devices):
    with torch.random.fork_rng(**devices):
        work()


def seed_and_idle():
    torch.manual_seed(1)
    with ulpscope.emulate("h100"):
        pass


def diagnose():
    with randomness.preserved(torch.device("cpu")):
        draw()


def draw_in_a_thread():
    with ulpscope.emulate("h100"), ThreadPoolExecutor(1) as pool:
        pool.submit(torch.rand, 1).result()


# Each with the number of the draw that comes next on a real GPU.
REWINDS = {
    "a saved state": (lambda: restoring(lambda state: state), 1),
    "a cloned state": (lambda: restoring(torch.clone), 1),
    "a fork of the CPU": (lambda: forking(draw, devices=[]), 1),
    "a fork of both": (lambda: forking(draw), 0),
    "a seed in a fork": (lambda: forking(lambda: torch.manual_seed(1)), 0),
    "a seed and a draw in a fork": (lambda: forking(lambda: (torch.manual_seed(1), draw())), 0),
    "the same seed in a fork": (lambda: (draw(), forking(lambda: torch.manual_seed(6))), 1),
    "a CUDA seed in a fork": (lambda: forking(lambda: torch.cuda.manual_seed_all(2)), 0),
    "a seed and an idle block in a fork": (lambda: forking(seed_and_idle), 0),
    "a block's seed in a fork": (lambda: forking(lambda: seed_in_a_block(4)), 0),
    "a fork, then our own call": (lambda: (forking(lambda: torch.manual_seed(3)), diagnose()), 0),
    "a draw in a thread": (draw_in_a_thread, 1),
}


@in_or_out_of_a_block
@pytest.mark.parametrize("name", REWINDS)
def test_after_a_rewind_a_draw_is_the_gpus_or_is_not_exact(name, block):
    rewind, number = REWINDS[name]
    seed_in_a_block(6)
    with block():
        rewind()
    value, is_exact = draw()
    assert value == nth_draw(6, number) or not is_exact
    torch.manual_seed(6)
    assert draw() == (nth_draw(6, 0), TRUSTS_OUTER_SEEDS)


@pytest.mark.parametrize("block", [ulpscope.emulate, ulpscope.virtual_gpu])
def test_after_a_fork_outside_only_a_seed_inside_makes_a_draw_exact(block):
    """On a GPU, the fork would put back the seed 2, of which no sign is left here."""
    torch.manual_seed(1)
    torch.cuda.manual_seed_all(2)
    forking(lambda: torch.manual_seed(1))
    device = "cpu" if block is ulpscope.emulate else "cuda"
    with block() as log:
        value = torch.rand(1, device=device).item()
    assert value == nth_draw(2, 0) or not log.exact
    forking(lambda: None)
    with block() as log:
        torch.manual_seed(1)
        assert torch.rand(1, device=device).item() == nth_draw(1, 0)
    assert log.exact


@in_or_out_of_a_block
def test_a_fork_with_no_gpu_draw_in_it_costs_no_exactness(block):
    seed_in_a_block(6)
    draw()
    with block():
        forking(lambda: torch.rand(3, generator=torch.Generator()), devices=[])
    assert draw() == (nth_draw(6, 1), True)


@on_any_machine
def test_our_own_calls_put_the_generator_back():
    seed_in_a_block(4)
    draw()
    with randomness.preserved(torch.device("cpu")):
        torch.manual_seed(9)
        with ulpscope.emulate("h100"):
            torch.randperm(3)
    assert draw() == (nth_draw(4, 1), True)


def in_fresh_process(script):
    start = (
        "import torch, ulpscope\n"
        "def draw():\n"
        "    with ulpscope.emulate('h100') as log:\n"
        "        return torch.rand(1).item(), log.exact\n"
    )
    ran = subprocess.run([sys.executable, "-c", start + script], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr


def test_only_a_cuda_seed_makes_a_new_processs_draws_exact():
    in_fresh_process(f"""
torch.default_generator.manual_seed(3)
assert not draw()[1]
torch.cuda.manual_seed_all(7)
assert draw() == ({nth_draw(7, 0)}, {TRUSTS_OUTER_SEEDS})
for change in (torch.cuda.seed, lambda: torch.cuda.set_rng_state(torch.zeros(16).byte())):
    change()
    assert not draw()[1] and not draw()[1]
    torch.manual_seed(7)
    assert draw() == ({nth_draw(7, 0)}, {TRUSTS_OUTER_SEEDS})
""")


@pytest.mark.gpu
def test_emulated_and_real_draws_share_one_stream_as_cuda_starts():
    in_fresh_process(f"""
torch.manual_seed(7)
assert draw() == ({nth_draw(7, 0)}, True) and not torch.cuda.is_initialized()
assert torch.rand(1, device="cuda").item() == {nth_draw(7, 1)}
with torch.random.fork_rng():
    assert draw() == ({nth_draw(7, 2)}, True)
state = torch.cuda.get_rng_state().clone()
assert draw() == ({nth_draw(7, 2)}, True)
torch.cuda.set_rng_state(state)
assert draw() == ({nth_draw(7, 2)}, True)
""")


@on_any_machine
@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("forward", [nullcontext, ulpscope.emulate])
@pytest.mark.parametrize("backward", [nullcontext, ulpscope.emulate])
def test_a_checkpoint_gives_the_gradient_of_its_own_mask(forward, backward, is_reentrant):
    x = torch.ones(2, 200, requires_grad=True)
    seed_in_a_block(2)
    with forward():
        y = [checkpoint(lambda x: nn.Dropout()(x) * x, x, use_reentrant=is_reentrant) for _ in "ab"]
    with backward() as log:
        (y[0] + 4 * y[1]).sum().backward()
        assert not (log and log.is_paused)
    assert torch.equal(x.grad, 2 * (y[0] + 4 * y[1]))
    if log:
        assert log.exact == (forward is ulpscope.emulate)
    assert draw() == (nth_draw(2, 2 if forward is ulpscope.emulate else 0), True)


@pytest.mark.filterwarnings("ignore:.*Disabling")
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_after_the_block_keeps_cudas_autocast_and_attention(is_reentrant):
    def layer(x):
        x = functional.dropout(x @ x.mT, 0.3).softmax(-1)
        return functional.scaled_dot_product_attention(x, x, x)

    def gradient(run):
        x = torch.linspace(-1, 1, 128).view(1, 2, 8, 8).requires_grad_()
        torch.manual_seed(1)
        with ulpscope.emulate("h100"), torch.autocast("cuda"):
            loss = run(x).square().sum()
        loss.backward()
        return x.grad

    found = gradient(lambda x: checkpoint(layer, x, use_reentrant=is_reentrant))
    assert torch.equal(found, gradient(layer))
