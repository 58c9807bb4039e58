"""`python -m benchmarks.fused`: `fuse` beside the same function on a batch in eager torch, against its bars.

Everything is float32 on one thread. The contenders take turns, and a figure is the median of the process's
CPU time, so that other processes count against none. Each answer is first compared with torch's.
"""

import argparse
import functools
import importlib
import os
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torch_linalg_ext import fuse

from . import workloads
from .fused_steps import STEPS, Step

ROUNDS, SLOW_ROUNDS, SLOW_SECONDS = 7, 3, 0.5
SAMPLE_SECONDS = 0.03  # of a loop of calls, or one call if that is longer
LONG_BATCH, PROGRAM_BATCH = 32768, 16384

# For each batch, each step's least speed-up forward, and forward plus backward.
BARS = {
    LONG_BATCH: [(20, 14), (28, 16), (45, 20)],
    256: [(8, 6), (8, 6), (8, 6)],
    1: [(2, 1.5), (2, 1.5), (1.5, 1.5)],
}
PROGRAMS = {
    "Kalman smoother": workloads.KALMAN,
    "FEM steps": workloads.FEM,
    "splatting": workloads.SPLATS,
    "LQR": workloads.LQR,
}
PROGRAM_BAR = 10
FIRST_CALL_BARS = {4: 3, 100: 20}  # for a filter of so many steps, of 29 ops each: seconds

Call = Callable[[], Any]


def _sample(call: Call) -> float:
    calls, start = 0, time.process_time()
    while (elapsed := time.process_time() - start) < SAMPLE_SECONDS:
        call()
        calls += 1
    return elapsed / calls


def check_answers(answers: Sequence[Any], expected: Sequence[Tensor]) -> None:
    """The typical entry must agree: torch's own gradients are noise where singular values nearly meet."""
    for answer, wanted in zip(answers, expected, strict=True):
        error = (torch.from_dlpack(answer.detach() if isinstance(answer, Tensor) else answer) - wanted).abs()
        if not error.median() <= 1e-3 * wanted.abs().mean():
            raise AssertionError(f"an answer is off by {error.median():.2g}")


def race(calls: Sequence[Call]) -> list[float]:
    """The median seconds of each call. The first is torch's."""
    start = time.process_time()
    expected = calls[0]()
    rounds = SLOW_ROUNDS if time.process_time() - start > SLOW_SECONDS else ROUNDS
    for call in calls[1:]:
        check_answers(call(), expected)
    samples = [[_sample(call) for call in calls] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*samples, strict=True)]


def _passes(function: Callable[..., Any], step: Step, inputs: Sequence[Tensor]) -> tuple[Call, Call]:
    """Forward, and forward plus backward with the outputs as their own cotangents."""
    learned = [
        x.detach().requires_grad_(dim is not None) for x, dim in zip(inputs, step.in_dims, strict=True)
    ]
    wanted = [x for x in learned if x.requires_grad]

    def with_backward() -> Any:
        outputs = function(*learned)
        return torch.autograd.grad(outputs, wanted, [y.detach() for y in outputs])

    return lambda: function(*inputs), with_backward


def _row(case: str, seconds: Sequence[float], batch: int, bar: float) -> str:
    theirs, ours = seconds
    times = " | ".join(f"{1e9 * each / batch:,.0f}" for each in seconds)
    return (
        f"| {case} | {batch:,} | {times} | {theirs / ours:.1f}x | {bar}x | {_verdict(theirs / ours >= bar)} |"
    )


def _verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def _speed_ups() -> Iterator[str]:
    yield "| Case | Batch | torch, ns per item | `fuse` | Speed-up | Bar | |"
    yield "| --- | ---: | ---: | ---: | ---: | ---: | --- |"
    for place, (name, step) in enumerate(STEPS.items()):
        eager = functools.partial(step.function, torch)
        functions = eager, fuse(eager, step.in_dims, strict=True)
        for batch, bars in BARS.items():
            inputs = step.inputs(batch)
            pairs = zip(*(_passes(function, step, inputs) for function in functions), strict=True)
            for label, calls, bar in zip((name, f"{name}, with backward"), pairs, bars[place], strict=True):
                yield _row(label, race(calls), batch, bar)
    for name, workload in PROGRAMS.items():
        fused = replace(workload, function=fuse(workload.function, workload.in_dims, strict=True))
        inputs = workload.inputs(PROGRAM_BATCH)
        calls = [
            functools.partial(workloads.forward_and_backward, each, inputs) for each in (workload, fused)
        ]
        yield _row(f"{name}, with backward", race(calls), PROGRAM_BATCH, PROGRAM_BAR)


def _first_calls() -> Iterator[str]:
    yield "| First call | Forward, s | Its backward, s | Bar | |"
    yield "| --- | ---: | ---: | ---: | --- |"
    step = STEPS["Kalman step"]

    def run_filter(x: Tensor, P: Tensor, zs: Tensor, *model: Tensor) -> Tensor:
        for z in zs:
            x, P = step.function(torch, x, P, z, *model)
        return x

    for steps, bar in FIRST_CALL_BARS.items():
        x, P, _, *model = step.inputs(16)
        start = time.process_time()
        y = fuse(run_filter, step.in_dims, strict=True)(
            x, P.requires_grad_(), torch.randn(16, steps, 3, 1), *model
        )
        forward = time.process_time() - start
        y.sum().backward()
        backward = time.process_time() - start - forward
        times = f"{forward:.1f} | {backward:.1f} | {bar} s"
        yield f"| a filter of {steps} steps | {times} | {_verdict(forward < bar)} |"


def _in_jax(step: Step, inputs: Sequence[Tensor]) -> tuple[Call, Call]:
    jax = importlib.import_module("jax")
    mapped, own = jax.vmap(functools.partial(step.function, jax.numpy), step.in_dims), step.in_dims.count(0)

    def with_backward(*arrays: Any) -> Any:
        outputs, pull_back = jax.vjp(lambda *some: mapped(*some, *arrays[own:]), *arrays[:own])
        return pull_back(outputs)

    arrays = [jax.numpy.asarray(x.numpy()) for x in inputs]
    forward, both = jax.jit(mapped), jax.jit(with_backward)
    return lambda: jax.block_until_ready(forward(*arrays)), lambda: jax.block_until_ready(both(*arrays))


def _peers(names: Sequence[str]) -> Iterator[str]:
    yield f"| ns per item, batch {LONG_BATCH:,} | torch | `fuse` | {' | '.join(names)} |"
    yield f"| --- |{' ---: |' * (2 + len(names))}"
    for name, step in STEPS.items():
        eager, inputs = functools.partial(step.function, torch), step.inputs(LONG_BATCH)
        columns: list[Sequence[Call | None]] = [
            _passes(f, step, inputs) for f in (eager, fuse(eager, step.in_dims))
        ]
        for peer in names:
            if peer == "torch.compile":
                columns.append(_passes(torch.compile(eager, dynamic=False), step, inputs))
            elif peer == "JAX":
                columns.append(_in_jax(step, inputs))
            else:
                warp = importlib.import_module(".fused_warp", __package__)
                columns.append((warp.prepared(name, inputs, eager(*inputs)), None))
        for label, calls in zip((name, f"{name}, with backward"), zip(*columns, strict=True), strict=True):
            seconds = race([call for call in calls if call])
            cells = iter(f"{1e9 * each / LONG_BATCH:,.0f}" for each in seconds)
            times = " | ".join(next(cells) if call else "-" for call in calls)
            yield f"| {label} | {times} |"


def tables(peers: Sequence[str] = ()) -> Iterator[str]:
    """The lines of the report, in Markdown."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for table in (_peers(peers),) if peers else (_first_calls(), _speed_ups()):
        yield from table
        yield ""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fused", description=__doc__)
    parser.add_argument(
        "--peers",
        nargs="+",
        default=[],
        choices=["torch.compile", "JAX", "Warp"],
        help="compare with these instead; JAX needs `pip install jax`, and Warp `pip install warp-lang`",
    )
    peers = parser.parse_args().peers
    if "JAX" in peers:  # which has no switch for its number of threads
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    for line in tables(peers):
        print(line, flush=True)


if __name__ == "__main__":
    main()
