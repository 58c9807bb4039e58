"""What a program is made of while it is being built.

A scalar is one number of one item, and is known by the index of the node that computes it. A node is
(op, detail, *operands), and has a dtype: bool, an integer, float32 or float64.

    constant   the dtype and the value's text       input      (position, word)
    dot        whether each product is rounded; the left factors, then the right ones
    call       a Site; the kernel's input words     result     which word of a call, or carry of a loop
    convert    the new dtype                        any other name is an elementwise op, with no detail

    loop       a Region                             step       the same Region: how many steps are done
    carried    (Region, which)

    buffer     a Buffer                             filled     the Buffer; every write to it
    load       an Access; index, filled             store, add_to  an Access; index, value, buffer, ...

Along a long dimension, one scalar stands for all the entries: it depends on the leaf POSITION. Such a
scalar is computed only by a *sweep*: a write whose Access has a length, or a node

    reduce     (the op that combines, length); the scalar

There "lost" stands for the sum of the rounding errors of "add".
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

Node = tuple[Any, ...]

BOOL, INT, FLOAT, DOUBLE = torch.bool, torch.int64, torch.float32, torch.float64
FALSE, TRUE, ZERO_INT, POSITION = range(4)  # the first scalars of every program

COMPARISONS = frozenset(("eq", "ne", "lt", "le"))
WRITES = ("store", "add_to")


class Site(NamedTuple):
    """A kernel on one problem. An operand is its shape and whether it is complex; None stands for zeros.
    All its words, integers and `info` too, have the real dtype."""

    kernel: str
    flags: int
    dtype: torch.dtype
    inputs: tuple[tuple[tuple[int, ...], bool] | None, ...]
    words: int  # of the outputs, which `info` follows
    wholes: frozenset[int]  # the words among those that are integers

    @property
    def is_complex(self) -> bool:
        return bool(self.inputs[0] and self.inputs[0][1])


class Signal(NamedTuple):
    """What Python must do for an item after the run."""

    kind: str  # "redo" it in eager mode; "warn", by calling an op with arguments; or "raise" a message
    detail: Any = None


REDO = Signal("redo")


@dataclass(eq=False)
class Region:
    """A loop. An item enters it if `enter` holds, and stays for at most `count` steps while `again` does."""

    parent: "Region | None" = None
    depth: int = 0
    count: int = 0
    floor: "Region | None" = None  # the innermost branch, out of which no work may move
    node: int = -1
    step: int = -1
    enter: int = TRUE
    again: int = TRUE
    carried: list[int] = field(default_factory=list)
    firsts: list[int] = field(default_factory=list)
    nexts: list[int] = field(default_factory=list)
    members: list[int] = field(default_factory=list)


@dataclass(eq=False)
class Buffer:
    """Words in memory. All writes to one come before all loads."""

    kind: str  # "input", "output", "table" (of constants) or "scratch"
    dtype: torch.dtype
    words: int
    position: int = -1  # of an input or an output
    table: Tensor | None = None
    node: int = -1
    writes: list[int] = field(default_factory=list)
    accumulates: bool = False  # it starts at zero, and is added to
    is_rewritten: bool = False  # a later store may replace an earlier one
    is_read: bool = False
    sources: list["Buffer"] = field(default_factory=list)  # whose writes also go to this output


class Access(NamedTuple):
    """The word offset + scale * index."""

    buffer: Buffer
    offset: int
    scale: int
    length: int = 0  # if not zero, a write happens at each POSITION below it
