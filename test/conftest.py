import gc
import os
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from torch_linalg_ext._dispatch import native, plan

pytest_plugins = ["sampling"]

os.environ.setdefault("TORCH_LINALG_EXT_CACHE", str(Path(__file__).parents[1] / "build/cache"))


@dataclass(frozen=True)
class CodePath:
    name: str

    @property
    def device(self):
        return "cuda" if self.name == "cuda" else "cpu"

    @property
    def emulated(self):
        return self.name in ("emulator", "simulator")


GROUPS = {
    "native": [native.cpu.name],
    "others": [name for name in native.instruction_sets() if name != native.cpu.name],
    "cuda": ["cuda"] * torch.cuda.is_available(),
}
CHOSEN = os.environ.get("TORCH_LINALG_EXT_TEST_BACKENDS") or "native,emulator,cuda"
PATHS = [CodePath(name) for word in CHOSEN.split(",") for name in GROUPS.get(word, [word])]


@pytest.fixture(params=PATHS, ids=lambda path: path.name)
def backend(request):
    """Our code paths: an instruction set, the GPU's drivers on the host, and a GPU."""
    path = request.param
    with plan.forced(path.name if path.device == "cpu" else None):
        yield path


@pytest.fixture(params=["cpu", *GROUPS["cuda"]])
def device(request):
    return request.param


@pytest.fixture
def interruptible():
    """A background job ignores Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def pytest_collection_finish():
    """Spares the collector the millions of objects that torch and the tests' parameters hold for good."""
    gc.freeze()
    gc.set_threshold(50_000)
