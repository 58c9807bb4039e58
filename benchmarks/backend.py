"""`python -m benchmarks.backend`: unedited programs under the backend of torch.compile.

Everything is float32 on one thread, forward and backward. The contenders take turns, and a figure is the
median of the process's CPU time. Each answer is first compared with eager torch's. A first call is timed by
the clock, in a new process with empty caches, since Inductor's compiler runs in processes of its own.
"""

import argparse
import functools
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from torch_linalg_ext import fuse

from . import workloads
from .fused import PROGRAMS, race
from .workloads import Workload

OURS = "torch_linalg_ext"
BATCH, POINTS = 16384, 16384
IN_INDUCTOR = ("splatting",)  # it takes minutes to compile the others


def triangulation() -> Workload:
    from kornia.geometry import triangulate_points

    def inputs(count: int) -> tuple[Tensor, ...]:
        first, second = torch.eye(3, 4)[None], torch.eye(3, 4)[None]
        second[..., 0, 3] = -1
        scene = torch.cat(
            [torch.randn(1, count, 2), 4 + torch.rand(1, count, 1), torch.ones(1, count, 1)], -1
        )
        seen = (scene @ first.mT, scene @ second.mT)
        images = (x[..., :2] / x[..., 2:] + 1e-3 * torch.randn(1, count, 2) for x in seen)
        return first, second.requires_grad_(), *(x.requires_grad_() for x in images)

    return Workload(lambda *args: (triangulate_points(*args),), inputs, ())


def perceptron(x: Tensor, *parameters: Tensor) -> tuple[Tensor]:
    for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
        x = torch.nn.functional.gelu(torch.nn.functional.linear(x, weight, bias))
    return (x,)


def _perceptron_inputs(batch: int) -> tuple[Tensor, ...]:
    sizes = (16, 64, 64, 8)
    shapes = (shape for n, m in itertools.pairwise(sizes) for shape in ((m, n), (m,)))
    return torch.randn(batch, sizes[0]), *((0.2 * torch.randn(shape)).requires_grad_() for shape in shapes)


MODELS = {
    "MLP, 256 rows": (Workload(perceptron, _perceptron_inputs, ()), 256),
    "transformer, 16 sequences": (workloads.TRANSFORMER, 16),
}


def _compiled(workload: Workload, backend: str) -> Callable[..., Any]:
    return torch.compile(workload.function, backend=backend, dynamic=False)


def _race(workload: Workload, batch: int, others: Sequence[Callable[..., Any]]) -> list[float]:
    """Eager torch comes first."""
    inputs = workload.inputs(batch)
    every = [workload, *(replace(workload, function=function) for function in others)]
    return race([functools.partial(workloads.forward_and_backward, each, inputs) for each in every])


def _programs(in_inductor: Sequence[str]) -> Iterator[str]:
    yield "| ns per item | Batch | eager | Inductor | `fuse` | backend | Against eager | Against `fuse` |"
    yield "| --- | ---: | ---: | ---: | ---: | ---: | ---: | ---: |"
    cases = [(name, workload, BATCH) for name, workload in PROGRAMS.items()]
    for name, workload, batch in (*cases, ("kornia's `triangulate_points`", triangulation(), POINTS)):
        others = {"backend": _compiled(workload, OURS)}
        if workload.in_dims:
            others["fuse"] = fuse(workload.function, workload.in_dims, strict=True)
        if name in in_inductor:
            others["inductor"] = _compiled(workload, "inductor")
        seconds = dict(zip(("eager", *others), _race(workload, batch, list(others.values())), strict=True))
        columns = ("eager", "inductor", "fuse", "backend")
        cells = [f"{1e9 * seconds[each] / batch:,.0f}" if each in seconds else "-" for each in columns]
        gain, share = (seconds.get(each, 0) / seconds["backend"] for each in ("eager", "fuse"))
        cells += f"{gain:.1f}x", f"{share:.0%}" if share else "-"
        yield f"| {name} | {batch:,} | {' | '.join(cells)} |"


def _models() -> Iterator[str]:
    yield "| Microseconds per step | eager | `aot_eager` | backend | Against `aot_eager` |"
    yield "| --- | ---: | ---: | ---: | ---: |"
    for name, (workload, batch) in MODELS.items():
        seconds = _race(workload, batch, [_compiled(workload, backend) for backend in ("aot_eager", OURS)])
        share, times = seconds[1] / seconds[2], " | ".join(f"{1e6 * each:,.0f}" for each in seconds)
        yield f"| {name} | {times} | {share:.0%} |"


def _first_call(name: str, backend: str) -> float:
    workload = replace(PROGRAMS[name], function=_compiled(PROGRAMS[name], backend))
    inputs, start = workload.inputs(BATCH), time.perf_counter()
    workloads.forward_and_backward(workload, inputs)
    return time.perf_counter() - start


def _first_calls(in_inductor: Sequence[str]) -> Iterator[str]:
    """Inductor's cache then serves the races."""
    yield "| First call, seconds | Inductor | backend |"
    yield "| --- | ---: | ---: |"

    def seconds(name: str, backend: str) -> float:
        command = [sys.executable, "-m", __spec__.name, "--first-call", name, backend]
        return float(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout)

    for name in in_inductor:
        ours, theirs = seconds(name, OURS), seconds(name, "inductor")
        yield f"| {name} | {theirs:.1f} | {ours:.1f} |"


def tables(in_inductor: Sequence[str] = IN_INDUCTOR) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=cache):
        for table in (_first_calls(in_inductor), _programs(in_inductor), _models()):
            yield from (*table, "")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.backend", description=__doc__)
    parser.add_argument(
        "--inductor",
        nargs="*",
        default=IN_INDUCTOR,
        choices=PROGRAMS,
        help=f"the programs that Inductor compiles too; by default {IN_INDUCTOR[0]}",
    )
    parser.add_argument("--first-call", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if options.first_call:
        print(_first_call(*options.first_call))
        return
    for line in tables(options.inductor):
        print(line, flush=True)


if __name__ == "__main__":
    main()
