"""The typed form: what a back end is given. It is a builder's live nodes (nodes.py), in the order of running.

A value is a number, with a dtype. It is a constant, a word of an input, or the result of a statement:

    an elementwise op, `convert` or `dot`      as the node
    call      a Site; the results are its words and `info`, None where nothing reads one
    load      an Access; the index             store, add_to   an Access; the index and the value
    clear     a Buffer                         loop            a Loop
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..graph import Slot
from .nodes import Buffer, Signal


class Statement(NamedTuple):
    op: str
    results: Sequence[Any]
    operands: Sequence[int]
    detail: Any = None
    place: str = ""  # the user's line


class Loop(NamedTuple):
    """carried = firsts; for (step = 0; enter and step < length; ++step) { body; enter, carried = again, nexts
    }

    The carried values keep their last contents after the loop.
    """

    length: int
    step: int
    enter: int
    again: int
    carried: Sequence[int]
    firsts: Sequence[int]
    nexts: Sequence[int]
    body: Sequence[Statement]


class Output(NamedTuple):
    """It is the words, if it has any, and what statements write to the buffer."""

    slot: Slot
    buffer: Buffer
    words: Sequence[int] | None
    is_summed: bool = False  # over the items; then every write adds


class Form(NamedTuple):
    inputs: Sequence[Slot]
    shared: Sequence[bool]
    outputs: Sequence[Output]
    dtypes: Sequence[torch.dtype]
    constants: dict[int, Any]
    words: dict[int, tuple[int, int]]  # for the values that are inputs: the position and the word
    uniform: set[int]  # the values that are the same for all items at any one step
    setup: Sequence[Statement]  # which no item affects, so it runs once
    body: Sequence[Statement]
    signals: dict[Signal, int]
    shared_scratch: set[Buffer]  # what the setup writes

    def buffers(self, kind: str) -> list[Buffer]:
        """Those that statements use."""
        found = (getattr(x.detail, "buffer", None) for x in walk([*self.setup, *self.body]))
        return [buffer for buffer in dict.fromkeys(found) if buffer and buffer.kind == kind]


def walk(statements: Sequence[Statement]) -> Iterator[Statement]:
    for statement in statements:
        yield statement
        if statement.op == "loop":
            yield from walk(statement.detail.body)


def reads(statement: Statement) -> Sequence[int]:
    """Its operands; for a loop, every value that it or its body reads."""
    if statement.op != "loop":
        return statement.operands
    loop = statement.detail
    return [loop.enter, loop.again, *loop.firsts, *loop.nexts, *(x for y in loop.body for x in reads(y))]
