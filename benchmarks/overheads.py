"""`python -m benchmarks.overheads`: what routing, guards, traces and NVRTC cost. It needs no GPU.

Figures are of the process's CPU time, on one thread.
"""

import functools
import os
import tempfile
import time
import timeit
import warnings
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from torch_linalg_ext import disable, enable, fuse, linalg
from torch_linalg_ext._cuda.precompile import Precompiler
from torch_linalg_ext._dispatch import direct, plan

from .fused_steps import STEPS
from .report import table

CAPABILITY, TRACED_OPS = 90, 100


def _microseconds(call: Callable[[], Any], count: int) -> float:
    return 1e6 * min(timeit.repeat(call, timer=time.process_time, repeat=7, number=count)) / count


def routing() -> str:
    small, batch, large = torch.eye(3) + 0.1, torch.eye(3) + torch.full((64, 3, 3), 0.1), torch.eye(48) + 0.1
    cases: dict[str, Callable[[], Any]] = {
        "`bmm`, 1 of 3x3": functools.partial(torch.bmm, batch[:1], batch[:1]),
        "`bmm`, 64 of 3x3": lambda: torch.bmm(batch, batch),
        "`bmm`, 1 of 48x48, which stays with torch": functools.partial(torch.bmm, large[None], large[None]),
    }
    for name in ("solve_triangular", "cholesky", "eigh", "inv"):
        options = {"upper": True} if name == "solve_triangular" else {}
        for title, A in (
            ("1 of 3x3", small),
            ("64 of 3x3", batch),
            ("1 of 48x48, which stays with torch", large),
        ):
            operands = (A, A[..., :1].clone()) if options else (A,)
            cases[f"`{name}`, {title}"] = functools.partial(getattr(torch.linalg, name), *operands, **options)
    theirs = [_microseconds(call, 300) for call in cases.values()]
    enable()
    ours = [_microseconds(call, 300) for call in cases.values()]
    disable()
    rows = ([name, f"{x:.1f}", f"{y:.1f}"] for name, x, y in zip(cases, theirs, ours, strict=True))
    return table(["Microseconds for a call", "torch", "Under `enable()`"], rows)


def calls() -> str:
    model, x = nn.Sequential(*(nn.Linear(3, 3) for _ in range(10))), torch.randn(1, 3)
    fused = fuse(lambda x: model(x), strict=True)
    fused(x)
    ((trace,),) = (history.traces for history in fused._histories.values())
    roots = [fused._fn]

    def restless(x: Tensor) -> Tensor:
        for _ in range(TRACED_OPS // 2):
            x = x.sin() * time.time()
        return x

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fuse: restless is traced at every call")
        each_op = _microseconds(functools.partial(fuse(restless, strict=True), x), 5) / TRACED_OPS
    rows = {
        "a call on one item, through a module of ten layers": _microseconds(lambda: fused(x), 1000),
        "of which the checks that nothing has changed": _microseconds(lambda: trace.guard(roots), 1000),
        "each op of a function that is traced at every call": each_op,
    }
    return table(["", "Microseconds"], ([name, f"{figure:.0f}"] for name, figure in rows.items()))


def _compiled(title: str, call: Callable[[], Any]) -> list[str]:
    """The kernels that the call needs, compiled and then read from the cache."""
    found = Precompiler()
    found.sources.clear()
    with mock.patch.object(plan, "precompiler", found), direct.looking_on():
        call()
    seconds = []
    for _ in range(2):
        start = time.process_time()
        for source in found.sources:
            found.runtime.compiler.image(source, CAPABILITY)
        seconds.append(time.process_time() - start)
    return [title, f"{seconds[0]:.1f}", f"{1e3 * seconds[1]:.1f}"]


def _kernels() -> Iterator[list[str]]:
    for name, step in STEPS.items():
        fused = fuse(functools.partial(step.function, torch), step.in_dims, strict=True)
        inputs = [x.requires_grad_(dim == 0) for x, dim in zip(step.inputs(5), step.in_dims, strict=True)]
        outputs = fused(*inputs)
        yield _compiled(f"{name}, fused", functools.partial(fused, *inputs))
        yield _compiled("its backward", functools.partial(torch.autograd.backward, outputs, outputs))
    for name in ("inv", "cholesky", "qr", "eigh", "svd", "eig"):
        for n in (3, 8, 32):
            A = torch.eye(n).expand(1000, n, n)
            yield _compiled(f"`{name}`, {n}x{n}", functools.partial(getattr(linalg, name), A))


def compiling() -> str:
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, TORCH_LINALG_EXT_CACHE=cache):
        return table(["Kernel", "To compile, s", "From the cache, ms"], _kernels())


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(routing(), calls(), compiling(), sep="\n\n")
