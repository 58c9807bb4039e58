"""The tests' hold on the plan, which csrc/bindings/plan.cpp makes: a switch, and a record of what ran."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from . import direct, native

ATEN = "aten"


class Ran(NamedTuple):
    kernel: str
    backend: str  # ATEN if the plan left the call to it
    scheme: str  # "unrolled" or "looped" on the CPU, "thread", "lockstep" or "team" on a GPU


insisting = False
record: list[Ran] | None = None
precompiler: Any = None  # within `precompile`, it is told of every call


@contextlib.contextmanager
def forced(backend: str | None = None, *, insist: bool = False) -> Iterator[list[Ran]]:
    """Sends CPU tensors to the named library, or to ATEN, in every thread, and yields the list of what runs.

    With `insist`, a kernel takes every size that it can, even where ATen is faster.
    """
    global insisting, record
    previous = native.for_cpu, insisting, record
    if backend is not None:
        native.for_cpu = None if backend == ATEN else native.load(backend)
    insisting, record = insist, []
    try:
        with direct.looking_on():
            yield record
    finally:
        native.for_cpu, insisting, record = previous
