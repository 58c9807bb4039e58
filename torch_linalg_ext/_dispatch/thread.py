"""What routing and the layers beneath it tell each other about the call that this thread is making."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any


class _Thread(threading.local):
    wants_torch = False  # a fallback of ours is running, whose calls must reach torch's own kernels
    column_major = False  # kernels are to lay out their matrices as LAPACK does
    launches: list[Any] | None = None  # replay.py is told the request, operands and outputs of each kernel
    tails: list[Any] | None = None  # and of each function that ends a body
    twins: dict[Any, Any] | None = None  # what formulas are to trace in the place of each primitive
    is_asking = False  # a body is running on stand-ins, to find out whether it would take a call
    is_declined = False  # torch is running a call that a report has counted already


current = _Thread()


@contextlib.contextmanager
def on_torch() -> Iterator[None]:
    """Keeps this thread's calls of torch from being routed to us."""
    previous, current.wants_torch = current.wants_torch, True
    try:
        yield
    finally:
        current.wants_torch = previous
