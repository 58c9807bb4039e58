"""Random programs beside torch.vmap. `make test-long` runs many more."""

import os
import random

import pytest
import torch

from torch_linalg_ext import fuse, set_fusing
from torch_linalg_ext._dispatch import plan

from . import generator
from .oracle import assert_agree, assert_same_bits, gradients, on

pytestmark = pytest.mark.costly(2)

MORE = 50 if os.environ.get("TORCH_LINALG_EXT_LONG") else 1
IN_DIMS = (0, 0, None, 0)


def seeds(backend, group, count):
    return range(100 * group, 100 * group + max(count // 4, 1) if backend.emulated else 100 * group + count)


def results(fn, inputs):
    fused = fuse(fn, IN_DIMS, strict=True)
    with set_fusing(False), plan.forced(plan.ATEN):
        expected = fused(*inputs)
    return fused(*inputs), expected


@pytest.mark.parametrize("group", range(4 * MORE))
def test_exact_ops_give_torchs_bits(backend, group):
    for seed in seeds(backend, group, 12):
        choices = random.Random(-seed)
        torch.manual_seed(seed)
        count, size = choices.choice([1, 19, 70]), choices.choice([3, 4, 20, 140])
        dtypes = [choices.choice([*generator.FLOATS * 2, *generator.INTEGERS, torch.bool]) for _ in IN_DIMS]
        x, y, shared, z = on(backend, *(generator.special(count, size, dtype) for dtype in dtypes))
        print("seed", seed)
        assert_same_bits(
            *results(generator.program(generator.EXACT, seed), (x, y, shared[0], z.T.contiguous().T))
        )


@pytest.mark.parametrize("group", range(4 * MORE))
def test_values_and_gradients(backend, group):
    for seed in seeds(backend, group, 4):
        choices = random.Random(-seed)
        torch.manual_seed(seed)
        count, size = choices.choice([1, 19, 40]), choices.choice([3, 5, 18, 135])
        inputs = [torch.randn((count, size) if dim == 0 else size, dtype=torch.float64) for dim in IN_DIMS]
        inputs = [x.requires_grad_() for x in on(backend, *inputs)]
        print("seed", seed)
        actual, expected = results(generator.program(generator.SMOOTH, seed, 6), inputs)
        # A float32 value is compared to its own precision, and so is all that follows from it.
        single = torch.zeros((), dtype=torch.float32)
        assert_agree(
            (actual, gradients(actual, inputs), single),
            (expected, gradients(expected, inputs), single),
            ulps=500,
        )
