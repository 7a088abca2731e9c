import math
from collections import OrderedDict
from dataclasses import dataclass

import pytest
import torch
from torch import nn

import ulpscope
from ulpscope.devices.catalog import open_device
from ulpscope.ops.table import TABLE
from ulpscope.traces.calls import Call, Match, Planned
from ulpscope.traces.events import Trace
from ulpscope.traces.flags import NO_TF32

SHAPES = (2, 64, 16, 16), (64, 64, 3, 3)


def conv(x, weight):
    return torch.conv2d(x, weight, padding=1)


@pytest.mark.parametrize("device", ["cpu", "h100"])
def test_a_run_lists_its_events_with_their_modules_and_tensors(device):
    model = nn.Sequential(OrderedDict(mix=nn.Linear(3, 5), squash=nn.Tanh()))
    x = torch.ones(2, 3)
    ran = open_device(device).run(model, x, tensors=True)

    product, tanh = ran.trace.events
    assert [(each.name, each.module) for each in (product, tanh)] == [
        ("addmm", "mix"),
        ("tanh", "squash"),
    ]
    assert (product.call.geometry.weight_shape, str(tanh.call)) == ((5, 3), "tanh of 2×5, FP32")
    assert product.outputs == tanh.inputs == (((2, 5), torch.float32),)
    assert torch.equal(product.results[0], tanh.operands[0])
    assert torch.equal(tanh.results[0], ran.value)
    exact = x.double() @ model.mix.weight.double().T + model.mix.bias.double()
    torch.testing.assert_close(product.in_float64(product.operands)[0], exact)


def test_a_call_in_place_is_repeated_on_its_copies_and_leaves_them_as_they_were():
    def work(x):
        torch.tanh(x, out=torch.empty_like(x))
        torch._foreach_mul_([x], 3.0)
        return x.exp_()

    trace = open_device("cpu").run(work, torch.ones(4), tensors=True).trace
    steps = (1, math.tanh(1)), (1, 3), (3, math.exp(3))
    for event, (given, wanted) in zip(trace.calls, steps, strict=True):
        assert event.run(event.operands)[0][0].item() == pytest.approx(wanted)
        assert event.operands[0].tolist() == [given] * 4


def test_events_say_whether_they_are_in_the_backward_pass():
    weight, trace = torch.ones(3, 3, requires_grad=True), Trace("CPU", is_emulated=False)
    with open_device("cpu").active(trace=trace):
        (torch.ones(2, 3) @ weight).sum().backward()
    assert [event.backward for event in trace.calls] == [False, False, True]


def test_a_long_block_keeps_one_event_of_each_kind():
    with ulpscope.emulate("h100") as log:
        for _ in range(50):
            (torch.ones(2, 3) @ torch.ones(3, 3)).tanh()
    assert [event.name for event in log.events] == ["mm", "tanh"]


def test_the_trace_knows_whether_tf32_was_used():
    # 1 + 2^-12 has one bit more than TF32 holds, so the output shows what the kernel did.
    x, weight = torch.full(SHAPES[0], 1 + 2**-12), torch.ones(SHAPES[1])
    for device, options, wanted in [("h100", {}, True), ("h100", {"flags": NO_TF32}, False)]:
        ran = open_device(device).run(conv, x, weight, **options)
        assert (ran.value[0, 0, 5, 5].item() == 576) is ran.trace.used_tf32.value is wanted
        assert open_device(device).first_call(conv, *SHAPES, **options).used_tf32.value is wanted
    assert open_device("cpu").run(conv, x, weight).trace.used_tf32.value is False


@dataclass(frozen=True)
class Doubling(Call):
    """Stands for any operation."""

    def __str__(self):
        return "doubling"

    def plan_on(self, gpu):
        return Planned("twice the input", is_proved=True)


def test_a_whole_function_is_caught_before_the_cpu_takes_it_apart(monkeypatch):
    def read(input, *_, **__):
        return Match(Doubling(), (input,), lambda plan: 2 * input)

    monkeypatch.setitem(TABLE.readers, torch.ops.aten.rms_norm.default, read)
    x = torch.tensor([3.0, 4.0], requires_grad=True)
    with ulpscope.emulate("h100") as log:
        y = torch.rms_norm(x, (2,))
    assert (y.tolist(), log.emulated, log.left_to_cpu) == ([6, 8], [Doubling()], [])
    (wanted,) = torch.autograd.grad(torch.rms_norm(x, (2,))[0], x)
    assert torch.equal(torch.autograd.grad(y[0], x)[0], wanted)


def test_a_call_may_have_several_outputs_of_mixed_dtypes(monkeypatch):
    dropout = torch.ops.aten.native_dropout.default

    def read(input, *_):
        return Match(Doubling(), (input,), lambda plan: (2 * input, input == 0))

    monkeypatch.setitem(TABLE.readers, dropout, read)
    ran = open_device("h100").run(dropout, torch.ones(2), 0.5, True, tensors=True)
    assert [each.tolist() for each in ran.value] == [[2, 2], [False, False]]
    assert [each.dtype for each in ran.trace.events[0].outputs] == [torch.float32, torch.bool]
