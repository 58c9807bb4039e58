"""From a builder's nodes to the typed form: what is live, what runs once, and in which order."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ..graph import Slot
from ..limits import MOST_SCRATCH, Unsupported
from .builder import Builder
from .nodes import BOOL, INT, POSITION, TRUE, WRITES, ZERO_INT, Access, Buffer, Region
from .statements import Form, Loop, Output, Statement

_LEAVES = frozenset(("constant", "input", "position"))
_UNWRITTEN = _LEAVES | {"step", "carried", "result", "filled"}  # which have no statement
_MOST_TABLE = 1 << 22  # words that a loop's shared half may keep for its other half


def _needs(b: Builder, scalar: int) -> Sequence[int]:
    """The nodes that must run for this one to have its value."""
    node = b.nodes[scalar]
    if node[0] == "carried":
        region, i = node[1]
        return region.firsts[i], region.nexts[i], region.node
    if node[0] == "loop":
        return node[1].enter, node[1].again
    if node[0] == "result" and b.nodes[node[2]][0] == "loop":
        return node[2], b.nodes[node[2]][1].carried[node[1]]
    return node[2:]


def _reached(b: Builder, roots: Iterable[int], stops: Any = ()) -> set[int]:
    """`stops` are reached, but not passed."""
    found = set(roots)
    todo = list(found)
    while todo:
        scalar = todo.pop()
        if scalar in stops:
            continue
        scope = b.scopes[scalar]
        new = {*_needs(b, scalar), scope.node} if scope.parent else set(_needs(b, scalar))
        new = new.difference(found)
        found |= new
        todo += new
    return found


def _varying(b: Builder, live: Sequence[int], shared: Sequence[bool]) -> set[int]:
    """The nodes that depend on the item. A loop's node does if its number of steps does."""
    varying: set[int] = set()
    has_cycles = any(b.nodes[x][0] in ("loop", *WRITES) for x in live)
    while True:
        before = len(varying)
        for scalar in live:
            name, detail = b.nodes[scalar][:2]
            if name == "input":
                is_varying = not shared[detail[0]]
            elif name == "buffer":
                is_varying = detail.kind == "output" or (
                    detail.kind == "input" and not shared[detail.position]
                )
            else:
                is_varying = not varying.isdisjoint(_needs(b, scalar))
                if name in WRITES:
                    scope = b.scopes[scalar]
                    while scope is not b.scopes[detail.buffer.node] and scope.parent:
                        is_varying, scope = is_varying or scope.node in varying, scope.parent
                    if is_varying:
                        varying.add(detail.buffer.node)
            if is_varying:
                varying.add(scalar)
        if len(varying) == before or not has_cycles:
            return varying


def _is_sweep(node: tuple[Any, ...]) -> bool:
    return node[0] == "reduce" or (node[0] in WRITES and node[1].length > 0)


def _identity(name: str, dtype: Any) -> Any:
    if name in ("add", "lost", "or", "mul", "and"):
        return name in ("mul", "and")
    if dtype is BOOL:
        return name == "min"
    if dtype.is_floating_point:
        return math.inf if name == "min" else -math.inf
    least = -dtype.is_signed << 8 * dtype.itemsize - 1
    return least - 1 if name == "min" else least  # which wraps round to the largest


class _Scheduler:
    def __init__(self, b: Builder, outputs: Sequence[Output], shared: Sequence[bool]) -> None:
        self.b, self.outputs = b, outputs
        self.sinks: dict[Buffer, list[Output]] = {}
        for output in outputs:
            for buffer in (output.buffer, *output.buffer.sources):
                self.sinks.setdefault(buffer, []).append(output)
        words = (x for output in outputs for x in output.words or ())
        self.roots = [*words, *b.signals.values()]
        self.writes = [x for buffer in self.sinks for x in buffer.writes]
        self.live = _reached(b, [*self.roots, *self.writes])
        order = sorted(self.live)
        self.varying = _varying(b, order, shared)
        self.uniform = self.live - self.varying
        self.has_sweeps = any(_is_sweep(b.nodes[x]) for x in order)
        self.results: dict[int, dict[int, int]] = {}  # of each call or loop
        for x in order:
            if b.nodes[x][0] == "result":
                self.results.setdefault(b.nodes[x][2], {})[b.nodes[x][1]] = x
        self.tables = self._tables(order)
        self.names: dict[int, int] = {}  # the values of the scalars that may be written more than once
        self.wanted: set[int] = set()
        self.is_setup = False
        self.filled: set[Buffer] = set()

    def _tables(self, order: Sequence[int]) -> dict[int, Buffer]:
        """Where the steps of a loop have work that no item affects, such as the covariances of filters that
        share a model, the setup runs that half and keeps what the other half reads."""
        b, tables = self.b, {}
        costly: set[int] = set()
        for x in order:
            name, scope = b.nodes[x][0], b.scopes[x]
            if scope.depth == 0 or x in self.varying:
                continue
            if name in ("carried", "call", "dot", "reduce", "loop") or not costly.isdisjoint(b.nodes[x][2:]):
                costly.add(x)
        read = {y for x in order if x in self.varying and b.scopes[x].depth for y in _needs(b, x)}
        read.update(y for x in self.writes for y in b.nodes[x][2:4])
        for x in sorted(read & costly - b.along):
            scope = b.scopes[x]
            if (
                scope.depth == 1
                and scope.node not in self.varying
                and b.dtypes[x]
                and not _is_sweep(b.nodes[x])
            ):
                tables[x] = Buffer("scratch", b.dtypes[x], scope.count)
        # A counter is cheaper to step than to load.
        tables = {x: table for x, table in tables.items() if table.dtype is not INT and table.words > 1}
        return tables if sum(table.words for table in tables.values()) <= _MOST_TABLE else {}

    def phases(self) -> tuple[list[Statement], list[Statement], set[Buffer]]:
        b = self.b
        once = {
            x
            for x in self.uniform
            if b.scopes[x] is b.top and x not in b.along and b.nodes[x][0] not in ("loop", *WRITES)
        }
        stops = once | self.tables.keys()
        reached = _reached(b, [*self.roots, *self.writes], stops)
        self.tables = {x: table for x, table in self.tables.items() if x in reached}
        self.is_setup, self.wanted = True, _reached(b, reached & stops)
        setup = self._block(b.top)
        shared_scratch = self._filled() | set(self.tables.values())
        self.is_setup, self.wanted = False, reached - once
        self.wanted.update(b.scopes[x].node for x in self.tables)
        return setup, self._block(b.top), shared_scratch

    def _filled(self) -> set[Buffer]:
        return {self.b.nodes[x][1] for x in self.wanted if self.b.nodes[x][0] == "filled"}

    def _block(self, region: Region) -> list[Statement]:
        b = self.b
        if region is b.top:
            self.filled = self._filled()
        members = sorted(x for x in region.members if x in self.wanted)
        if not self.has_sweeps:
            return [made for x in members for made in self._statements(x)]

        # A sweep waits for as long as it can, so that all those that need no other share one loop.
        levels: dict[int, int] = {}
        for x in members:
            inputs = (y for y in map(functools.partial(self._within, region), self._inputs(x)) if y != x)
            levels[x] = max((levels.get(y, 0) + _is_sweep(b.nodes[y]) for y in inputs), default=0)

        def turn(x: int) -> tuple[int, int]:
            name, detail = b.nodes[x][:2]
            return levels[x], (detail[1] if name == "reduce" else detail.length) if _is_sweep(
                b.nodes[x]
            ) else 0

        code: list[Statement] = []
        for (_, length), group in itertools.groupby(
            sorted(set(members) - b.along, key=lambda x: (turn(x), x)), turn
        ):
            some = list(group)
            code += [self._sweep(length, some)] if length else [y for x in some for y in self._statements(x)]
        return code

    def _within(self, region: Region, x: int) -> int:
        """The node, or the loop in the region that holds it."""
        while self.b.scopes[x].depth > region.depth:
            x = self.b.scopes[x].node
        return x

    def _inputs(self, x: int) -> Iterator[int]:
        name, detail = self.b.nodes[x][:2]
        if name != "carried" and (x not in self.tables or self.is_setup):
            yield from _needs(self.b, x)
        for y in detail.members if name == "loop" else ():
            if y in self.wanted:
                yield from _needs(self.b, y) if self.b.nodes[y][0] == "carried" else self._inputs(y)

    def _value(self, x: int, is_uniform: bool) -> int:
        """A new value, with the dtype of a scalar."""
        value = self.b.new(("value", None), self.b.dtypes[x], Region())
        if is_uniform:
            self.uniform.add(value)
        return value

    def _defined(self, x: int) -> int:
        if self.b.scopes[x].depth or x in self.b.along:
            self.names[x] = self._value(x, x in self.uniform)
        return self.names.get(x, x)

    def _read(self, scalars: Sequence[int]) -> list[int]:
        return list(map(self.names.get, scalars, scalars) if self.names else scalars)

    def _statements(self, x: int) -> Iterator[Statement]:
        b = self.b
        name, detail, *operands = b.nodes[x]
        place = b.places[x]
        if x in self.tables and not self.is_setup:
            step = self._read([b.scopes[x].step])
            yield Statement("load", [self._defined(x)], step, Access(self.tables[x], 0, 1), place)
            return
        if name in _UNWRITTEN:
            pass
        elif name == "loop":
            yield self._loop(detail, place)
        elif name == "buffer":
            if detail.accumulates and detail.kind == "scratch" and detail in self.filled:
                yield Statement("clear", (), (), Access(detail, 0, 0), place)
        elif name in WRITES:
            operands, access = self._read(operands[:2]), detail._replace(length=0)
            if detail.buffer in self.filled:
                yield Statement(name, (), operands, access, place)
            for output in self.sinks.get(detail.buffer, ()) if not self.is_setup else ():
                kind = "add_to" if output.is_summed or output.buffer.accumulates else "store"
                yield Statement(kind, (), operands, access._replace(buffer=output.buffer), place)
        elif name == "call":
            operands, found = self._read(operands), self.results[x]
            made = [
                self._defined(found[i]) if self._is_made(found.get(i)) else None
                for i in range(detail.words + 1)
            ]
            yield Statement(name, made, operands, detail, place)
        else:
            operands = self._read(operands[:1] if name == "load" else operands)
            yield Statement(name, [self._defined(x)], operands, detail, place)
        if x in self.tables:
            operands = self._read([b.scopes[x].step, x])
            yield Statement("store", (), operands, Access(self.tables[x], 0, 1), place)

    def _is_made(self, x: int | None) -> bool:
        """Whether this phase computes it, rather than load it from a table."""
        return x in self.wanted and (self.is_setup or x not in self.tables)

    def _loop(self, region: Region, place: str) -> Statement:
        kept = [i for i, x in enumerate(region.carried) if self._is_made(x)]
        firsts, (enter,) = self._read([region.firsts[i] for i in kept]), self._read([region.enter])
        step = self.names[region.step] = self._value(ZERO_INT, True)
        carried = [self._defined(region.carried[i]) for i in kept]
        body = self._block(region)
        nexts, (again,) = self._read([region.nexts[i] for i in kept]), self._read([region.again])
        for i, value in zip(kept, carried, strict=True):
            if (result := self.results.get(region.node, {}).get(i)) in self.wanted:
                assert result is not None
                self.names[result] = value
        return Statement(
            "loop", (), (), Loop(region.count, step, enter, again, carried, firsts, nexts, body), place
        )

    def _sweep(self, length: int, sweeps: Sequence[int]) -> Statement:
        b = self.b
        along, todo = set(), [y for x in sweeps for y in b.nodes[x][2:] if y in b.along]
        while todo:
            if (x := todo.pop()) not in along:
                along.add(x)
                todo += [y for y in b.nodes[x][2:] if y in b.along]
        step = self.names[POSITION] = self._value(ZERO_INT, True)
        body = [made for x in sorted(along) for made in self._statements(x)]
        carried, firsts, nexts = list[int](), list[int](), list[int]()

        def emit(x: int, op: str, *operands: int) -> int:
            body.append(Statement(op, [self._value(x, x in self.uniform)], operands, None, b.places[x]))
            return int(body[-1].results[0])

        def carry(x: int, value: int, first: Any, op: str, term: int) -> tuple[int, int]:
            carried.append(value)
            firsts.append(b.constant(first, b.dtypes[x]))
            nexts.append(emit(x, op, value, term))
            return value, nexts[-1]

        for x in sweeps:
            name, detail, term, *_ = b.nodes[x]
            if name != "reduce":
                body += self._statements(x)
                continue
            op, (term,), first = detail[0], self._read([term]), _identity(detail[0], b.dtypes[x])
            if op == "lost":  # by Knuth's TwoSum, "The Art of Computer Programming", section 4.2.2
                old, new = carry(x, self._value(x, x in self.uniform), first, "add", term)
                added = emit(x, "sub", new, old)
                errors = emit(x, "sub", old, emit(x, "sub", new, added)), emit(x, "sub", term, added)
                op, term = "add", emit(x, "add", *errors)
            carry(x, self._defined(x), first, op, term)
        return Statement(
            "loop", (), (), Loop(length, step, TRUE, TRUE, carried, firsts, nexts, body), b.places[sweeps[0]]
        )


def schedule(
    b: Builder,
    inputs: Sequence[Slot],
    outputs: Sequence[Output],
    shared: Sequence[bool],
    summed: Sequence[int],
) -> Form:
    """It uses the builder up."""
    outputs = [output._replace(is_summed=i in summed) for i, output in enumerate(outputs)]
    scheduler = _Scheduler(b, outputs, shared)
    setup, body, shared_scratch = scheduler.phases()
    names = scheduler.names
    form = Form(
        inputs,
        shared,
        [y._replace(words=y.words and [names.get(x, x) for x in y.words]) for y in outputs],
        b.dtypes,
        b.constants,
        {x: b.nodes[x][1] for x in scheduler.live if b.nodes[x][0] == "input"},
        scheduler.uniform | b.constants.keys(),
        setup,
        body,
        {signal: names.get(x, x) for signal, x in b.signals.items()},
        shared_scratch,
    )
    if sum(x.words for x in form.buffers("scratch") if x not in shared_scratch) > MOST_SCRATCH:
        raise Unsupported(
            f"an item must keep more than {MOST_SCRATCH:,} numbers in memory",
            "lower the loop's max_steps, or run it in parts",
        )
    return form
