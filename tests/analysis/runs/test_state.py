"""However a function reaches the user's state, each public call leaves that state as it was.

The oracle is a twin of the state, built from the same seed, that ulpscope never saw.
"""

import itertools
import queue
import random  # noqa: F401 (the settings below use it)
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from functools import lru_cache, partial

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn

import ulpscope
from tests.analysis.models import Apply
from ulpscope import InputError
from ulpscope.analysis.noise.subject import Subject
from ulpscope.analysis.record import record_on
from ulpscope.analysis.runs import bystanders
from ulpscope.analysis.runs.running import Inputs
from ulpscope.analysis.runs.snapshots import MOST_ARRAY_BYTES
from ulpscope.devices.catalog import open_device

WIDTH = 130  # a square weight of this width is too large to be saved before it is written to
same = partial(torch.testing.assert_close, rtol=0, atol=0)
pytestmark = pytest.mark.filterwarnings("error:ulpscope")

ENTRIES = {
    "noise": lambda _, *call: ulpscope.noise(*call, runs=2),
    "trace": lambda _, *call: ulpscope.trace(*call),
    "diagnose": lambda _, *call: ulpscope.diagnose(*call, device="cpu"),
    "record": lambda path, function, *args: record_on(open_device("cpu"), path, function, args, {}),
}
SETTINGS = {
    "torch.get_float32_matmul_precision()": "torch.set_float32_matmul_precision('medium')",
    "torch.backends.fp32_precision": "torch.backends.fp32_precision = 'tf32'",
    "torch.backends.cuda.matmul.fp32_precision": "torch.backends.cuda.matmul.allow_tf32 = True",
    "torch.backends.mkldnn.enabled": "torch.backends.mkldnn.enabled = False",
    "torch.backends.cudnn.benchmark": "torch.backends.cudnn.benchmark = True",
    "torch.backends.cudnn.deterministic": "torch.backends.cudnn.deterministic = True",
    "torch.backends.cuda.flash_sdp_enabled()": "torch.backends.cuda.enable_flash_sdp(False)",
    "torch.are_deterministic_algorithms_enabled()": "torch.use_deterministic_algorithms(True)",
    "torch.get_default_dtype()": "torch.set_default_dtype(torch.float64)",
    "torch.is_grad_enabled()": "torch.set_grad_enabled(False)",
    "torch.is_autocast_enabled('cpu')": "torch.set_autocast_enabled('cpu', True)",
    "torch.get_rng_state().tolist()": "torch.manual_seed(5)",
    "random.getstate()": "random.random()",
    "np.random.get_state()[1].tolist()": "np.random.seed(5)",
}


def training():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH)).eval()
    model.generator, model.steps = torch.Generator().manual_seed(1), 0
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


@torch.enable_grad()
def step(model, optimizer, scheduler, x):
    model.train().steps += 1
    noise = torch.rand(WIDTH, generator=model.generator, dtype=torch.float32)
    (loss := (model(x) * noise).square().mean()).backward()
    optimizer.step()
    scheduler.step()
    return loss.detach() * model.steps


def state_of(model, optimizer, scheduler):
    saved = optimizer.state_dict()
    tensors = model.state_dict(), saved["state"], model.generator.get_state()
    modes = [each.training for each in model.modules()], model.steps
    gradients = [weight.grad for weight in model.parameters()]
    return (tensors, gradients), (modes, saved["param_groups"], scheduler.state_dict())


def script(source, **variables):
    file = types.ModuleType("script")
    vars(file).update(variables)
    exec(source, vars(file))
    return file


class Slotted:
    __slots__ = ("get",)

    def __init__(self, get):
        self.get = get

    def __call__(self):
        return self.get()


# Each takes a function that gives an object, and hides it one step further away.
ROUTES = {
    "closure": lambda get: lambda: get(),
    "default": lambda get: lambda get=get: get(),
    "attribute": lambda get: partial(lambda box: box.get(), types.SimpleNamespace(get=get)),
    "bound method": lambda get: Slotted(get).__call__,
    "container": lambda get: partial({"it": get()}.get, "it"),
    "global": lambda get: script("def f(): return it", it=get()).f,
    "another file": lambda get: script("def f(): return other.get()", other=script("", get=get)).f,
    "class": lambda get: script("class C:\n it = x\n def f(self): return self.it", x=get()).C().f,
    # No search can follow these two.
    "globals()": lambda get: script("def f(): return globals()['i' + 't']", it=get()).f,
    "cache": lambda get: lru_cache(get),
}


@pytest.mark.usefixtures("alone")
@pytest.mark.parametrize("entry", ENTRIES)
@settings(max_examples=8, phases=[Phase.generate])
@given(
    routes=st.tuples(*[st.lists(st.sampled_from([*ROUTES, "argument"]), max_size=3)] * 3),
    changes=st.lists(st.sampled_from(list(SETTINGS.values())), unique=True),
    raises=st.booleans(),
)
def test_state_reached_by_any_route_is_left_as_it_was(
    entry, tmp_path_factory, routes, changes, raises
):
    parts, expected, arguments, getters = training(), state_of(*training()), [], []
    for part, route in zip(parts, routes, strict=True):
        get = partial(lambda it: it, part)
        for name in (each for each in route if each != "argument"):
            get = ROUTES[name](get)
        arguments.append(part if "argument" in route else None)
        getters.append(None if "argument" in route else get)

    def function(x, *given):
        loss = step(*(get() if get else each for get, each in zip(getters, given, strict=True)), x)
        exec("\n".join(changes))
        return loss[0] if raises else loss

    x = torch.randn(4, WIDTH)
    found = [eval(each) for each in SETTINGS]
    with pytest.raises(InputError, match="IndexError") if raises else nullcontext():
        ENTRIES[entry](tmp_path_factory.mktemp("runs") / "plans.json", function, x, *arguments)

    assert [eval(each) for each in SETTINGS] == found
    tensors, others = state_of(*parts)
    same(tensors, expected[0])
    assert others == expected[1]
    twin = training()
    same([step(*parts, x), step(*parts, x)], [step(*twin, x), step(*twin, x)])


HIDDEN = {
    "globals()": "def f(): return globals()['i' + 't']",
    "eval": "def f(): return eval('it')",
    "__globals__": "def f(): return f.__globals__['i' + 't']",
    "cache": "import functools\nf = functools.cache(lambda: globals()['it'])\nf()",
    "weak proxy": "import weakref\nown = weakref.proxy(it)\nf = lambda: own",
    "weak reference": "import weakref\nf = weakref.ref(it)",
    "generator": "items = (it for _ in range(9))\ndef f(): return next(items)",
    "thread-local": "import threading\nown = threading.local()\nown.x = it\nf = lambda: own.x",
    "context": "import contextvars\nv = contextvars.ContextVar('v', default=it)\nf = v.get",
    "getattr": "import hidden_file as file\ndef f(): return getattr(file, 'i' + 't')",
    "import": "def f():\n import hidden_file as file\n return vars(file)['i' + 't']",
    "a library": "from pydoc import locate\ndef f(): return locate('hidden_file.it')",
}


@pytest.mark.usefixtures("alone")
@pytest.mark.parametrize("route", HIDDEN)
def test_each_hidden_route_alone_is_enough_to_have_the_state_put_back(route, monkeypatch):
    norm = nn.BatchNorm1d(2).eval()
    monkeypatch.setitem(sys.modules, "hidden_file", script("", it=norm))
    get = script(HIDDEN[route], it=norm).f
    is_iterator = route in ("generator", "weak proxy")  # any proxy claims to be one
    with pytest.warns(RuntimeWarning, match="iterator") if is_iterator else nullcontext():
        ulpscope.trace(lambda x: get().train()(x), torch.randn(4, 2))

    assert (norm.training, norm.num_batches_tracked) == (False, 0)


def test_plain_code_costs_no_search_of_the_whole_process(monkeypatch):
    model = Apply(lambda m, x: torch.tanh(m.norm(x)) * np.pi, norm=nn.BatchNorm1d(2))
    monkeypatch.setattr(bystanders, "_is_working_alone", lambda: pytest.fail("it would search"))

    ulpscope.trace(lambda x: nn.functional.gelu(model(x)), torch.randn(4, 2))
    assert model.norm.num_batches_tracked == 0


@pytest.mark.parametrize("route", [x for x in ROUTES if x not in ("globals()", "cache")])
def test_plain_state_is_put_back_beside_another_threads_work_which_is_kept(route):
    """Each run hands over to a thread that trains a model of its own, and waits for that."""
    mine, theirs, x = training(), training(), torch.randn(4, WIDTH)
    asked, done, is_over = threading.Semaphore(0), threading.Semaphore(0), threading.Event()
    get = ROUTES[route](lambda: mine)

    def work():
        while asked.acquire() and not is_over.is_set():
            step(*theirs, x)
            done.release()

    def function(x):
        asked.release()
        assert done.acquire(timeout=60)
        return step(*get(), x)

    (thread := threading.Thread(target=work)).start()
    try:
        ulpscope.trace(function, x)
    finally:
        is_over.set()
        asked.release()
        thread.join()
    twin = training()
    same(state_of(*mine)[0], state_of(*twin)[0])
    assert state_of(*mine)[1] == state_of(*twin)[1]
    step(*twin, x)
    same(state_of(*theirs)[0], state_of(*twin)[0])


@pytest.mark.parametrize("how", ["new pool", "old pool", "queue"])
def test_a_step_in_a_worker_thread_is_undone(how):
    parts, x = training(), torch.randn(4, WIDTH)
    jobs, results = queue.Queue(), queue.Queue()

    def serve():
        while (job := jobs.get()) is not None:
            results.put(step(*parts, job))

    def in_new_pool(x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(step, *parts, x).result()

    with ThreadPoolExecutor(1) as pool, ExitStack() as stack:
        pool.submit(print, end="").result()
        (thread := threading.Thread(target=serve)).start()
        stack.callback(thread.join)
        stack.callback(jobs.put, None)
        function = {
            "new pool": in_new_pool,
            "old pool": lambda x: pool.submit(step, *parts, x).result(),
            "queue": lambda x: jobs.put(x) or results.get(timeout=60),
        }[how]
        floor = ulpscope.noise(function, x, runs=2)

    same(state_of(*parts)[0], state_of(*training())[0])
    same(floor.output, step(*training(), x))


NOTEBOOK = """
import threading, torch, ulpscope
threading.Thread(target=threading.Event().wait, daemon=True).start()  # as a notebook's kernel has
norm, count = torch.nn.BatchNorm1d(2), torch.zeros(1)
ulpscope.noise(lambda x: globals()["norm"](x) + globals()["count"].add_(1), torch.randn(3, 2))
print(int(norm.num_batches_tracked), int(count))

backends = torch.backends
def reads():
    for each in (
        "backends.cudnn.allow_tf32", "backends.cuda.matmul.allow_tf32",
        "backends.cudnn.conv.fp32_precision", "backends.cudnn.rnn.fp32_precision",
        "backends.mkldnn.matmul.fp32_precision", "torch.get_float32_matmul_precision()",
        "torch.get_default_device()", "torch.get_num_threads()",
    ):
        try:
            yield eval(each)
        except RuntimeError:
            yield "raises"

SETTINGS = (
    "backends.fp32_precision = 'ieee'", "backends.cudnn.allow_tf32 = False",
    "backends.cuda.matmul.fp32_precision = 'tf32'", "torch.set_float32_matmul_precision('medium')",
    "backends.cudnn.conv.fp32_precision = 'tf32'", "backends.cuda.matmul.allow_tf32 = False",
)
for callers in SETTINGS:
    exec(callers)
    found = list(reads())
    for inside in (*SETTINGS, "torch.set_default_device('meta')", "torch.set_num_threads(3)"):
        with ulpscope.traces.flags.preserved():
            exec(inside)
        assert list(reads()) == found, (callers, inside)
"""


def test_a_fresh_process_with_idle_threads_and_mixed_flags_is_left_as_it_was():
    done = subprocess.run([sys.executable, "-c", NOTEBOOK], capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("0 0\n", 0), done.stderr


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_global_module_in_forward_is_left_as_it_was(entry, tmp_path):
    source = "class Student(nn.Module):\n def forward(self, x): return x - teacher(x)"
    file = script(source, nn=nn, teacher=nn.BatchNorm1d(2))
    ENTRIES[entry](tmp_path / "plans.json", file.Student(), torch.randn(4, 2))

    same(file.teacher.state_dict(), nn.BatchNorm1d(2).state_dict())


def test_a_result_that_is_part_of_the_state_outlives_the_run():
    history, total, draws = [], np.zeros(2), np.random.default_rng(0)

    def function(x):
        history.append(x.sum().item())
        total[:] += draws.random(2)
        return history, total

    output = ulpscope.noise(function, torch.ones(3)).output
    assert (output[0], history, total.tolist()) == ([3], [], [0, 0])
    assert output[1].tolist() == draws.random(2).tolist()


def test_a_large_array_that_is_an_input_is_left_as_it_was():
    array = np.zeros(MOST_ARRAY_BYTES + 1, np.uint8)
    ulpscope.trace(lambda a: a.fill(1) or torch.ones(2), array)

    assert not array.any()


def test_a_total_that_joins_the_graph_and_a_new_gradient_hook_are_undone():
    weight, total = nn.Parameter(torch.ones(2)), torch.zeros(2)

    def function():
        weight.register_hook(lambda gradient: gradient * 3)
        total.add_(weight).sum().backward()
        return weight.grad

    assert ulpscope.noise(function).output.tolist() == [3, 3]
    assert (total.tolist(), total.requires_grad, total.grad_fn) == ([0, 0], False, None)
    assert torch.autograd.grad(weight.sum(), weight)[0].tolist() == [1, 1]


def test_the_callers_autocast_block_keeps_no_cast_of_a_weight_that_a_run_changed():
    model, x = nn.Linear(2, 2), torch.ones(2)
    with torch.autocast("cpu"):
        expected = model(x)
    with torch.autocast("cpu"):
        ulpscope.trace(lambda x: model(x + model.weight.data.add_(1)), x, backward=True)
        same(model(x), expected)


def test_a_graph_that_awaits_its_backward_pass_still_gives_its_gradients():
    (mine, twin), x = (training(), training()), torch.randn(4, WIDTH)
    hidden = mine[0](x)
    ulpscope.noise(lambda y: step(*mine, y + hidden), hidden, runs=2)
    ulpscope.trace(lambda y: mine[0](y + hidden), hidden, backward=True)
    hidden.square().sum().backward()
    twin[0](x).square().sum().backward()

    same(state_of(*mine)[0], state_of(*twin)[0])


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
def test_unusual_tensors_and_torchscript_are_left_as_they_were(entry, tmp_path):
    with torch.inference_mode():
        frozen, x = nn.BatchNorm1d(2), torch.randn(2, 2)
    scripted, given = torch.jit.script(nn.Sequential(nn.BatchNorm1d(2))), x.clone()
    model = Apply(
        lambda m, x: m.links.mul_(2) @ m.scripted(m.frozen(x.relu_())),
        frozen=frozen,
        scripted=scripted,
    )
    model.register_buffer("links", torch.eye(2).to_sparse_csr())
    ENTRIES[entry](tmp_path / "plans.json", model, x)

    same((x, model.links.to_dense()), (given, torch.eye(2)))
    for norm in (frozen, next(scripted.children())):
        same(dict(norm.state_dict()), dict(nn.BatchNorm1d(2).state_dict()))
        assert norm.training


def test_what_cannot_be_put_back_is_named():
    batches, weight = itertools.repeat(1), torch.ones(WIDTH, WIDTH)
    with pytest.warns(RuntimeWarning, match="'batches' can't be put back"):
        ulpscope.trace(lambda x: x + next(batches), torch.ones(2))

    array, log = np.zeros(2), []
    with pytest.warns(RuntimeWarning, match="'array' .* can't be put back"):
        ulpscope.trace(lambda x: array.resize(3, refcheck=False) or log.append(1) or x, weight)
    assert log == []

    def out_of_sight(x):
        thread = __import__("threading").Thread(target=weight.zero_)
        thread.start()
        thread.join()
        return x

    with pytest.warns(RuntimeWarning, match="'weight' .* can't be put back"):
        ulpscope.trace(out_of_sight, torch.ones(2))


def test_a_view_of_a_weight_that_is_trained_in_float64_is_not_said_to_be_lost():
    parts, x = training(), torch.randn(4, WIDTH)
    view = parts[0][0].weight.detach()
    Subject(lambda: step(*parts, x) + view.sum(), Inputs((), {})).run(in_float64=True)

    same(state_of(*parts)[0], state_of(*training())[0])


@pytest.mark.skipif(not torch.distributed.is_available(), reason="PyTorch has no distributed")
def test_distributed_training_keeps_its_hooks_on_the_weights(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    model, x, calls = nn.Linear(2, 2), torch.ones(2), []
    node = torch.autograd.graph.get_gradient_edge(model.weight).node
    node.register_hook(lambda *_: calls.append("synced"))
    model.bias.grad = torch.ones(2)

    def gradient():
        model(x).sum().backward()
        return model.bias.grad

    assert Subject(gradient, Inputs((), {})).run(in_float64=True).tolist() == [2, 2]
    model(x).sum().backward()
    assert calls == ["synced"]


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:RNN module weights")
@pytest.mark.parametrize("home", ["cpu", "cuda"])
def test_a_recurrent_layer_is_moved_as_one_block_and_comes_back(home, tmp_path):
    model, x = nn.LSTM(64, 64).to(home), torch.randn(3, 2, 64, device=home)
    found = [(weight.data_ptr(), weight.clone()) for weight in model.parameters()]
    ulpscope.trace(model, x, device="cuda", backward=True)
    ulpscope.diagnose(model, x, device="cuda")
    ulpscope.record(model, x, path=tmp_path / "plans.json")

    same([(weight.data_ptr(), weight) for weight in model.parameters()], found)
    assert model(x)[0].device.type == home
