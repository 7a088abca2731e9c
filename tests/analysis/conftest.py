import pytest
import torch

from tests.analysis.models import Encoder


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


@pytest.fixture
def model(seeded):
    return Encoder().eval()


@pytest.fixture
def ids(seeded):
    return torch.randint(50, (3, 12))
