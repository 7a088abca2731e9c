"""Small CUDA programs. Each runs on a virtual GPU, and on a real one if there is one."""

import copy
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import rnn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

import ulpscope
from tests.tiny_language_model import save_tiny_model
from ulpscope.arithmetic import philox

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")


@pytest.fixture(params=["virtual", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    with ulpscope.virtual_gpu() if request.param == "virtual" else nullcontext():
        yield


on_a_gpu = pytest.mark.usefixtures("gpu")


def nth_draw(seed, number):
    """What a GPU's `rand(1)` gives, by Philox alone."""
    return philox.uniform(philox.words(seed, number, 1, 1))[0, 0, 0].item()


def draw(**options):
    return torch.rand(1, device="cuda", **options).item()


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), **options)


def made_by_default():
    with torch.device("cuda"):
        return nn.Linear(2, 2).weight


def moved_number():
    return nn.ParameterList([torch.ones(())]).cuda()[0]


class Lazy:
    """Not a tensor, but PyTorch's functions take it."""

    @classmethod
    def __torch_function__(cls, func, types, args, kwargs=None):
        return torch.ones(2).to(args[0].device)


# Each takes a tensor on the CPU and one on the GPU.
ON_THE_GPU = {
    "cuda": lambda c, g: c.cuda(0, non_blocking=True),
    "to a name": lambda c, g: c.to("cuda", torch.float16),
    "to an index": lambda c, g: c.to(0),
    "to a tensor": lambda c, g: c.to(g),
    "type_as": lambda c, g: c.type_as(g),
    "an old type": lambda c, g: c.type(torch.cuda.FloatTensor),
    "an old constructor": lambda c, g: torch.cuda.LongTensor([1, 2]),
    "a module": lambda c, g: nn.Linear(2, 2).to(torch.device(0)).bias,
    "an empty module": lambda c, g: nn.Linear(2, 2, device="meta").to_empty(device="cuda").bias,
    "a lazy module": lambda c, g: nn.LazyLinear(2).cuda()(g),
    "a weight of one number": lambda c, g: moved_number(),
    "a library's own kind": lambda c, g: torch.add(g, Lazy()),
    "a subclass": lambda c, g: c.as_subclass(type("Image", (torch.Tensor,), {})).cuda() + g,
    "DataParallel": lambda c, g: nn.DataParallel(nn.Linear(2, 2).cuda())(c),
    "a jagged tensor": lambda c, g: torch.nested.nested_tensor([g, g[1:]], layout=torch.jagged),
    "a list": lambda c, g: torch.tensor([1.0], device=g.device),
    "an array": lambda c, g: torch.as_tensor(np.ones(2), device="cuda"),
    "like": lambda c, g: torch.zeros_like(g),
    "new": lambda c, g: g.new_tensor([1]) + g.new(1).zero_(),
    "a view": lambda c, g: g[1:].view_as(c[1:]),
    "a number on the CPU": lambda c, g: c.sum() * g,
    "indices on the CPU": lambda c, g: g[c > 0][[0]],
    "a copy into it": lambda c, g: g.copy_(c),
    "deepcopy": lambda c, g: copy.deepcopy(g),
    "a file": lambda c, g: saved_and_loaded(g),
    "map_location": lambda c, g: saved_and_loaded(c, map_location="cuda"),
    "the default device": lambda c, g: made_by_default(),
    "sparse": lambda c, g: (c.to_sparse().cuda() * 2).coalesce().indices(),
    "vmap": lambda c, g: torch.vmap(lambda x: x + torch.ones(2, device=x.device))(g),
    "functionalize": lambda c, g: torch.func.functionalize(lambda x: c.to(x.device) + x)(g),
    "inference mode": lambda c, g: torch.inference_mode()(functional.linear)(g, c.cuda()),
}
ON_THE_CPU = {
    "cpu": lambda c, g: g.cpu(),
    "to a tensor": lambda c, g: g.to(c),
    "an old type": lambda c, g: g.type(torch.FloatTensor),
    "like": lambda c, g: torch.zeros_like(g, device="cpu"),
    "a list of its numbers": lambda c, g: torch.tensor([g.sum(), g.max()]),
    "a size from it": lambda c, g: torch.arange(g.sum()),
    "a copy from it": lambda c, g: c.copy_(g),
    "an assignment from it": lambda c, g: (c.__setitem__(0, g[0]), c)[1],
    "map_location": lambda c, g: saved_and_loaded(g, map_location="cpu"),
    "a view like it": lambda c, g: torch.inference_mode()(torch.Tensor.expand_as)(c, g),
    "broadcast with it": lambda c, g: torch.inference_mode()(torch.broadcast_tensors)(c, g)[0],
    "pinned": lambda c, g: c.pin_memory(),
}
REFUSED = {
    "add": (lambda c, g: c + g, "found at least two devices, cuda:0 and cpu"),
    "linear": (lambda c, g: nn.Linear(2, 2).cuda()(c), "mat1 is on cpu"),
    "conv": (lambda c, g: nn.Conv1d(2, 2, 1)(g), r"Input type \(torch.cuda.FloatTensor\) and"),
    "cat": (lambda c, g: torch.cat([g, c]), "same device"),
    "in place": (lambda c, g: c.sum().add_(g.sum()), "same device"),
    "index": (lambda c, g: c[g > 0], "indices should be either on cpu"),
    "a number as an index": (lambda c, g: g.take(c.sum().long() * 0), "index is on cpu"),
    "integers": (lambda c, g: g.long() @ g.long(), "not implemented for 'Long'"),
    "lengths": (lambda c, g: rnn.pack_padded_sequence(g, g[0].long()), "1D CPU int64 tensor"),
    "rms_norm": (lambda c, g: functional.rms_norm(g, [2], c[0]), "weight is on cpu"),
    "meshgrid": (lambda c, g: torch.meshgrid(c[0], g[0], indexing="ij"), "the same device"),
    "sections": (lambda c, g: g.tensor_split(g[0].long()), "to be on cpu"),
    "numpy": (lambda c, g: np.asarray(g), "can't convert cuda:0 device type tensor"),
    "generator": (lambda c, g: g.normal_(generator=torch.Generator()), "'cuda' device type"),
}


def pair():
    return torch.ones(2, 2), torch.ones(2, 2, device="cuda")


@on_a_gpu
@pytest.mark.parametrize(
    ("name", "device"), [(x, CUDA) for x in ON_THE_GPU] + [(x, CPU) for x in ON_THE_CPU], ids=str
)
def test_a_result_is_on_the_right_device(name, device):
    on_cpu, on_gpu = pair()
    result = (ON_THE_GPU if device == CUDA else ON_THE_CPU)[name](on_cpu, on_gpu)
    assert (result.device, result.is_cuda, result.is_cpu) == (device, device == CUDA, device == CPU)
    assert (on_cpu.device, on_gpu.device) == (CPU, CUDA)


@on_a_gpu
@pytest.mark.parametrize("name", REFUSED)
def test_mixing_devices_raises(name):
    work, message = REFUSED[name]
    with pytest.raises((RuntimeError, TypeError), match=message):
        work(*pair())


@on_a_gpu
def test_a_move_copies_and_prints_its_device():
    array = np.ones(2, np.float32)
    x, y = torch.from_numpy(array).requires_grad_().cuda(), torch.as_tensor(array, device="cuda")
    array[:] = 5
    assert repr(x) == "tensor([1., 1.], device='cuda:0', grad_fn=<ToCopyBackward0>)"
    assert f"{y} {y[0]:.1f} {y.cpu()}" == "tensor([1., 1.], device='cuda:0') 1.0 tensor([1., 1.])"
    assert y.cuda() is y
    assert y.type() == "torch.cuda.FloatTensor"


@on_a_gpu
def test_gradients_reach_their_own_device():
    class Split(torch.autograd.Function):
        forward = staticmethod(lambda _, x: (x * 2, x * 3))
        backward = staticmethod(lambda _, a, b: 2 * a + 3 * b + torch.zeros(2, device=a.device))

    first, second, scale = (
        nn.Linear(2, 2),
        nn.Linear(2, 2).cuda(),
        torch.ones((), requires_grad=True),
    )
    weights = [*first.parameters(), *second.parameters(), scale]
    (Split.apply(second(first(torch.ones(3, 2)).cuda()))[0] * scale).cpu()[1:].sum().backward()
    assert [x.grad.device for x in weights] == [CPU, CPU, CUDA, CUDA, CPU]
    nn.utils.clip_grad_norm_(weights, 1.0)
    torch.optim.Adam(weights, foreach=True).step()
    assert [x.device for x in weights] == [CPU, CPU, CUDA, CUDA, CPU]


@on_a_gpu
def test_there_are_two_generators():
    torch.manual_seed(3)
    on_cpu = torch.rand(4)
    torch.manual_seed(3)
    assert draw() == nth_draw(3, 0)
    state, own = torch.cuda.get_rng_state(), torch.Generator("cuda").manual_seed(9)
    with torch.random.fork_rng():
        assert draw() == nth_draw(3, 1)
    assert [draw(generator=own), draw(generator=own)] == [nth_draw(9, 0), nth_draw(9, 1)]
    with torch.random.fork_rng():
        assert torch.rand(1, out=torch.empty(1, device="cuda")).is_cuda
    assert isinstance(own, torch.Generator)
    assert own.device.type == "cuda"
    assert draw(generator=copy.deepcopy(own)) == nth_draw(9, 2)
    assert draw() == nth_draw(3, 1)
    orders = []
    for _ in range(2):
        torch.cuda.set_rng_state(state)
        orders += [torch.randperm(50, device="cuda").tolist() for _ in range(2)]
    assert orders[:2] == orders[2:]
    assert orders[0] != orders[1]
    assert torch.equal(torch.rand(4), on_cpu)


@on_a_gpu
@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_draws_its_mask_again(is_reentrant):
    def layer(x):
        return functional.dropout(x) * x + torch.zeros(1, device=x.device)

    x = torch.ones(200, device="cuda", requires_grad=True)
    y = checkpoint(layer, x, use_reentrant=is_reentrant)
    y.sum().backward()
    assert torch.equal(x.grad, 2 * y)


@on_a_gpu
def test_each_autocast_leaves_the_other_device_alone():
    on_cpu, on_gpu = pair()
    with torch.autocast("cuda"):
        assert ((on_cpu @ on_cpu).dtype, (on_gpu @ on_gpu).dtype) == (torch.float32, torch.float16)
        assert (on_gpu @ on_gpu).softmax(0).dtype == torch.float32
    with torch.autocast("cpu"):
        assert ((on_cpu @ on_cpu).dtype, (on_gpu @ on_gpu).dtype) == (torch.bfloat16, torch.float32)


@on_a_gpu
@pytest.mark.filterwarnings("ignore:.*(fork|worker)")
@pytest.mark.parametrize("workers", [0, 1])
def test_training_with_a_scaler_and_a_loader(workers):
    torch.manual_seed(0)
    x = torch.randn(32, 4)
    data = TensorDataset(x, x.sum(1, keepdim=True))
    model, scaler, losses = nn.Linear(4, 1).cuda(), torch.amp.GradScaler(init_scale=256), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for inputs, targets in DataLoader(data, 4, num_workers=workers, pin_memory=True):
        assert inputs.is_pinned()
        with torch.autocast("cuda"):
            loss = functional.mse_loss(model(inputs.cuda()), targets.cuda())
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    assert scaler.is_enabled()
    assert losses[-1] < losses[0] / 2


@on_a_gpu
def test_a_packed_sequence_keeps_its_lengths_on_the_cpu():
    packed = rnn.pack_padded_sequence(torch.ones(3, 2, 4).cuda(), [2, 3], enforce_sorted=False)
    output, lengths = rnn.pad_packed_sequence(nn.LSTM(4, 4).cuda()(packed)[0])
    assert (output.device, packed.batch_sizes.device, lengths.device) == (CUDA, CPU, CPU)


@on_a_gpu
def test_streams_and_events():
    stream, (start, end) = torch.cuda.Stream(), [torch.cuda.Event(enable_timing=True) for _ in "ab"]
    start.record()
    with torch.cuda.device(0), torch.cuda.stream(stream):
        pair()[1].record_stream(stream)
    torch.cuda.current_stream().wait_stream(stream)
    end.record()
    torch.cuda.synchronize()
    assert start.elapsed_time(end) >= 0
    assert isinstance(stream, torch.cuda.Stream)


@on_a_gpu
def test_hugging_face_loads_generates_and_runs_a_pipeline(tmp_path):
    folder = save_tiny_model(tmp_path)
    from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

    model, tokenizer = (x.from_pretrained(folder) for x in (AutoModelForCausalLM, AutoTokenizer))
    prompt = tokenizer("Hello", return_tensors="pt")["input_ids"]
    options = {"max_new_tokens": 3, "do_sample": False}
    on_cpu = model.generate(prompt, **options)
    on_gpu = model.cuda().generate(prompt.cuda(), **options)
    assert (on_cpu.device, on_gpu.device) == (CPU, CUDA)
    assert on_gpu.tolist() == on_cpu.tolist()
    writer = pipeline("text-generation", folder, device=0)
    assert {each.device for each in writer.model.parameters()} == {CUDA}
    assert writer("Hello", **options)[0]["generated_text"] == tokenizer.decode(on_cpu[0])
    with pytest.raises(RuntimeError, match="same device"):
        model(prompt)


def test_a_class_that_is_derived_in_the_block_has_pytorchs_base():
    with ulpscope.virtual_gpu():

        class Timer(torch.cuda.Event):
            pass

    assert Timer.__bases__ == (torch.cuda.Event,)


@on_a_gpu
@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_the_old_way_to_make_the_gpu_the_default():
    torch.set_default_tensor_type("torch.cuda.DoubleTensor")
    try:
        x = torch.ones(1)
    finally:
        torch.set_default_tensor_type(torch.FloatTensor)
    assert (x.device, x.dtype, torch.ones(1).device) == (CUDA, torch.float64, CPU)


def test_a_default_device_ends_with_the_block():
    with ulpscope.virtual_gpu():
        torch.set_default_device("cuda")
    assert torch.ones(1).device == CPU


def work(x):
    return functional.gelu(x).softmax(-1).sum(0) / 7


def test_the_gpu_has_emulates_bits_and_the_cpu_keeps_its_own():
    x = torch.linspace(-3, 3, 4000).view(8, 500)
    attention, tokens = nn.TransformerEncoderLayer(8, 2, batch_first=True).eval(), x.view(5, -1, 8)

    @torch.no_grad()
    def on_cpu():
        return work(x), attention(tokens), functional.linear(x[:, :8].T[None], x[:, :8], x[0, :8])

    expected = on_cpu()
    with ulpscope.emulate():
        emulated = work(x)
    with ulpscope.virtual_gpu() as log:
        assert all(map(torch.equal, on_cpu(), expected))
        assert not log.events
        found = work(x.cuda())
        assert str(found)
        assert log.exact
        with torch.no_grad():
            attention.cuda()(tokens.cuda())
        assert "_transformer_encoder_layer_fwd" in log.inexact
    assert torch.equal(found, emulated)
    assert not torch.equal(found, expected[0])
    assert found.device == CPU
    with ulpscope.virtual_gpu():
        assert found.device == CPU


def test_a_backward_pass_on_the_cpu_keeps_its_bits_and_its_hooks_have_the_gpu():
    def gradient(hook):
        x = torch.linspace(0.5, 1.5, 99, requires_grad=True)
        x.register_hook(hook)
        return torch.autograd.grad(x.prod() + x.cumprod(0).sum(), x)[0]

    expected, seen = gradient(lambda _: None), []
    with ulpscope.virtual_gpu() as log:
        assert torch.equal(gradient(lambda x: seen.append(x.cuda().exp().device)), expected)
    assert seen == [CUDA]
    assert [call.name for call in log.emulated] == ["exp"]


def test_a_backward_pass_from_the_cpu_is_emulated_where_it_reaches_the_gpu():
    with ulpscope.virtual_gpu() as log:
        torch.ones(3, requires_grad=True).cuda().tanh().cpu().sum().backward()
    assert "tanh_backward" in [event.name for event in log.events]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_norms_hidden_statistics_are_not_called_exact(dtype):
    with ulpscope.virtual_gpu() as log:
        x, ones = (torch.ones(shape, dtype=dtype, device="cuda") for shape in ((2, 4), 4))
        torch.native_layer_norm(x, [4], ones, ones, 1e-5)
        torch.native_batch_norm(x, ones, ones, ones, ones, False, 0.1, 1e-5)
    assert log.inexact == ["native_layer_norm", "native_batch_norm"]


def test_the_blocks_threads_have_the_gpu_and_others_do_not():
    x, was_available = torch.linspace(-3, 3, 4000).view(8, 500), torch.cuda.is_available()
    may_ask, answers = threading.Event(), []
    other = threading.Thread(
        target=lambda: (may_ask.wait(60), answers.append(torch.cuda.is_available()))
    )
    other.start()
    with ulpscope.virtual_gpu() as log, ThreadPoolExecutor(3) as pool:
        may_ask.set()
        other.join()
        results = [*pool.map(lambda _: work(x.cuda()), range(12))]
        assert log.emulated
        assert log.exact
        assert all(each.is_cuda and torch.equal(each, work(x.cuda())) for each in results)
        pool.submit(x.cuda().cumsum, 1).result()
    assert log.inexact == ["cumsum"]
    assert answers == [was_available]


def test_blocks_nest_and_the_generator_carries_on():
    with ulpscope.virtual_gpu() as outer:
        torch.manual_seed(5)
        x = torch.ones(3, device="cuda")
        assert draw() == nth_draw(5, 0)
        with ulpscope.virtual_gpu("t4") as inner:
            assert torch.cuda.get_device_capability() == (7, 5)
            assert x.cumsum(0).is_cuda
            torch.cuda.max_memory_allocated()
        with ulpscope.emulate():
            assert x.exp().is_cuda
        assert "H100" in torch.cuda.get_device_name()
    assert not inner.exact
    assert not outer.exact
    assert outer.asked_for == {"memory"}
    with ulpscope.virtual_gpu() as log:
        assert draw() == nth_draw(5, 1)
        assert log.exact


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("fuse", [torch.compile, torch.jit.script])
def test_fused_code_is_not_exact(fuse):
    with ulpscope.virtual_gpu() as log:
        assert fuse(nn.Sigmoid())(torch.ones(3)).is_cpu
        assert log.exact
        assert fuse(nn.Sigmoid())(torch.ones(3).cuda()).is_cuda
        assert not log.exact


def test_an_extensions_integers_are_not_called_exact():
    @torch.library.custom_op("ulpscope_tests::best", mutates_args=())
    def best(x: torch.Tensor) -> torch.Tensor:
        return x.exp().argmax()

    with ulpscope.virtual_gpu() as log:
        assert best(torch.ones(2).cuda()).is_cuda
    assert log.inexact == ["best"]


def triton_kernel():
    triton = pytest.importorskip("triton")
    triton.jit(work)[(1,)](torch.ones(1).cuda())


def only_for_cuda():
    @torch.library.custom_op("ulpscope_tests::double", mutates_args=(), device_types="cuda")
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    double(torch.ones(2).cuda())


NOT_MODELLED = {
    "a second GPU": lambda: torch.ones(1).to("cuda:1"),
    "CUDA graphs": lambda: torch.cuda.CUDAGraph(),
    "Triton": triton_kernel,
    "NCCL": lambda: torch.distributed.init_process_group("nccl"),
    "ulpscope_tests::double": only_for_cuda,
}


@pytest.mark.parametrize("name", NOT_MODELLED)
def test_what_is_not_modelled_is_named(name):
    with pytest.raises(NotImplementedError, match=f"not model.*{name}"), ulpscope.virtual_gpu():
        NOT_MODELLED[name]()
