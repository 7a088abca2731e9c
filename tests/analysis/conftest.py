import pytest
import torch

from tests.analysis.models import Encoder
from ulpscope.analysis.runs import bystanders


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


@pytest.fixture
def alone(monkeypatch):
    """Earlier tests may have left threads behind, such as the app's worker."""
    monkeypatch.setattr(bystanders, "_is_working_alone", lambda: True)


@pytest.fixture
def model(seeded):
    return Encoder().eval()


@pytest.fixture
def ids(seeded):
    return torch.randint(50, (3, 12))
