"""What the same whole programs gain from each way in: the import, `enable()` and `fuse`."""

import types
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from unittest import mock

import torch

from torch_linalg_ext import fuse, linalg

from . import programs, workloads
from .fused import PROGRAMS
from .measure import torch_threads
from .report import table

BATCH = 8192
_WITH_OUR_LINALG = types.SimpleNamespace(**vars(torch) | {"linalg": linalg})


def with_our_import() -> AbstractContextManager[object]:
    """The workloads call our `linalg` where they name torch's."""
    return mock.patch.object(workloads, "torch", _WITH_OUR_LINALG)


def _speed_ups(workload: workloads.Workload) -> list[str]:
    inputs = workload.inputs(BATCH)
    step = partial(workloads.forward_and_backward, workload, inputs)
    fused = replace(workload, function=fuse(workload.function, workload.in_dims, strict=True))

    def imported() -> object:
        with with_our_import():
            return step()

    ways = [(imported, False), (step, True), (partial(workloads.forward_and_backward, fused, inputs), False)]
    times = (programs.race(step, call, routed, rounds=3) for call, routed in ways)
    return [f"{theirs / ours:.1f}x" for theirs, ours in times]


def measure() -> str:
    torch.manual_seed(0)
    with torch_threads(1):
        rows = [[name, *_speed_ups(workload)] for name, workload in PROGRAMS.items()]
    return table([f"Program, on {BATCH:,} items", "The import", "`enable()`", "`fuse`"], rows)
