"""`report`: which calls of torch were routed to our kernels, and why the others were not."""

import collections
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from .._dispatch import direct, thread

Shapes = tuple[tuple[int | str, ...], ...]

_LOCK = threading.Lock()
listening: list["Report"] = []  # routing reads this before it describes a call


class Calls(NamedTuple):
    """The calls of one op with the same shapes and dtype."""

    op: str
    shapes: Shapes  # of the tensor arguments; a size that torch.compile keeps symbolic is its name
    dtype: str
    ours: int
    torch: int
    reasons: dict[str, int]  # why those stayed with torch, and how often


class Region(NamedTuple):
    """Calls that the backend of torch.compile runs as one program."""

    batch: tuple[int | str, ...]  # the sizes of its axes; a symbolic one is its name
    ops: tuple[str, ...]  # without views and constants
    start: str  # the file and line of the first op
    end: str


class Boundary(NamedTuple):
    """A call that the backend leaves to torch."""

    op: str
    place: str  # the file and line
    reason: str


@dataclass(eq=False)
class Graph:
    regions: list[Region]
    boundaries: list[Boundary]


class Report:
    """Counts the calls that `enable` or `override` sees, in every thread, while its block runs, and lists
    what the backend has made of the compiled graphs that run in it."""

    def __init__(self) -> None:
        self._counts: dict[tuple[str, Shapes, str], collections.Counter[str | None]] = {}
        self._graphs: dict[Graph, None] = {}

    def __enter__(self) -> "Report":
        with _LOCK:
            listening.append(self)
            direct.onlookers.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        with _LOCK:
            listening.remove(self)
            direct.onlookers.remove(self)

    @property
    def rows(self) -> list[Calls]:
        """One for each op, shape and dtype: by op, and the most frequent first."""
        with _LOCK:
            counts = {key: dict(outcomes) for key, outcomes in self._counts.items()}
        rows = []
        for key, outcomes in counts.items():
            reasons = {reason: count for reason, count in outcomes.items() if reason is not None}
            rows.append(Calls(*key, outcomes.get(None, 0), sum(reasons.values()), reasons))
        return sorted(rows, key=lambda row: (row.op, -row.ours - row.torch))

    @property
    def regions(self) -> list[Region]:
        with _LOCK:
            return [region for graph in self._graphs for region in graph.regions]

    @property
    def boundaries(self) -> list[Boundary]:
        """Each once, however often its line runs."""
        with _LOCK:
            return list(dict.fromkeys(boundary for graph in self._graphs for boundary in graph.boundaries))

    def __str__(self) -> str:
        return "\n".join([self._calls(), *self._compiled()])

    def _compiled(self) -> Iterator[str]:
        regions, boundaries = self.regions, self.boundaries
        if self._graphs:
            ops = sum(len(region.ops) for region in regions)
            yield f"torch.compile: {len(self._graphs)} graphs ran, with {ops} ops in {len(regions)} regions."
        for batch, names, start, end in regions:
            sizes = " x ".join(map(str, batch)) or 1
            yield f"region: {len(names)} ops on a batch of {sizes}, from {start} to {end}"
        for op, place, reason in boundaries:
            yield f"boundary: {op} at {place}: {reason}"

    def _calls(self) -> str:
        rows = self.rows
        ours, left = sum(row.ours for row in rows), sum(row.torch for row in rows)
        summary = f"torch_linalg_ext: {ours} calls were ours, and {left} stayed with torch."
        if not rows:
            return summary
        table = [("op", "shapes", "dtype", "ours", "torch", "why"), *map(_cells, rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = (
            "  ".join(
                f"{cell:{side}{width}}" for cell, side, width in zip(cells, "<<<>><", widths, strict=True)
            )
            for cells in table
        )
        return "\n".join([summary, *map(str.rstrip, lines)])


def _cells(row: Calls) -> tuple[str, ...]:
    shapes = ", ".join("x".join(map(str, shape)) or "()" for shape in row.shapes)
    several = len(row.reasons) > 1
    why = "; ".join(f"{reason} ({count})" if several else reason for reason, count in row.reasons.items())
    return row.op, shapes, row.dtype, str(row.ours), str(row.torch), why


def _shape(x: Tensor) -> tuple[int | str, ...]:
    return ("nested",) if x.is_nested else tuple(size if type(size) is int else str(size) for size in x.shape)


def record(op: str, args: Sequence[Any], reason: str | None) -> None:
    """Counts a call: as ours, or as torch's if there is a reason."""
    if reason and thread.current.is_declined:
        return
    tensors = [x for x in args if isinstance(x, Tensor)]
    key = op, tuple(map(_shape, tensors)), str(tensors[0].dtype).removeprefix("torch.") if tensors else ""
    with _LOCK:
        for listener in set(listening):
            listener._counts.setdefault(key, collections.Counter())[reason] += 1


def record_graph(graph: Graph) -> None:
    with _LOCK:
        for listener in listening:
            listener._graphs[graph] = None


def uncounted(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Makes a call that has been counted as torch's. It may come by again further down, but counts once."""
    previous, thread.current.is_declined = thread.current.is_declined, True
    try:
        return function(*args, **kwargs)
    finally:
        thread.current.is_declined = previous


def report() -> Report:
    """A context manager that counts, for each op and shape, the calls that `enable` or `override` routes
    to our kernels and those that stay with torch. Print it, or read its `rows`. For code that the backend
    "torch_linalg_ext" has compiled, it also has `regions` and `boundaries`."""
    return Report()
