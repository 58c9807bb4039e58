"""Runs code in the caller's thread, but outside the transforms, tracers, modes and autocast around it."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .._dispatch import private, thread


class _Thread(threading.local):
    recorder: Any = None  # of the function that this thread is tracing
    # Of the node of a graph that is running:
    place = ""  # the user's file and line
    is_backward = False  # whether it was recorded in a backward pass


current = _Thread()


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Grad mode is on inside."""
    states = [(state, vars(state).copy()) for state in (current, thread.current)]
    try:
        for state, _ in states:
            vars(state).clear()
        with (
            private.outside_transforms(),
            torch.enable_grad(),
            private.set_forward_grad_enabled(True),
            torch.autograd.set_multithreading_enabled(False),  # or a GPU's backward pass leaves this thread
        ):
            yield
    finally:
        for state, before in states:
            vars(state).clear()
            vars(state).update(before)


def autocasts() -> tuple[tuple[str, torch.dtype], ...]:
    """The kinds of device for which autocast is on, and its dtypes."""
    if not private.is_any_autocast_enabled():
        return ()
    kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu"))
    return tuple((kind, torch.get_autocast_dtype(kind)) for kind in kinds)


@contextlib.contextmanager
def under_autocast(casts: Sequence[tuple[str, torch.dtype]]) -> Iterator[None]:
    """Without its cache, which would hide casts from a trace."""
    with contextlib.ExitStack() as stack:
        for kind, dtype in casts:
            stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
        yield
