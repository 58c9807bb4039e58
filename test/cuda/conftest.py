import sys

import pytest
import torch

from torch_linalg_ext._dispatch import native

from .support import Target, on_simulator

collect_ignore_glob = ["test_*"] * (sys.platform != "linux")


@pytest.fixture(params=["simulator", *["cuda"] * torch.cuda.is_available()])
def target(request):
    """Where generated text runs."""
    return on_simulator() if request.param == "simulator" else Target(native.load("cuda").runtime, "cuda")
