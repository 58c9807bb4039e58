"""Runs cases: prepares each library's call, and gathers times, the copy floor and memory.

The copy floor is the time of ``Tensor.copy_`` between two existing buffers, sized so that it reads and writes
as many bytes in all as our call's operands and outputs hold.

On a GPU, a peer that refuses the batch, or loops over it, is timed on a leading slice. Times are compared per
matrix, and the report marks those that come from a slice.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import memory, timing
from .cases import Case, make_operands
from .peers import OURS, Call, Peer, UnsupportedError, count_bytes

FLOOR = "copy floor"
FIRST_SLICE = 256
SLICE_GROWTH = 4
SLICE_SECONDS = 0.25  # A call this long gains nothing per matrix from a longer batch.


@dataclass(frozen=True)
class Measurement:
    time: timing.Timing
    matrices: int  # Fewer than the case's batch when a slice was timed.
    bytes_read: int
    bytes_written: int
    peak_bytes: int | None

    @property
    def ns_per_matrix(self) -> float:
        return 1e9 * self.time.median / self.matrices

    @property
    def scratch_bytes(self) -> int | None:
        return None if self.peak_bytes is None else max(0, self.peak_bytes - self.bytes_written)


@dataclass
class Result:
    case: Case
    measurements: dict[str, Measurement] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)  # Why a peer has no measurement.

    @property
    def ours(self) -> Measurement:
        return self.measurements[OURS]

    @property
    def rivals(self) -> list[str]:
        """The peers that were measured, fastest first."""
        names = (name for name in self.measurements if name not in (OURS, FLOOR))
        return sorted(names, key=lambda name: self.measurements[name].ns_per_matrix)

    def speedup(self, name: str) -> float:
        return self.measurements[name].ns_per_matrix / self.ours.ns_per_matrix

    @property
    def disturbed(self) -> bool:
        return any(each.time.disturbed for each in self.measurements.values())

    def is_sliced(self, name: str) -> bool:
        return self.measurements[name].matrices < self.case.batch


class Entry:
    """A call that has been made once, so that it is warm and the size of its outputs is known."""

    def __init__(self, peer: Peer, call: Call, matrices: int) -> None:
        self.peer, self.call, self.matrices = peer, call, matrices
        self.run = self.run_and_wait if peer.device == "cuda" else call.run
        self.bytes_written = count_bytes(self.run())

    def run_and_wait(self) -> Any:
        outputs = self.call.run()
        self.peer.wait()
        return outputs


def enter(peer: Peer, case: Case, operands: Sequence[Tensor]) -> Entry:
    return Entry(peer, peer.prepare(case, operands), case.batch)


def enter_longest_slice(peer: Peer, case: Case, operands: Sequence[Tensor]) -> Entry:
    """Lengthens the slice until it is the whole batch, or is refused, or takes long enough."""

    def enter_slice(length: int) -> Entry:
        return Entry(peer, peer.prepare(case, [operand[:length] for operand in operands]), length)

    entry = enter_slice(FIRST_SLICE)
    growth = SLICE_GROWTH
    while growth > 1 and entry.matrices < case.batch and timing.sample(entry.run, 0) < SLICE_SECONDS:
        try:
            entry = enter_slice(min(case.batch, entry.matrices * growth))
        except (RuntimeError, MemoryError):
            growth //= 2
    return entry


def enter_floor(ours: Entry) -> Entry:
    words = max(1, (ours.call.bytes_read + ours.bytes_written) // 8)
    source = torch.ones(words, dtype=torch.float32, device=ours.peer.device)
    return Entry(ours.peer, Call(partial(source.clone().copy_, source), source.nbytes), ours.matrices)


@contextlib.contextmanager
def torch_threads(count: int) -> Iterator[None]:
    previous = torch.get_num_threads()
    torch.set_num_threads(count or previous)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


@dataclass(frozen=True)
class Bench:
    peers: Sequence[Peer]  # Ours is the first.
    device: str
    budget: float
    with_memory: bool = True

    def measure(self, case: Case) -> Result:
        """Every library on one case. A peer that fails is recorded as absent; a failure of ours is raised."""
        with torch_threads(case.threads):
            return self._measure(case)

    def _measure(self, case: Case) -> Result:
        result = Result(case)
        operands = make_operands(case, self.device)
        ours, *rivals = self.peers
        entries = {OURS: enter(ours, case, operands)}
        entries[FLOOR] = enter_floor(entries[OURS])
        may_slice = self.device == "cuda" and case.batch > FIRST_SLICE
        for peer in rivals:
            try:
                entries[peer.name] = (enter_longest_slice if may_slice else enter)(peer, case, operands)
            except UnsupportedError as error:
                result.absent[peer.name] = str(error)
            except (RuntimeError, ValueError, TypeError, AttributeError, MemoryError) as error:
                result.absent[peer.name] = f"{type(error).__name__}: {error}".splitlines()[0]
        result.measurements = dict(zip(entries, self.race(list(entries.values())), strict=True))
        return result

    def compare(self, *cases: Case) -> list[Measurement]:
        """Ours alone on several cases, which take turns as libraries do."""
        return self.race([enter(self.peers[0], case, make_operands(case, self.device)) for case in cases])

    def race(self, entries: Sequence[Entry]) -> list[Measurement]:
        times = timing.race(
            [timing.Contender(entry.run, entry.peer.runtime) for entry in entries], self.budget
        )
        return [
            Measurement(
                time,
                entry.matrices,
                entry.call.bytes_read,
                entry.bytes_written,
                memory.peak_bytes(entry.run, self.device, entry.peer.runtime) if self.with_memory else None,
            )
            for entry, time in zip(entries, times, strict=True)
        ]
