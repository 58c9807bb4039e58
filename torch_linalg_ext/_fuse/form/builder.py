"""Builds a program in single-assignment form (nodes.py).

Equal nodes are built once. A node belongs to the innermost loop that one of its operands needs, so what
is the same at every step is computed before the loop.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..limits import MOST_SCALARS, MOST_TERMS, SHORTEN, Unsupported
from . import folds
from .nodes import (
    BOOL,
    COMPARISONS,
    FALSE,
    INT,
    POSITION,
    REDO,
    ZERO_INT,
    Access,
    Buffer,
    Node,
    Region,
    Signal,
    Site,
)

Terms = Sequence[tuple[int, int]]  # of an address: scalars, each with its stride
Body = Callable[[int, list[int]], tuple[Sequence[int], int]]  # (step, carried) -> (next carried, again)

_COMMUTATIVE = frozenset(("add", "mul", "eq", "ne", "and", "or", "xor"))
_MOST_SIGNALS = 30
_CHAIN = 8  # terms that are summed one after another; more form a tree


class Builder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.dtypes: list[Any] = []
        self.scopes: list[Region] = []
        self.places: list[str] = []
        self.constants: dict[int, Any] = {}
        self.along: set[int] = set()  # the scalars that depend on POSITION
        self.unsigned_zeros: set[int] = set()  # those that are never -0.0
        self.signals: dict[Signal, int] = {}  # for each, the scalar that is true where it is due
        self.top = self.region = Region()
        self.place = ""  # the user's line that is being lowered
        self.length = 0  # of the long dimension of the op that is being lowered
        self.is_exact = True  # if not, a zero may change its sign and a sum may merge with its products
        self._known: dict[Node, int] = {}
        self._substituted: dict[int, dict[int, int]] = {}
        self._terms = 0
        for value, dtype in ((False, BOOL), (True, BOOL), (0, INT)):
            self.constant(value, dtype)
        self.along.add(self.new(("position", None), INT, self.top))

    def new(self, node: Node, dtype: Any, scope: Region) -> int:
        scalar = len(self.nodes)
        if scalar >= MOST_SCALARS:
            raise Unsupported(f"the program is longer than {MOST_SCALARS:,} scalar operations", SHORTEN)
        self.nodes.append(node)
        self.dtypes.append(dtype)
        self.scopes.append(scope)
        self.places.append(self.place)
        scope.members.append(scalar)
        return scalar

    def node(self, node: Node, dtype: Any) -> int:
        scalar = self._known.get(node)
        if scalar is None:
            scope = self.top if self.region is self.top else self.scope_of(node[2:])
            scalar = self._known[node] = self.new(node, dtype, scope)
            if not self.along.isdisjoint(node[2:]) and node[0] != "reduce":
                self.along.add(scalar)
        return scalar

    def scope_of(self, operands: Sequence[int]) -> Region:
        scope = (self.region.floor or self.top) if operands else self.top
        for x in operands:
            if self.scopes[x].depth > scope.depth:
                scope = self.scopes[x]
        return scope

    def spend(self, terms: int) -> None:
        self._terms += terms
        if self._terms > MOST_TERMS:
            raise Unsupported(f"the program has more than {MOST_TERMS:,} products and copies", SHORTEN)

    # Arithmetic.

    def constant(self, value: Any, dtype: torch.dtype) -> int:
        value = folds.in_dtype(value, dtype)
        text = value.hex() if dtype.is_floating_point else value
        scalar = self.node(("constant", (dtype, text)), dtype)
        self.constants[scalar] = value
        if text != "-0x0.0p+0":
            self.unsigned_zeros.add(scalar)
        return scalar

    def apply(self, name: str, *operands: int) -> int:
        """An elementwise op. Its operands have one dtype, but for the condition of `select`."""
        if name in _COMMUTATIVE and operands[0] > operands[1]:
            operands = operands[::-1]
        folded = folds.fold(self, name, operands)
        if folded is not None:
            return folded
        return self.node((name, None, *operands), BOOL if name in COMPARISONS else self.dtypes[operands[-1]])

    def convert(self, x: int, dtype: torch.dtype) -> int:
        folded = folds.converted(self, x, dtype)
        return self.node(("convert", dtype, x), dtype) if folded is None else folded

    def dot(self, left: Sequence[int], right: Sequence[int], dtype: torch.dtype, rounds: bool) -> int:
        """With `rounds`, no product merges into the addition that follows it."""
        self.spend(len(left))
        if len(left) < 2 or not dtype.is_floating_point:
            return self.total([self.apply("mul", *pair) for pair in zip(left, right, strict=True)], dtype)
        scalar = self._known.get(("dot", rounds, *right, *left))
        if scalar is None:
            scalar = self.node(("dot", rounds, *left, *right), dtype)
            self.unsigned_zeros.add(scalar)
        return scalar

    def total(self, terms: Sequence[int], dtype: torch.dtype) -> int:
        """It starts at +0, and adds a few terms in their order, as ATen does."""
        terms = [x for x in terms if self.constants.get(x) != 0]
        products = [self.nodes[x] for x in terms if self.nodes[x][0] == "mul"]
        if 2 < len(terms) == len(products) <= 2 * _CHAIN and dtype.is_floating_point:
            return self.dot([x[2] for x in products], [x[3] for x in products], dtype, self.is_exact)
        if len(terms) > _CHAIN:
            half = len(terms) // 2
            return self.apply("add", self.total(terms[:half], dtype), self.total(terms[half:], dtype))
        result = self.constant(0, dtype)
        for x in terms:
            result = self.apply("add", result, x)
        return result

    def tree(self, name: str, terms: Sequence[int]) -> int:
        """Of one term or more."""
        half = (len(terms) + 1) // 2
        if len(terms) == 1:
            return terms[0]
        return self.apply(name, self.tree(name, terms[:half]), self.tree(name, terms[half:]))

    def call(self, site: Site, inputs: Sequence[int]) -> list[int]:
        self.spend(len(inputs))
        call = self.node(("call", site, *inputs), None)
        results = [self.node(("result", word, call), site.dtype) for word in range(site.words + 1)]
        self.unsigned_zeros.update(results)
        return results

    # What Python must hear of.

    def signal(self, due: int, signal: Signal) -> None:
        if due in self.along:
            due = self.reduce("or", due, self.length)
        if signal not in self.signals and len(self.signals) >= _MOST_SIGNALS:
            signal = REDO
        if due != FALSE:
            self.signals[signal] = self.apply("or", self.signals.get(signal, FALSE), due)

    def guard(self, trouble: int) -> None:
        """Leaves the items for which `trouble` is true to eager mode."""
        self.signal(trouble, REDO)

    # Loops.

    def loop(self, count: int, enter: int, firsts: Sequence[int], body: Body) -> list[int]:
        """The last values of the carries. A loop of one step is a branch."""
        outer, signals = self.region, self.signals
        region = self.region = Region(outer, outer.depth + 1, count, outer.floor, enter=enter)
        if count == 1:
            region.floor = region
        self.signals = {}
        region.step = self.new(("step", region), INT, region)
        nexts, region.again = body(region.step if count > 1 else ZERO_INT, list(map(self.carry, firsts)))
        count = len(nexts)
        region.nexts = [*nexts, *(self.apply("or", self.carry(FALSE), due) for due in self.signals.values())]

        for scalar in region.members:
            self._known.pop(self.nodes[scalar], None)
        self._substituted.clear()
        inner, self.region, self.signals = self.signals, outer, signals
        region.node = self.new(("loop", region), None, outer)
        lasts = [
            first if last == carried else self.new(("result", i, region.node), self.dtypes[first], outer)
            for i, (first, carried, last) in enumerate(
                zip(region.firsts, region.carried, region.nexts, strict=True)
            )
        ]
        for signal, due in zip(inner, lasts[count:], strict=True):
            self.signal(due, signal)
        return lasts[:count]

    def carry(self, first: int) -> int:
        """Gives the open loop one more carry, for which its body must return a next value too."""
        region = self.region
        region.carried.append(self.new(("carried", (region, len(region.firsts))), self.dtypes[first], region))
        region.firsts.append(first)
        return region.carried[-1]

    def is_open(self, scope: Region) -> bool:
        return scope.node < 0

    # Long dimensions.

    def reduce(self, name: str, x: int, length: int) -> int:
        """Combines x at every POSITION below `length`."""
        if x not in self.along and (name not in ("add", "lost", "mul") or self.constants.get(x) == 0):
            return x
        return self.node(("reduce", (name, length), x), self.dtypes[x])

    def at(self, x: int, position: int) -> int:
        """x, with another scalar in the place of POSITION."""
        if x not in self.along or position == POSITION:
            return x
        done, todo = self._substituted.setdefault(position, {POSITION: position}), [x]
        while todo:
            name, detail, *operands = self.nodes[todo[-1]]
            if todo[-1] in done:
                todo.pop()
            elif missing := [y for y in operands if y in self.along and y not in done]:
                todo += missing
            else:
                scalar = todo.pop()
                done[scalar] = self._rebuilt(
                    name, detail, [done[y] if y in self.along else y for y in operands], scalar
                )
        return done[x]

    def _rebuilt(self, name: str, detail: Any, operands: list[int], like: int) -> int:
        self.spend(len(operands))
        if name == "load":
            return self.load(detail.buffer, detail.offset, [(operands[0], detail.scale)])
        if name == "convert":
            return self.convert(operands[0], detail)
        if detail is None:
            return self.apply(name, *operands)
        return self.node((name, detail, *operands), self.dtypes[like])

    # Memory.

    def buffer(
        self, kind: str, dtype: torch.dtype, words: int, scope: Region | None = None, **more: Any
    ) -> Buffer:
        buffer = Buffer(kind, dtype, words, **more)
        buffer.node = self.new(
            ("buffer", buffer), None, scope or self.region if kind == "scratch" else self.top
        )
        return buffer

    def index(self, offset: int, terms: Terms) -> int:
        """The offset plus the terms."""
        offset, scale, index = self._address(offset, terms)
        scaled = self.apply("mul", index, self.constant(scale, INT))
        return self.apply("add", scaled, self.constant(offset, INT))

    def _address(self, offset: int, terms: Terms) -> tuple[int, int, int]:
        """As an offset, a scale and an index."""
        varying = []
        for x, stride in terms:
            x, shift = folds.split_constant(self, self.convert(x, INT))
            offset += shift * stride
            if x != ZERO_INT and stride:
                varying.append((x, stride))
        if not -(2**31) <= offset < 2**31:
            varying, offset = [*varying, (self.constant(offset, INT), 1)], 0
        if len(varying) == 1 and abs(varying[0][1]) < 2**31:
            return offset, varying[0][1], varying[0][0]
        return offset, 1, self.total([self.apply("mul", x, self.constant(s, INT)) for x, s in varying], INT)

    def load(self, buffer: Buffer, offset: int, terms: Terms) -> int:
        """Out of range, its value means nothing."""
        offset, scale, index = self._address(offset, terms)
        key = "filled", buffer
        if key not in self._known:
            self._known[key] = self.new((*key, buffer.node, *buffer.writes), None, self.scopes[buffer.node])
            buffer.is_read = True
        return self.node(("load", Access(buffer, offset, scale), index, self._known[key]), buffer.dtype)

    def write(
        self,
        buffer: Buffer,
        offset: int,
        terms: Terms,
        value: int,
        length: int = 0,
        scope: Region | None = None,
        after: Sequence[int] = (),
    ) -> None:
        """Stores, or adds if the buffer accumulates, in the open loop or in `scope`."""
        offset, scale, index = self._address(offset, terms)
        name, access = "add_to" if buffer.accumulates else "store", Access(buffer, offset, scale, length)
        buffer.is_rewritten |= bool(after)
        buffer.writes.append(
            self.new((name, access, index, value, buffer.node, *after), None, scope or self.region)
        )

    def move_out(self, buffer: Buffer) -> None:
        """Makes an accumulator of the loop that has just closed start once, before that loop."""
        self.scopes[buffer.node].members.remove(buffer.node)
        self.scopes[buffer.node] = self.region
        self.region.members.append(buffer.node)
