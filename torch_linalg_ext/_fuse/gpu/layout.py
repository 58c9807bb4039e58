"""Where a generated kernel finds everything: what its text and its launches must agree on."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..form.nodes import TRUE, Buffer
from ..form.statements import Form, Output, Statement, reads, walk

THREADS, WARP = 64, 32

# How an input comes: contiguous, with its strides as arguments, or as the arguments themselves.
DENSE, STRIDED, BY_VALUE = range(3)

_MOST_INLINE = 200  # statements of the setup that each thread repeats; a longer one gets a launch of its own
_MOST_LOCAL = 64  # words of scratch in a thread's own memory
_MOST_BY_WARPS = 1 << 17  # words of a sum of which each warp has its own copy


class Variant(NamedTuple):
    inputs: tuple[int, ...]
    is_deterministic: bool


def _additions(
    statements: Sequence[Statement], form: Form, steps: int = 1, is_together: bool = True
) -> Iterator[tuple[Buffer, int, bool]]:
    """Each buffer that a statement adds to, how often at most, and whether a whole warp adds to one word."""
    for op, _, operands, detail, _ in statements:
        if op == "loop":
            is_alike = {detail.enter, detail.again} <= form.uniform | {TRUE}
            yield from _additions(detail.body, form, steps * detail.length, is_together and is_alike)
        elif op == "add_to":
            yield detail.buffer, steps, is_together and operands[0] in form.uniform


def _starts(sizes: dict[Buffer, int]) -> tuple[dict[Buffer, int], int]:
    *starts, total = itertools.accumulate(sizes.values(), initial=0)
    return dict(zip(sizes, starts, strict=True)), total


class Layout:
    def __init__(self, form: Form) -> None:
        self.form = form
        self.addressed = {buffer.position for buffer in form.buffers("input")}
        self.used = sorted(self.addressed | {position for position, _ in form.words.values()})
        self.own_outputs = [y for y in form.outputs if not y.is_summed]

        # Real sums are formed by warps, in a fixed order, where they can be. The rest are totals in one
        # place.
        additions = list(_additions(form.body, form))
        apart = {buffer for buffer, _, is_together in additions if not is_together}
        summed = [y for y in form.outputs if y.is_summed]

        def is_by_warps(y: Output) -> bool:
            return (
                y.buffer.dtype.is_floating_point
                and y.buffer not in apart
                and y.buffer.words <= _MOST_BY_WARPS
            )

        self.by_warps, self.warp_words = _starts({y.buffer: y.buffer.words for y in summed if is_by_warps(y)})
        rest = sorted(
            (y.buffer for y in summed if not is_by_warps(y)), key=lambda x: not x.dtype.is_floating_point
        )
        self.totals, self.total_words = _starts({buffer: buffer.words for buffer in rest})
        self.real_words = sum(
            buffer.words for buffer in rest if buffer.dtype.is_floating_point
        )  # which come first
        real = {
            y.buffer: len(y.words or ())
            for y in summed
            if y.buffer in self.totals and y.buffer.dtype.is_floating_point
        }
        self.terms = sum(real.values()) + sum(
            steps for buffer, steps, _ in additions if buffer in real
        )  # of an item

        # Scratch is in bytes, of which each buffer has a multiple of 8 for each item.
        scratch = {x: math.ceil(x.words * x.dtype.itemsize / 8) * 8 for x in form.buffers("scratch")}
        self.local = [x for x in scratch if x not in form.shared_scratch and x.words <= _MOST_LOCAL]
        self.scratch, self.scratch_bytes = _starts(
            {x: size for x, size in scratch.items() if x not in form.shared_scratch and x not in self.local}
        )
        self.shared_scratch, first = _starts(
            {x: size for x, size in scratch.items() if x in form.shared_scratch}
        )

        setup = list(walk(form.setup))
        self.has_setup = (
            len(setup) > _MOST_INLINE or first > 0 or any(x.op in ("loop", "call") for x in setup)
        )
        made = {x for one in form.setup for x in (one.detail.carried if one.op == "loop" else one.results)}
        read = [
            *(x for one in form.body for x in reads(one)),
            *form.signals.values(),
            *(x for y in form.outputs for x in y.words or ()),
        ]
        handed = [x for x in dict.fromkeys(read) if x in made and self.has_setup]
        self.handed = {x: first + 8 * i for i, x in enumerate(handed)}  # from the setup's launch, in bytes
        self.once_bytes = first + 8 * len(handed)
