"""Random programs for a batch beside eager mode. `make test-long` runs many more."""

import os
import random

import pytest
import torch

from torch_linalg_ext._backend import axes

from . import generator
from .oracle import check, compiled, fused_ops

pytestmark = pytest.mark.usefixtures("fuses_all")

MORE = 50 if os.environ.get("TORCH_LINALG_EXT_LONG") else 1
BATCHES = [(3,), (40,), (3, 3), (1,), (6,), (2, 35), (9,), (36, 1)]


def made(seed, batch, device="cpu"):
    torch.manual_seed(seed)
    torch.compiler.reset()
    inputs = generator.inputs(batch, device)
    function, text = generator.program(seed, inputs)
    print(f"seed {seed}, batch {batch}\n{text}")
    return function, inputs


def fused_count(seeds, device="cpu"):
    count = 0
    for seed in seeds:
        function, inputs = made(seed, BATCHES[seed % len(BATCHES)], device)
        count += len(fused_ops(check(function, *inputs)))
    return count


@pytest.mark.parametrize("group", range(MORE))
def test_values_gradients_and_layouts(backend, group):
    seeds = range(100 * group, 100 * group + (1 if backend.emulated else 10))
    assert fused_count(seeds, backend.device) >= 2 * len(seeds) - 2


@pytest.mark.parametrize("group", range(MORE))
def test_any_guess_of_the_batch_is_safe(monkeypatch, group):
    """Every axis is the batch's or the item's by chance, so only the check of independence keeps it right."""

    def guess(self, ops, _):
        choices = random.Random(len(ops))
        for axis in dict.fromkeys(axis for x in list(self._dims) for axis in self._all(x)):
            if axis.size <= 9 and choices.random() < 0.6:
                self._demote(axis)

    monkeypatch.setattr(axes.Axes, "_choose", guess)
    monkeypatch.setattr(axes.Axes, "_spare_copies", lambda *_: None)
    assert fused_count(range(100 * group + 20, 100 * group + 32)) >= 12


@pytest.mark.parametrize("group", range(MORE))
def test_a_batch_that_changes(group):
    count = 0
    for seed in range(100 * group + 40, 100 * group + 42):
        sizes = [(5,), (3,), (12,)] if seed % 3 else [(2, 6), (3, 3), (4, 2)]
        function, inputs = made(seed, sizes[0])
        run = compiled(function, dynamic=bool(seed % 2) or None)
        for inputs in map(generator.inputs, sizes):
            if generator.accepts(function, inputs):
                count += len(fused_ops(check(function, *inputs, run=run)))
    assert count
