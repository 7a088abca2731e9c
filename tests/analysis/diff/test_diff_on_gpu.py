"""A trace from the GPU against one from the CPU, through saved files."""

import copy

import pytest
import torch

import ulpscope
from tests.analysis.models import Encoder, with_gradient_of
from ulpscope.recordings.resnet import resnet18

pytestmark = pytest.mark.gpu


@pytest.fixture
def against_cpu(tmp_path):
    def diff(on_cpu, on_gpu, *inputs, **options):
        ulpscope.trace(on_cpu, *inputs, **options).save(tmp_path / "cpu.trace")
        ulpscope.trace(copy.deepcopy(on_gpu).cuda(), *inputs, **options).save(
            tmp_path / "gpu.trace"
        )
        report = ulpscope.diff(tmp_path / "cpu.trace", tmp_path / "gpu.trace")
        print(f"\n{report}\n")
        assert report.b.device == torch.cuda.get_device_name()
        return report

    return diff


def test_resnet18_with_and_without_a_bug_among_its_tf32_convs(against_cpu):
    model, x = resnet18(), torch.randn(2, 3, 128, 128)
    report = against_cpu(model, model, x, backward=True)
    assert (report.verdict, report.culprit) == ("reduced-precision", None)

    faulty = copy.deepcopy(model)
    faulty.layer2[1].conv1.register_forward_pre_hook(lambda _, x: x[0].roll(1, -1))
    assert against_cpu(model, faulty, x).culprit == "layer2.1.conv1"


def test_a_transformer_with_and_without_a_bug(against_cpu):
    model, ids = Encoder(128).eval(), torch.randint(50, (3, 24))
    options = {
        "attention_mask": torch.arange(24) < torch.tensor([[24], [9], [17]]),
        "backward": True,
    }
    report = against_cpu(model, model, ids, **options)
    assert (report.verdict, report.culprit) == ("fp32-rounding", None)
    assert against_cpu(model, copy.deepcopy(model).bfloat16(), ids, **options).culprit is None

    faulty = copy.deepcopy(model)
    faulty.blocks[1].norm.register_forward_hook(with_gradient_of(lambda y: y / 2))
    assert against_cpu(model, faulty, ids, **options).culprit == "blocks.1.norm"
    faulty.blocks[2].mlp[1].approximate = "tanh"
    assert against_cpu(model, faulty, ids, **options).culprit == "blocks.2.mlp.1"


def test_a_model_on_the_cpu_can_be_traced_on_the_gpu(model, ids):
    report = ulpscope.diff(ulpscope.trace(model, ids), ulpscope.trace(model, ids, device="cuda"))

    assert (report.verdict, report.b.source) == ("fp32-rounding", "measured")
    assert model.embedding.weight.is_cpu
