"""A program over the real numbers of one item, in single-assignment form.

A scalar is the index of the node that computes it. Equal nodes are built once, and identities that hold
for NaN and infinity too are folded; so 0 * x stays. Only the sign of a zero may change.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from .limits import MOST_SCALARS, MOST_TERMS, Unsupported

ZERO, ONE, MINUS_ONE, WHOLE_LIMIT = range(4)  # WHOLE_LIMIT: the tape holds integers below it exactly

# An item's status is a byte. This bit says that its results do not stand, and each other bit is a warning.
REDO = 1
_WARNING_BITS = 7

_COMMUTATIVE = frozenset(("add", "mul", "eq", "ne", "both", "either"))
_COMPARISONS = {"eq": float.__eq__, "ne": float.__ne__, "lt": float.__lt__, "le": float.__le__}


class Site(NamedTuple):
    """A kernel on one problem. An operand is its shape and whether it is complex; None stands for zeros."""

    kernel: str
    flags: int
    inputs: tuple[tuple[tuple[int, ...], bool] | None, ...]
    words: int  # of the outputs

    @property
    def is_complex(self) -> bool:
        return bool(self.inputs[0] and self.inputs[0][1])


class Scalars:
    """Each node is one of:

    ("constant", text)                      ("input", position, word)
    ("dot", left scalars, right scalars)    (an elementwise instruction's name, *scalars)
    ("call", site, input scalars)           ("result", call, word), of which the last word is `info`
    """

    def __init__(self) -> None:
        self.nodes: list[tuple[Any, ...]] = []
        self.constants: dict[int, float] = {}
        self.truths: set[int] = {ZERO, ONE}  # the scalars that are known to be 0 or 1
        self.redo = ZERO  # true for an item that eager mode must compute again
        self.warnings: dict[Any, int] = {}  # for each, the scalar that is true where it is due
        self.wide = False  # whether anything needs float64
        self._known: dict[tuple[Any, ...], int] = {}
        self._terms = 0
        for value in (0.0, 1.0, -1.0):
            self.constant(value)
        self.node("whole_limit")

    def node(self, *node: Any) -> int:
        count = len(self.nodes)
        scalar = self._known.setdefault(node, count)
        if scalar == count:
            if count >= MOST_SCALARS:
                raise Unsupported(f"the program is longer than {MOST_SCALARS:,} scalar operations")
            self.nodes.append(node)
        return scalar

    def constant(self, value: float) -> int:
        value = float(value)
        scalar = self.node("constant", value.hex())
        self.constants[scalar] = value
        return scalar

    def apply(self, name: str, *operands: int) -> int:
        """Any elementwise instruction."""
        if name in _COMMUTATIVE and operands[0] > operands[1]:
            operands = operands[::-1]
        folded = _FOLDS[name](self, name, *operands) if name in _FOLDS else None
        return self.node(name, *operands) if folded is None else folded

    def dot(self, left: Sequence[int], right: Sequence[int]) -> int:
        self.spend(len(left))
        if len(left) < 2:
            return self.apply("mul", left[0], right[0]) if left else ZERO
        left, right = tuple(left), tuple(right)
        mirrored = self._known.get(("dot", right, left))
        return self.node("dot", left, right) if mirrored is None else mirrored

    def total(self, terms: Sequence[int]) -> int:
        terms = [x for x in terms if x != ZERO]
        if len(terms) > 2 and all(self.nodes[x][0] == "mul" for x in terms):
            return self.dot([self.nodes[x][1] for x in terms], [self.nodes[x][2] for x in terms])
        return self.reduce("add", terms, ZERO)

    def reduce(self, name: str, terms: Sequence[int], empty: int) -> int:
        """In a balanced tree, which is more accurate than a chain and has more to run in parallel."""
        if len(terms) < 2:
            return terms[0] if terms else empty
        half = (len(terms) + 1) // 2
        return self.apply(
            name, self.reduce(name, terms[:half], empty), self.reduce(name, terms[half:], empty)
        )

    def call(self, site: Site, inputs: Sequence[int]) -> list[int]:
        self.spend(len(inputs))
        call = self.node("call", site, tuple(inputs))
        return [self.node("result", call, word) for word in range(site.words + 1)]

    def is_info(self, scalar: int) -> bool:
        node = self.nodes[scalar]
        return node[0] == "result" and node[2] == self.nodes[node[1]][1].words

    def guard(self, trouble: int) -> None:
        """Leaves the items for which `trouble` is true to eager mode."""
        self.redo = self.apply("either", self.redo, trouble)

    def warn(self, trouble: int, warning: Any) -> None:
        if warning in self.warnings or len(self.warnings) < _WARNING_BITS:
            self.warnings[warning] = self.apply("either", self.warnings.get(warning, ZERO), trouble)
        else:
            self.guard(trouble)

    def status(self) -> int:
        bits = enumerate([self.redo, *self.warnings.values()])
        return self.reduce(
            "add", [self.apply("mul", due, self.constant(1 << bit)) for bit, due in bits], ZERO
        )

    def spend(self, terms: int) -> None:
        self._terms += terms
        if self._terms > MOST_TERMS:
            raise Unsupported(f"the program has more than {MOST_TERMS:,} products and copies")


def _add(scalars: Scalars, _: str, x: int, y: int) -> int | None:
    if x == ZERO:
        return y
    if scalars.nodes[y][0] == "neg":
        return scalars.apply("sub", x, scalars.nodes[y][1])
    if scalars.nodes[x][0] == "neg":
        return scalars.apply("sub", y, scalars.nodes[x][1])
    return None


def _sub(scalars: Scalars, _: str, x: int, y: int) -> int | None:
    if y == ZERO:
        return x
    if scalars.nodes[y][0] == "neg":
        return scalars.apply("add", x, scalars.nodes[y][1])
    return None


def _mul(scalars: Scalars, _: str, x: int, y: int) -> int | None:
    if x == ONE:
        return y
    if x == ZERO and (y in scalars.truths or math.isfinite(scalars.constants.get(y, math.nan))):
        return ZERO
    return scalars.apply("neg", y) if x == MINUS_ONE else None


def _div(scalars: Scalars, _: str, x: int, y: int) -> int | None:
    fraction, exponent = math.frexp(scalars.constants.get(y, 0.0))
    if abs(fraction) == 0.5 and abs(exponent) < 100:  # a power of two has an exact reciprocal
        return scalars.apply("mul", x, scalars.constant(1 / scalars.constants[y]))
    return None


def _neg(scalars: Scalars, _: str, x: int) -> int | None:
    if x in scalars.constants:
        return ZERO if x == ZERO else scalars.constant(-scalars.constants[x])
    return scalars.nodes[x][1] if scalars.nodes[x][0] == "neg" else None


def _abs(scalars: Scalars, _: str, x: int) -> int | None:
    if x in scalars.constants:
        return scalars.constant(abs(scalars.constants[x]))
    return scalars.apply("abs", scalars.nodes[x][1]) if scalars.nodes[x][0] in ("neg", "abs") else None


def _compare(scalars: Scalars, name: str, x: int, y: int) -> int:
    if x in scalars.constants and y in scalars.constants:
        return ONE if _COMPARISONS[name](scalars.constants[x], scalars.constants[y]) else ZERO
    if y in scalars.truths and (name, x) in (("ne", ZERO), ("eq", ONE)):
        return y
    truth = scalars.node(name, x, y)
    scalars.truths.add(truth)
    return truth


def _logic(scalars: Scalars, name: str, x: int, y: int) -> int:
    if x == y or x in (ZERO, ONE):
        return y if x == y or (x == ONE) == (name == "both") else x
    first, second = sorted((scalars.nodes[x], scalars.nodes[y]), key=lambda node: node[0])
    if name == "both" and first[0] == "eq" and second[0] == "ne" and first[1] == first[2]:
        # torch writes isfinite(v) as v == v and |v| != inf, and derivative formulas are full of it.
        for size, bound in (second[1:], second[:0:-1]):
            if scalars.nodes[size] == ("abs", first[1]) and scalars.constants.get(bound) == math.inf:
                return scalars.apply("lt", size, bound)
    truth = scalars.node(name, x, y)
    scalars.truths.add(truth)
    return truth


def _select(scalars: Scalars, _: str, condition: int, yes: int, no: int) -> int | None:
    if yes == no or condition in scalars.constants:
        return yes if scalars.constants.get(condition) else no
    test = scalars.nodes[condition]
    if test[:2] == ("ne", ZERO):  # `select` makes this comparison itself
        return scalars.node("select", test[2], yes, no)
    return scalars.node("select", test[2], no, yes) if test[:2] == ("eq", ZERO) else None


_FOLDS: dict[str, Any] = {
    **{"add": _add, "sub": _sub, "mul": _mul, "div": _div, "neg": _neg, "abs": _abs, "select": _select},
    **dict.fromkeys(_COMPARISONS, _compare),
    **dict.fromkeys(("both", "either"), _logic),
}
