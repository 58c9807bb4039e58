import os
from dataclasses import dataclass

import pytest
import torch

from torch_linalg_ext._dispatch import native, plan


@dataclass(frozen=True)
class CodePath:
    name: str
    device: str = "cpu"

    @property
    def emulated(self):
        return self.name == "emulator"


PATHS = [CodePath(name) for name in (*native.instruction_sets(), "emulator")]
if torch.cuda.is_available():
    PATHS.append(CodePath("cuda", "cuda"))
if chosen := os.environ.get("TORCH_LINALG_EXT_TEST_BACKENDS"):
    PATHS = [path for path in PATHS if path.name in chosen.split(",")]


@pytest.fixture(params=PATHS, ids=lambda path: path.name)
def backend(request):
    """Every code path of ours: each instruction set, the GPU's drivers on the host, and a GPU."""
    path = request.param
    with plan.forced(path.name if path.device == "cpu" else None):
        yield path


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
