"""The grids of cases, and how the command line's filters choose among them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from .cases import (
    CORE_OPS,
    DTYPES,
    ELEMENT,
    OPS,
    PASSES,
    PLAIN_OPS,
    SKINNY_SHAPES,
    Case,
    Shape,
    is_defined,
    usual_batch,
)

USUAL = 0  # Stands for the batch at which the bars are set, which depends on the shape.
USUAL_ELEMENTS = {"cpu": 4_000_000, "cuda": 2**26}
# A case with more entries than this is left out: the peers' temporaries would need many gigabytes.
MOST_ENTRIES = {"cpu": 2**24, "cuda": 2**28}


@dataclass(frozen=True)
class Grid:
    """Values for each axis. As a filter, an empty axis admits every value."""

    ops: Sequence[str] = ()
    shapes: Sequence[Shape] = ()
    dtypes: Sequence[str] = ()
    batches: Sequence[int] = ()
    passes: Sequence[str] = ()

    def overridden_by(self, other: "Grid") -> "Grid":
        return Grid(**{axis: values or getattr(self, axis) for axis, values in vars(other).items()})

    def admits(self, case: Case, device: str) -> bool:
        """Naming an op admits its ``_ex`` form too."""
        batches = [resolve_batch(batch, case.op, case.shape, device) for batch in self.batches]
        return (
            (not self.ops or case.op in self.ops or case.op.removesuffix("_ex") in self.ops)
            and (not self.shapes or case.shape in self.shapes)
            and (not self.dtypes or case.dtype in self.dtypes)
            and (not batches or case.batch in batches)
            and (not self.passes or case.direction in self.passes)
        )

    def cases(self, device: str) -> list[Case]:
        cases = (
            Case(op, shape, dtype, resolve_batch(batch, op, shape, device), direction)
            for dtype, direction, op in itertools.product(self.dtypes, self.passes, self.ops)
            for shape in ([ELEMENT] if OPS[op].elementwise else self.shapes)
            for batch in self.batches
        )
        return list(filter(is_defined, dict.fromkeys(cases)))


def resolve_batch(batch: int, op: str, shape: Shape, device: str) -> int:
    if batch != USUAL:
        return batch
    return USUAL_ELEMENTS[device] if OPS[op].elementwise else usual_batch(shape, device)


def squares(*sizes: int) -> tuple[Shape, ...]:
    return tuple((n, n) for n in sizes)


@dataclass(frozen=True)
class Suite:
    summary: str
    grid: Grid
    budget: float = 0.1  # Seconds for each library in each case.
    peers: Sequence[str] = ()  # Empty for all that run on the device.


MATRIX_OPS = tuple(name for name in PLAIN_OPS if not OPS[name].elementwise)

SUITES = {
    "quick": Suite(
        "the main ops at four sizes, float32, forward (about a minute)",
        Grid(CORE_OPS, squares(3, 8, 16, 32), ["float32"], [USUAL], ["forward"]),
    ),
    "full": Suite(
        "every op, four dtypes, batches from 1 to a million, both passes (hours, unless filtered)",
        Grid(PLAIN_OPS, squares(2, 3, 4, 8, 16, 32) + SKINNY_SHAPES, DTYPES, [1, 64, 4096, 10**6], PASSES),
    ),
    "sweep": Suite(
        "every size from 2 to 32 and skinny shapes, four dtypes: cliffs and lost cells (long; try --ops)",
        Grid(MATRIX_OPS, squares(*range(2, 33)) + SKINNY_SHAPES, DTYPES, [64, 256], ["forward"]),
        budget=0.015,
        peers=["torch"],
    ),
    "bars": Suite("every speed target, met or missed (a few minutes with --peers torch)", Grid()),
}
