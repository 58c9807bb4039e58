"""Wall time on a machine that is not quiet, by one method for every library.

- Each contender is called before the clock starts, to compile, to load code and to fill caches.
- A sample is a loop of whole calls, the allocation and release of their outputs included. The loops of all
  contenders last about equally long (or one call, if that is longer), so that a fast call cannot slip
  between interruptions that a slow one has to sit through. On a GPU, every call is waited for.
- The contenders take turns, in several rounds, so that a noisy spell falls on all of them. Each has the same
  budget of time, and takes at least one sample in every round.
- Thread pools spin for a while after their work is done, and take a core from whoever runs next. So when the
  turn passes to another runtime, the process sleeps until its threads are idle.
- When two of torch's threads have to share a core, each parallel region stalls for milliseconds, which would
  flatter any call that has none. A turn waits briefly for that to pass, and a figure none of whose turns was
  free of it is marked as disturbed.
- Each turn starts with a warm-up that is not counted, unless one call is long enough not to need it.
- The figure is the median sample. The best is kept beside it.

A case may set torch's number of threads, which is ours too. JAX and NumPy keep their own; ``taskset``
restricts all alike. Inputs that fit in a cache are warm in it.
"""

import gc
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

ROUNDS = 3
SAMPLES_PER_ROUND = 4  # When calls are short enough.
IDLE_PROBE_SECONDS = 0.01  # Other threads' CPU time is brought up to date only at scheduler ticks.
IDLE_PROBES = 30
WAKE_SECONDS = 0.01  # After a sleep, cores and thread pools take a while to reach full speed.
LONG_CALL_SECONDS = 0.03  # A cold start is a negligible part of a call this long.
STALL_PROBE_ELEMENTS = 2**17  # Enough for torch to use threads; filled in microseconds.
STALL_PROBES = 16  # Stalls come and go, so all of these must be quick.
STALL_SECONDS = 0.001
STALL_PATIENCE_SECONDS = 0.1


@dataclass(frozen=True)
class Contender:
    run: Callable[[], object]
    runtime: str


@dataclass(frozen=True)
class Timing:
    """Seconds per call."""

    best: float
    median: float
    samples: int
    disturbed: bool = False


def wait_until_idle() -> None:
    for _ in range(IDLE_PROBES):
        before = time.process_time()
        time.sleep(IDLE_PROBE_SECONDS)
        if time.process_time() - before < IDLE_PROBE_SECONDS / 10:
            return


def sample(run: Callable[[], object], seconds: float) -> float:
    """The mean time of a call, over a loop that lasts at least ``seconds``."""
    calls, start = 0, time.perf_counter()
    while True:
        run()
        calls += 1
        elapsed = time.perf_counter() - start
        if elapsed >= seconds:
            return elapsed / calls


def threads_run_freely(patience: float) -> bool:
    """Whether a trivial parallel region of torch's is quick, now or within ``patience`` seconds."""
    probe = torch.empty(STALL_PROBE_ELEMENTS).zero_
    deadline = time.perf_counter() + patience
    while any(sample(probe, 0) > STALL_SECONDS for _ in range(STALL_PROBES)):
        if time.perf_counter() > deadline:
            return False
    return True


def take_turn(run: Callable[[], object], seconds: float, warm_up: float) -> list[float]:
    first = sample(run, warm_up)
    if first > max(seconds, LONG_CALL_SECONDS):
        return [first]
    samples: list[float] = []
    deadline = time.perf_counter() + seconds
    while not samples or time.perf_counter() < deadline:
        samples.append(sample(run, seconds / SAMPLES_PER_ROUND))
    return samples


def race(contenders: Sequence[Contender], budget: float) -> list[Timing]:
    """Times contenders that have been called once already, for about ``budget`` seconds each."""
    samples: list[list[float]] = [[] for _ in contenders]
    undisturbed = [False] * len(contenders)
    runtime = contenders[-1].runtime
    gc.disable()
    try:
        for _ in range(ROUNDS):
            for index, contender in enumerate(contenders):
                warm_up = 0.0
                if contender.runtime != runtime:
                    wait_until_idle()
                    runtime, warm_up = contender.runtime, WAKE_SECONDS
                free = runtime != "torch" or threads_run_freely(STALL_PATIENCE_SECONDS)
                samples[index] += take_turn(contender.run, budget / ROUNDS, warm_up)
                undisturbed[index] |= free and (runtime != "torch" or threads_run_freely(0))
    finally:
        gc.enable()
    return [
        Timing(min(taken), statistics.median(taken), len(taken), not free)
        for taken, free in zip(samples, undisturbed, strict=True)
    ]
