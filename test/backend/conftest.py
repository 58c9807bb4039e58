import warnings

import pytest
import torch
from conftest import PATHS, CodePath

from torch_linalg_ext._backend import costs
from torch_linalg_ext._dispatch import plan


@pytest.fixture(
    params=[CodePath("simulator") if path.emulated else path for path in PATHS], ids=lambda path: path.name
)
def backend(request):
    """An instruction set's tape; the generated code, on the host; and that code on a GPU."""
    path = request.param
    with plan.forced(path.name if path.device == "cpu" else None):
        yield path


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
