"""Guesses which dimensions are the batch. Nothing rests on the guess: independence.py checks it.

An axis is an index that runs through the graph. Dimensions share one because an op links them, never because
their sizes are equal. A reshape splits a dimension into several axes.
"""

import collections
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from . import rules
from .steps import Op, Value
from .symbols import Size, Symbols, quotient

SMALL = 32  # the longest axis that an item may have
_TINY = 4  # up to this size, an axis that some op mixes is the item's, even if it leads
_REPEATED = 8  # the longest axis that is the item's only because an operand lacks it


@dataclass(eq=False)
class Axis:
    size: Size
    parts: list["Axis"] = field(default_factory=list)  # that it has been split into, or found to be


Layout = tuple[Axis | Size, ...]  # a dimension's factors: axes of the batch, and the sizes between them


def merged(factors: Iterable[Axis | Size]) -> Layout:
    result: list[Axis | Size] = []
    for factor in factors:
        if result and not isinstance(factor, Axis) and not isinstance(result[-1], Axis):
            result[-1] *= factor
        else:
            result.append(factor)
    return tuple(result)


def _leaves(axes: Iterable[Axis]) -> list[Axis]:
    found, stack = [], list(axes)[::-1]
    while stack:
        axis = stack.pop()
        if axis.parts:
            stack += axis.parts[::-1]
        else:
            found.append(axis)
    return found


def _join(first: Sequence[Axis], second: Sequence[Axis]) -> list[Axis]:
    """Makes two rows of axes the same, as far as that can be done from the left. Returns the rest."""
    while True:
        first, second = _leaves(first), _leaves(second)
        if not first or not second:
            return [*first, *second]
        a, b = first[0], second[0]
        if a.size != b.size and quotient(a.size, b.size) is None:
            first, second, a, b = second, first, b, a
        if (rest := 1 if a.size == b.size else quotient(a.size, b.size)) is None:
            return [*first, *second]
        more = [] if rest == 1 else [Axis(rest)]
        if a is not b:
            a.parts = [b, *more]
        first, second = [*more, *first[1:]], second[1:]


class Axes:
    def __init__(self, ops: Sequence[Op], symbols: Symbols) -> None:
        self._symbols, self._dims = symbols, dict[Value, list[list[Axis]]]()
        unmatched: dict[Op, list[Axis]] = {}
        for op in ops:
            if op.flow.kind == rules.RESHAPE:
                unmatched[op] = _join(self._all(op.args[0]), self._all(op.outputs[0]))
            else:
                pairs = ((link[0], other) for link in op.flow.links for other in link[1:])
                unmatched[op] = [x for a, b in pairs for x in _join(self._of(*a), self._of(*b))]
        self.small_symbols: set[Size] = set()  # the sizes of the axes that would be the item's if static
        self._in_item: set[Axis] = set()
        self._choose(ops, unmatched)
        self._spare_copies(ops)
        self._layouts: dict[Value, tuple[Layout, ...]] = {}

    def _of(self, x: Value, dim: int) -> list[Axis]:
        if x not in self._dims:
            self._dims[x] = [[] if size in (0, 1) else [Axis(size)] for size in x.shape]
        self._dims[x][dim] = _leaves(self._dims[x][dim])
        return self._dims[x][dim]

    def _all(self, x: Value) -> list[Axis]:
        return [axis for dim in range(x.ndim) for axis in self._of(x, dim)]

    def _choose(self, ops: Sequence[Op], unmatched: dict[Op, list[Axis]]) -> None:
        """A small axis is the item's if ops mix it, unless it leads the tensors and only a few ops do."""
        uses, mixes, leads = (collections.Counter[Axis]() for _ in range(3))
        certain = set[Axis]()
        for op in ops:
            rows = [self._all(x) for x in (*rules.reads(op), *op.outputs)]
            uses.update(set(itertools.chain(*rows)))
            longest = max(rows, key=len)
            leads.update(longest[:1])
            mixed = {axis for dim in op.flow.own for axis in self._of(*dim)}.union(_leaves(unmatched[op]))
            mixed.update(axis for row in rows for axis in row if row.count(axis) > 1)
            is_total = op.flow.kind == rules.SUM and len(mixed) == len(longest) > 1
            if not is_total and all(self._symbols.hint(axis.size) <= SMALL for axis in mixed):
                mixes.update(mixed)
                certain.update(mixed if op.flow.kind == rules.KERNEL or op.name == "eye" else ())
        for axis, count in mixes.items():
            is_rare = 2 * leads[axis] > uses[axis] and 4 * count <= uses[axis]
            if axis in certain or not is_rare or self._symbols.hint(axis.size) <= _TINY:
                self._demote(axis)

    def _demote(self, axis: Axis) -> None:
        if type(axis.size) is int:
            self._in_item.add(axis)
        else:
            self.small_symbols.add(axis.size)

    def _spare_copies(self, ops: Sequence[Op]) -> None:
        """An operand that has only some of a region's axes is copied along the others."""
        for op in ops:
            if op.flow.kind != rules.FILL:
                rows = [set(self._all(x)) for x in (*op.operands, *op.outputs)]
                for axis in self._all(op.outputs[0])[:0:-1]:
                    kinds = {frozenset(row - self._in_item) for row in rows} - {frozenset()}
                    if len(kinds) > 1 and self._symbols.hint(axis.size) <= _REPEATED:
                        self._demote(axis)

    def layout(self, x: Value) -> tuple[Layout, ...]:
        if x not in self._layouts:
            self._layouts[x] = tuple(
                merged(axis.size if axis in self._in_item else axis for axis in self._of(x, dim))
                if x.shape[dim] != 0
                else (0,)
                for dim in range(x.ndim)
            )
        return self._layouts[x]

    def batch(self, x: Value) -> list[Axis]:
        return [factor for dim in self.layout(x) for factor in dim if isinstance(factor, Axis)]

    def item_shape(self, x: Value) -> tuple[int, ...]:
        """With every dimension that x has."""
        return tuple(item_size(dim) for dim in self.layout(x))


def item_size(layout: Layout) -> int:
    size = 1
    for factor in layout:
        size *= 1 if isinstance(factor, Axis) else factor
    return size
