"""`python -m benchmarks.programs`: products, and whole programs under `enable()`, against their bars.

Everything is float32 on one thread. Torch and we take turns, and a figure is the median of the thread's
CPU time, so that other processes count against neither. Torch's turns run under `disable()`.
"""

import gc
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

import torch_linalg_ext
from torch_linalg_ext import linalg

from . import workloads

ROUNDS = 7
SAMPLE_SECONDS = 0.02  # of a loop of calls, or one call if that is longer
LONG_CALL_SECONDS = 0.1
LONG_BATCH = 16384
SWEEP_ENTRIES = 2**20  # in the three operands of a product of the sweep

Call = Callable[[], object]


class Result(NamedTuple):
    case: str
    torch_seconds: float
    our_seconds: float
    bar: float

    @property
    def speed_up(self) -> float:
        return self.torch_seconds / self.our_seconds


def _sample(call: Call) -> float:
    """The first call after a switch refills caches, so it counts only if it is too long to notice."""
    start = time.thread_time()
    call()
    if (elapsed := time.thread_time() - start) > LONG_CALL_SECONDS:
        return elapsed
    calls, start = 0, time.thread_time()
    while (elapsed := time.thread_time() - start) < SAMPLE_SECONDS:
        call()
        calls += 1
    return elapsed / calls


def race(theirs: Call, ours: Call, routed: bool, rounds: int = ROUNDS) -> tuple[float, float]:
    """The median seconds of a call. The first round warms up, and is not counted."""
    samples = []
    for _ in range(1 + rounds):
        torch_seconds = _sample(theirs)
        if routed:
            torch_linalg_ext.enable()
        try:
            samples.append((torch_seconds, _sample(ours)))
        finally:
            torch_linalg_ext.disable()
    torch_samples, our_samples = zip(*samples[1:], strict=True)
    return statistics.median(torch_samples), statistics.median(our_samples)


def _product(case: str, A: torch.Tensor, B: torch.Tensor, bar: float) -> Result:
    torch.testing.assert_close(linalg.matmul(A, B), A @ B, rtol=1e-4, atol=1e-4)
    return Result(case, *race(lambda: A @ B, lambda: linalg.matmul(A, B), routed=False), bar)


def _sweep() -> Iterator[Result]:
    """Shapes on both sides of every crossover, in each layout."""
    squares = [(n, n, n) for n in (2, 4, 12, 16, 32, 64)]
    for m, n, k in [*squares, (3, 3, 1), (32, 32, 1), (1, 16, 1), (3, 100, 3), (100, 3, 3), (3, 3, 100)]:
        batch = SWEEP_ENTRIES // (m * n + n * k + m * k)
        A, B = torch.randn(batch, m, n), torch.randn(batch, n, k)
        layouts = {
            "": (A, B),
            ", B transposed": (A, B.mT.contiguous().mT),
            ", A shared": (A[0], B),
            ", B shared": (A, B[0]),
        }
        for layout, operands in layouts.items():
            yield _product(f"{batch:,} of {m}x{n} times {n}x{k}{layout}", *operands, 0.9)


def products() -> Iterator[Result]:
    for n, bar in ((3, 8), (6, 6), (8, 3)):
        yield _product(f"`matmul`, {LONG_BATCH:,} of {n}x{n}", *torch.randn(2, LONG_BATCH, n, n), bar)
    sweep = list(_sweep())
    worst = min(sweep, key=lambda result: result.speed_up)
    yield worst._replace(case=f"`matmul`, the worst of {len(sweep)} shapes: {worst.case}")


def _program(case: str, workload: workloads.Workload, batch: int, bar: float) -> Result:
    inputs = workload.inputs(batch)

    def step() -> object:
        return workloads.forward_and_backward(workload, inputs)

    return Result(case.format(f"{batch:,}"), *race(step, step, routed=True), bar)


def programs() -> Iterator[Result]:
    cases = [
        ("Kalman filter and smoother, {} filters", workloads.KALMAN, 4096, 3),
        ("Corotated FEM steps, {} elements", workloads.FEM, 8192, 8),
        ("Splat projection, {} Gaussians", workloads.SPLATS, 32768, 3),
        ("LQR, {} systems", workloads.LQR, 1024, 3),
    ]
    for case in cases:
        yield _program(*case)
    short = [*(case[:2] for case in cases), ("`MultivariateNormal`, batch of {}", workloads.NORMAL)]
    for case, workload in short:
        for batch in (64, 256):
            yield _program(case, workload, batch, 1)
    yield _program("Transformer training step, {} sequences", workloads.TRANSFORMER, 16, 0.97)


def measure() -> list[Result]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    gc.disable()
    try:
        return [*products(), *programs()]
    finally:
        gc.enable()
        torch.set_num_threads(threads)


def table(results: list[Result]) -> str:
    lines = [
        "| Case | torch (ms) | ours (ms) | Speed-up | Bar | |",
        "| --- | ---: | ---: | ---: | ---: | --- |",
    ]
    for result in results:
        times = f"{1e3 * result.torch_seconds:.2f} | {1e3 * result.our_seconds:.2f}"
        verdict = "met" if result.speed_up >= result.bar else "**missed**"
        lines.append(f"| {result.case} | {times} | {result.speed_up:.2f}x | {result.bar:g}x | {verdict} |")
    return "\n".join(lines)


def main() -> int:
    results = measure()
    print(table(results))
    return 0 if all(result.speed_up >= result.bar for result in results) else 1


if __name__ == "__main__":
    sys.exit(main())
