"""A loop of a graph (control/loop.py), as a region."""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..control.loop import Loop
from ..form.nodes import INT, TRUE, ZERO_INT, Buffer
from ..graph import Slot, word_dtype
from ..sizes import axis_of
from .arrays import Array
from .contents import Stored, Summed, Term
from .memory import Memory, stand_in


def _words_in(slot: Slot) -> int:
    return torch.Size(slot.shape).numel() * (1 + slot.dtype.is_complex)


def lower_loop(
    memory: Memory, loop: Loop, operands: Sequence[Tensor], run: Callable[[list[Tensor]], Sequence[Tensor]]
) -> list[Tensor]:
    """`run` lowers the body."""
    b, outer = memory.b, memory.b.region
    limit, carries, xs, constants = loop.operands(operands)
    carry_slots, y_slots, sum_slots = loop.results(loop.body.outputs)
    steps = b.apply("min", memory.read(limit).words[0], b.constant(loop.length, INT))
    count = b.constants.get(steps, loop.length)
    ys = [b.buffer("scratch", word_dtype(slot.dtype), loop.length * _words_in(slot)) for slot in y_slots]
    scattered: list[list[Buffer]] = [[] for _ in sum_slots]

    def tensors(slots: Sequence[Slot], words: Sequence[int]) -> list[Tensor]:
        rest = iter(words)
        return [
            memory.tensor(Array(b, *slot, list(itertools.islice(rest, _words_in(slot))))) for slot in slots
        ]

    def body(step: int, carried: list[int]) -> tuple[Sequence[int], int]:
        taken = b.apply("add", step, b.constant(1, INT))
        position = ZERO_INT if loop.length == 1 else b.apply("sub", steps, taken) if loop.reverse else step
        rows = []
        for x in xs:
            axis = axis_of(x.shape[1:])
            rows.append(
                memory.tensor(
                    memory.read(x[0], axis, [Term(position, x.stride(0), len(x))]), x.shape[1:], axis
                )
            )
        new, made, terms = loop.results(run([*tensors(carry_slots, carried[1:]), *rows, *constants]))
        nexts = [taken, *(word for y in new for word in memory.read(y).words)]
        again = nexts[-1] if loop.is_tested else TRUE
        for buffer, y, slot in zip(ys, made, y_slots, strict=True):
            memory.store(buffer, y, [(position, _words_in(slot))])
        for y, buffers in zip(terms, scattered, strict=True):
            nexts += _summed(memory, y, buffers)
        return nexts, again if steps in b.constants else b.apply("and", again, b.apply("lt", taken, steps))

    firsts = [ZERO_INT, *(word for x in carries for word in memory.read(x).words)]
    short = [slot for slot in sum_slots if axis_of(slot.shape) is None]
    if count > 0:
        lasts = b.loop(count, b.apply("lt", ZERO_INT, steps), firsts, body)
    else:
        lasts = [
            *firsts,
            *(b.constant(0, word_dtype(slot.dtype)) for slot in short for _ in range(_words_in(slot))),
        ]
    for buffer in dict.fromkeys(itertools.chain(*scattered)):
        if b.scopes[buffer.node] is not outer:
            b.move_out(buffer)

    stacked = [stand_in((loop.length, *slot.shape), slot.dtype) for slot in y_slots]
    for y, buffer in zip(stacked, ys, strict=True):
        memory.set(y, Stored(b, buffer))
    totals, sums = iter(tensors(short, lasts[len(firsts) :])), []
    for slot, buffers in zip(sum_slots, scattered, strict=True):
        sums.append(
            next(totals) if axis_of(slot.shape) is None else torch.zeros(slot.shape, dtype=slot.dtype)
        )
        memory.set(
            sums[-1], Summed(memory.content(sums[-1]), buffers) if buffers else memory.content(sums[-1])
        )
    is_fixed = steps in b.constants and not loop.is_tested
    taken = Array(b, (), INT, [b.constant(max(count, 0), INT) if is_fixed else lasts[0]])
    return [*tensors(carry_slots, lasts[1 : len(firsts)]), *stacked, *sums, memory.tensor(taken)]


def _summed(memory: Memory, y: Tensor, buffers: list[Buffer]) -> list[int]:
    """Adds one step's term: a short one to new carries, whose next values it returns, and the rest to
    buffers."""
    b = memory.b
    base, own = memory.split_sum(y)
    if y.is_contiguous() and not any(
        buffer.is_read or b.scopes[buffer.node] is not b.region for buffer in own
    ):
        y = base
        buffers += own
    if axis_of(y.shape) is None:
        return [b.apply("add", b.carry(b.constant(0, b.dtypes[x])), x) for x in memory.read(y).words]
    buffer = b.buffer(
        "scratch", word_dtype(y.dtype), _words_in(Slot.of(y)), b.region.parent, accumulates=True
    )
    memory.store(buffer, y)
    buffers += [buffer] if buffer.writes else []
    return []
