import pytest
import torch

from ulpscope.devices.emulated_gpu import TESTED_GPUS, TESTED_RELEASE


@pytest.fixture
def known_gpu():
    is_known = torch.cuda.get_device_name() in TESTED_GPUS
    if not (is_known and torch.__version__.startswith(TESTED_RELEASE)):
        pytest.skip("the rules are those of an H100 or an H200 with PyTorch 2.11")
