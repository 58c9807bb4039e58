import warnings

import pytest
import torch
from fuse.conftest import backend as backend  # its regions run where fused programs do

from torch_linalg_ext._backend import costs


@pytest.fixture(autouse=True)
def fresh_compiler():
    """A fault of the backend's own must not pass for a graph that is left to torch."""
    torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "torch_linalg_ext: a graph|fuse:")
        yield


@pytest.fixture
def fuses_all(monkeypatch):
    """Also where torch is as fast, so that a short program tests a region."""
    monkeypatch.setattr(costs, "ALWAYS", True)
