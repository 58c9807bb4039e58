"""`python -m benchmarks.gpu_programs`: what whole programs gain on a GPU from each way in.

A figure is the median wall time of forward plus backward in float32, with the GPU waited for after every
call. Each way's answer is first compared with torch's.
"""

import contextlib
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

import torch_linalg_ext
from torch_linalg_ext import fuse

from . import timing, workloads
from .fused import PROGRAMS, check_answers
from .report import table
from .ways import with_our_import

BATCHES = (1024, 16384, 262144)
SAMPLES, SAMPLE_SECONDS = 3, 0.03


@contextlib.contextmanager
def _enabled() -> Iterator[None]:
    torch_linalg_ext.enable()
    try:
        yield
    finally:
        torch_linalg_ext.disable()


def _milliseconds(step: Callable[[], object]) -> float:
    def run() -> None:
        step()
        torch.cuda.synchronize()

    run()
    return 1e3 * statistics.median(timing.sample(run, SAMPLE_SECONDS) for _ in range(SAMPLES))


def rows(name: str, workload: workloads.Workload) -> Iterator[list[str]]:
    fused = replace(workload, function=fuse(workload.function, workload.in_dims, strict=True))
    ways = [
        (workload, with_our_import),
        (workload, _enabled),
        (fused, contextlib.nullcontext),
    ]
    for batch in BATCHES:
        inputs = workload.on("cuda", batch)
        step = partial(workloads.forward_and_backward, inputs=inputs)
        expected, theirs = step(workload), _milliseconds(partial(step, workload))
        cells = []
        for program, context in ways:
            with context():
                check_answers(step(program), expected)
                cells.append(f"{theirs / _milliseconds(partial(step, program)):.1f}x")
        yield [name, f"{batch:,}", f"{theirs:.1f}", *cells]


def main() -> None:
    torch.manual_seed(0)
    found = [row for name, workload in PROGRAMS.items() for row in rows(name, workload)]
    print(table(["Program", "Batch", "torch (ms)", "The import", "`enable()`", "`fuse`"], found))


if __name__ == "__main__":
    main()
