"""The rewrites that the builder makes. Each keeps every bit: NaN, infinity and the sign of a zero."""

import ctypes
import math
import operator
from collections.abc import Callable
from typing import Any, Protocol

import torch

from .nodes import BOOL, COMPARISONS, DOUBLE, FALSE, FLOAT, TRUE, ZERO_INT, Node

# In double and then rounded, these give float32's own result (Figueroa, "When is double rounding
# innocuous?", 1995).
_OF_CONSTANTS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor", *COMPARISONS)},
    **{"and": operator.and_, "or": operator.or_, "not": operator.invert},
}
_OF_TRUTHS = {"add": "or", "max": "or", "mul": "and", "min": "and", "ne": "xor"}


class Scalars(Protocol):
    """What a rewrite may ask of the builder."""

    nodes: list[Node]
    dtypes: list[Any]
    constants: dict[int, Any]
    unsigned_zeros: set[int]
    is_exact: bool

    def node(self, node: Node, dtype: Any) -> int: ...
    def constant(self, value: Any, dtype: torch.dtype) -> int: ...
    def apply(self, name: str, *operands: int) -> int: ...
    def convert(self, x: int, dtype: torch.dtype) -> int: ...


def in_dtype(value: Any, dtype: torch.dtype) -> Any:
    if dtype.is_floating_point:
        return ctypes.c_float(value).value if dtype == FLOAT else float(value)
    if dtype == BOOL:
        return bool(value)
    least = -dtype.is_signed << 8 * dtype.itemsize - 1
    return (int(value) - least) % (1 << 8 * dtype.itemsize) + least


def fold(b: Scalars, name: str, operands: tuple[int, ...]) -> int | None:
    dtype = b.dtypes[operands[-1]]
    if dtype is BOOL and name != "select":
        return _logic(b, name, *operands)
    if operands[0] in b.constants and operands[-1] in b.constants and name in _OF_CONSTANTS:
        value = _OF_CONSTANTS[name](*map(b.constants.get, operands))
        return b.constant(value, BOOL if name in COMPARISONS else dtype)
    if name in ("min", "max") and not dtype.is_floating_point and all(x in b.constants for x in operands):
        return (min if name == "min" else max)(operands, key=b.constants.__getitem__)
    return _FOLDS[name](b, name, *operands) if name in _FOLDS else None


def split_constant(b: Scalars, x: int) -> tuple[int, int]:
    """An integer, as a scalar plus a number."""
    if x in b.constants:
        return ZERO_INT, b.constants[x]
    name, _, *operands = b.nodes[x]
    for term, rest in (operands, operands[::-1]) if name == "add" else ():
        if term in b.constants:
            return rest, b.constants[term]
    return x, 0


def _before_adding_zero(b: Scalars, x: int) -> int | None:
    node = b.nodes[x]
    if node[0] == "add":
        for term, rest in (node[2:], node[:1:-1]):
            if b.constants.get(term) == 0:
                return int(rest)
    return None


def _add(b: Scalars, _: str, x: int, y: int) -> int | None:
    dtype = b.dtypes[x]
    for term, rest in ((x, y), (y, x)):
        if b.constants.get(term) == 0:
            if not (b.is_exact and dtype.is_floating_point) or term not in b.unsigned_zeros:
                return rest
            if rest in b.unsigned_zeros:
                return rest
        elif term in b.constants and not dtype.is_floating_point:
            inner, shift = split_constant(b, rest)
            if shift:
                return b.apply("add", inner, b.constant(shift + b.constants[term], dtype))
        elif b.nodes[term][0] == "neg":
            return b.apply("sub", rest, b.nodes[term][2])
        elif (inner_term := _before_adding_zero(b, term)) is not None and b.constants.get(rest) != 0:
            # Adding +0 only turns -0 into +0, and once, at the end of a sum, is enough for that.
            return b.apply("add", b.apply("add", inner_term, rest), b.constant(0, dtype))
    scalar = b.node(("add", None, x, y), dtype)
    if x in b.unsigned_zeros or y in b.unsigned_zeros:
        b.unsigned_zeros.add(scalar)
    return scalar


def _sub(b: Scalars, _: str, x: int, y: int) -> int | None:
    if y in b.constants:
        return b.apply("add", x, b.apply("neg", y))
    if b.nodes[y][0] == "neg":
        return b.apply("add", x, b.nodes[y][2])
    return b.apply("neg", y) if b.constants.get(x) == 0 and not b.is_exact else None


def _mul(b: Scalars, _: str, x: int, y: int) -> int | None:
    for factor, rest in ((x, y), (y, x)):
        value = b.constants.get(factor)
        if value == 1:
            return rest
        if value == -1:
            return b.apply("neg", rest)
        if value == 0 and not b.dtypes[x].is_floating_point:
            return factor
    if x != y or not b.dtypes[x].is_floating_point:
        return None
    b.unsigned_zeros.add(square := b.node(("mul", None, x, y), b.dtypes[x]))
    return square


def _div(b: Scalars, _: str, x: int, y: int) -> int | None:
    divisor, dtype = b.constants.get(y, 0), b.dtypes[x]
    if not dtype.is_floating_point:
        return x if divisor == 1 else None
    if divisor and x in b.constants:
        return b.constant(b.constants[x] / divisor, dtype)
    fraction, exponent = math.frexp(divisor)
    if abs(fraction) == 0.5 and abs(exponent) < 100:  # a power of two has an exact reciprocal
        return b.apply("mul", x, b.constant(1 / divisor, dtype))
    return None


def _neg(b: Scalars, _: str, x: int) -> int | None:
    return b.nodes[x][2] if b.nodes[x][0] == "neg" else None


def _abs(b: Scalars, _: str, x: int) -> int | None:
    is_signed = b.nodes[x][0] in ("neg", "abs") and b.dtypes[x].is_floating_point
    return b.apply("abs", b.nodes[x][2]) if is_signed else None if b.dtypes[x].is_signed else x


def is_whole(b: Scalars, x: int) -> bool:
    """Whether it is an integer, not negative, that a kernel returns as a real number."""
    name, word, *call = b.nodes[x]
    return name == "result" and b.nodes[call[0]][0] == "call" and word in b.nodes[call[0]][1].wholes


def _compare(b: Scalars, name: str, x: int, y: int) -> int | None:
    for number, other in ((x, y), (y, x)):
        if number not in b.constants:
            continue

        def against(value: int, bound: int, number: int = number) -> int:
            return b.apply(name, bound, value) if number == x else b.apply(name, value, bound)

        kind, _, *operands = b.nodes[other]
        if kind == "select" and operands[1] in b.constants and operands[2] in b.constants:
            return b.apply("select", operands[0], against(operands[1], number), against(operands[2], number))
        if kind == "convert" and is_whole(b, operands[0]):
            bound = b.constant(b.constants[number], b.dtypes[operands[0]])
            if b.constants[bound] == b.constants[number]:
                return against(operands[0], bound)
    return None


def _logic(b: Scalars, name: str, x: int, y: int = FALSE) -> int | None:
    if name in _OF_TRUTHS:
        return b.apply(_OF_TRUTHS[name], x, y)
    if name == "eq":
        return b.apply("not", b.apply("xor", x, y))
    if name in ("lt", "le"):
        return b.apply("and" if name == "lt" else "or", b.apply("not", x), y)
    if name == "abs":
        return x
    if name == "not":
        kind, _, *operands = b.nodes[x]
        if x in (FALSE, TRUE) or kind == "not":
            return operands[0] if operands else TRUE - x
        return b.apply("eq" if kind == "ne" else "ne", *operands) if kind in ("eq", "ne") else None
    if name == "xor":
        return FALSE if x == y else y if x == FALSE else b.apply("not", y) if x == TRUE else None
    if x == y or x in (FALSE, TRUE):
        return y if x == y or (x == TRUE) == (name == "and") else x
    first, second = sorted((b.nodes[x], b.nodes[y]), key=lambda node: node[0])
    if name == "and" and first[0] == "eq" and second[0] == "ne" and first[2] == first[3]:
        # torch writes isfinite(v) as v == v and |v| != inf, and derivative formulas are full of it.
        for size, bound in (second[2:], second[:1:-1]):
            if b.nodes[size] == ("abs", None, first[2]) and b.constants.get(bound) == math.inf:
                return b.apply("lt", size, bound)
    return None


def _select(b: Scalars, _: str, condition: int, yes: int, no: int) -> int | None:
    if yes == no or condition in (FALSE, TRUE):
        return yes if condition == TRUE else no
    if b.nodes[condition][0] == "not":
        return b.apply("select", b.nodes[condition][2], no, yes)
    if no in (FALSE, TRUE):
        return (
            b.apply("and", condition, yes) if no == FALSE else b.apply("or", b.apply("not", condition), yes)
        )
    if yes in (FALSE, TRUE):
        return b.apply("or", condition, no) if yes == TRUE else b.apply("and", b.apply("not", condition), no)
    return None


def converted(b: Scalars, x: int, dtype: torch.dtype) -> int | None:
    """What is left to a `convert` node is from one number to another, never from or to a truth value."""
    own, (name, _, *operands) = b.dtypes[x], b.nodes[x]
    if own is dtype:
        return x
    if dtype is BOOL:
        return b.apply("ne", x, b.constant(0, own))
    if own is BOOL:
        return b.apply("select", x, b.constant(1, dtype), b.constant(0, dtype))
    if x in b.constants and (dtype.is_floating_point or math.isfinite(b.constants[x])):
        value = b.constants[x]
        if own.is_floating_point or dtype is not FLOAT or float(value) == value:  # which rounds once
            return b.constant(value, dtype)
    if name == "select" and operands[1] in b.constants and operands[2] in b.constants:
        return b.apply("select", operands[0], b.convert(operands[1], dtype), b.convert(operands[2], dtype))
    if name == "convert" and (
        (b.dtypes[operands[0]] is FLOAT and own is DOUBLE) or (is_whole(b, operands[0]) and own.itemsize >= 4)
    ):
        return b.convert(operands[0], dtype)
    return None


def _narrowed(b: Scalars, name: str, x: int) -> int | None:
    if x in b.constants:
        dtype = torch.float16 if name == "round_half" else torch.bfloat16
        return b.constant(torch.tensor(b.constants[x], dtype=dtype).item(), FLOAT)
    return x if b.nodes[x][0] == name else None


_FOLDS: dict[str, Any] = {
    **{"add": _add, "sub": _sub, "mul": _mul, "div": _div, "neg": _neg, "abs": _abs, "select": _select},
    **dict.fromkeys(COMPARISONS, _compare),
    **dict.fromkeys(("round_half", "round_bfloat"), _narrowed),
}
