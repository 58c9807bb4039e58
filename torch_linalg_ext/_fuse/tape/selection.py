"""Chooses the tape's instructions (csrc/tape/instructions.h) for straight runs of statements."""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..form.nodes import BOOL, DOUBLE, FLOAT, INT, TRUE
from ..form.statements import Form, Loop, Statement, reads

MOST_ROWS, MOST_COLS = 3, 4  # kMaxRows and kMaxCols

_KINDS = {BOOL: "bool", FLOAT: "float", DOUBLE: "double"}
_WRAPPING = frozenset(("add", "sub", "mul", "neg", "abs", "div", "shl", "not", "convert"))


class Instruction(NamedTuple):
    """`detail` is a statement's, or for `products` its rows and columns, whether it rounds each term, and
    whether in double. The operands of that are its scale, its addends and its factors."""

    name: str
    results: Sequence[Any]
    operands: Sequence[int]
    detail: Any = None


class _Sum(NamedTuple):
    """result = addend + scale * dot(left, right)"""

    result: int
    addend: int | None
    scale: int
    left: tuple[int, ...]
    right: tuple[int, ...]
    rounds: bool


def _even_parts(things: Sequence[Any], most: int) -> list[Sequence[Any]]:
    count = -(-len(things) // most)
    return [things[i * len(things) // count : (i + 1) * len(things) // count] for i in range(count)]


class Selector:
    def __init__(self, form: Form) -> None:
        self.form, self.dtypes, self.constants = form, list(form.dtypes), dict(form.constants)
        self._made: dict[tuple[Any, ...], int] = {}
        self._uses = collections.Counter(x for one in (*form.setup, *form.body) for x in reads(one))
        self._uses.update([*form.signals.values(), *(x for y in form.outputs for x in y.words or ())])

    def value(self, dtype: torch.dtype) -> int:
        self.dtypes.append(dtype)
        return len(self.dtypes) - 1

    def constant(self, number: Any, dtype: torch.dtype) -> int:
        key = repr(number), dtype
        if key not in self._made:
            self._made[key] = self.value(dtype)
            self.constants[self._made[key]] = number
        return self._made[key]

    def copy(self, target: int, source: int, name: str = "copy") -> Instruction:
        return Instruction(f"{name}_{_KINDS.get(self.dtypes[target], 'double')}", [target], [source])

    def code(self, statements: Sequence[Statement]) -> list[Instruction]:
        code: list[Instruction] = []
        run: dict[int, _Sum] = {}
        kind = None
        for made in self._merged(statements):
            own = type(made) is _Sum and (made.scale, len(made.left), made.rounds, self.dtypes[made.result])
            if run and (own != kind or not run.keys().isdisjoint((made.addend, *made.left, *made.right))):
                code += self._tiles(list(run.values()))
                run = {}
            if own:
                run[made.result], kind = made, own
            else:
                code += self._loop(made.detail) if made.op == "loop" else self.instructions(made)
        return [*code, *self._tiles(list(run.values()))]

    def _merged(self, statements: Sequence[Statement]) -> Any:
        """A product that is read once becomes one instruction with its reader, and is still rounded."""
        chosen: dict[Any, Any] = {}
        for place, statement in enumerate(statements):
            op, results, operands, detail, _ = statement
            made: Any = statement
            if op == "dot":
                half = len(operands) // 2
                made = _Sum(results[0], None, 1, tuple(operands[:half]), tuple(operands[half:]), detail)
            elif op in ("add", "sub", "neg") and self.dtypes[results[0]].is_floating_point:
                x, y = operands if op != "neg" else (None, operands[0])
                for term, other, negated in ((y, x, op != "add"), (x, y, False)):
                    product = chosen.get(term) if term is not None and self._uses[term] == 1 else None
                    takes_other = op == "sub" and not negated  # term - other
                    if type(product) is Statement and product.op == "mul" and other is not None:
                        name = (
                            "minus_product" if negated else "product_minus" if takes_other else "product_plus"
                        )
                        made = Statement(name, results, (*product.operands, other))
                    elif type(product) is _Sum and product.addend is None and not takes_other:
                        scale = -product.scale if negated else product.scale
                        made = product._replace(result=results[0], addend=other, scale=scale)
                    if made is not statement:
                        del chosen[term]
                        break
            chosen[results[0] if len(results) == 1 else ~place] = made
        return chosen.values()

    def _tiles(self, sums: Sequence[_Sum]) -> Iterator[Instruction]:
        """Independent sums of one kind, in blocks that share their factors."""
        if not sums:
            return
        dtype = self.dtypes[sums[0].result]
        scale, nothing = self.constant(float(sums[0].scale), dtype), self.constant(-0.0, dtype)
        rows: dict[tuple[int, ...], list[_Sum]] = {}
        for one in sums:
            rows.setdefault(one.left, []).append(one)
        grids: dict[Any, list[list[_Sum]]] = {}
        for row in rows.values():
            grids.setdefault(tuple(one.right for one in row), []).append(row)
        for rights, grid in grids.items():
            for some_rows in _even_parts(grid, MOST_ROWS):
                for columns in _even_parts(range(len(rights)), MOST_COLS):
                    tile = [row[j] for row in some_rows for j in columns]
                    lines = [*(row[0].left for row in some_rows), *(rights[j] for j in columns)]
                    addends = (nothing if one.addend is None else one.addend for one in tile)
                    operands = [scale, *addends, *itertools.chain.from_iterable(zip(*lines, strict=True))]
                    detail = len(some_rows), len(columns), tile[0].rounds, dtype is DOUBLE
                    yield Instruction("products", [one.result for one in tile], operands, detail)

    def _loop(self, loop: Loop) -> Iterator[Instruction]:
        saved, again = self.value(BOOL), loop.again
        yield from map(self.copy, loop.carried, loop.firsts)
        yield Instruction("loop", [loop.step, saved], [loop.enter])
        yield from self.code(loop.body)
        # All the carries change at once, so one that is read here must be set aside first.
        carried = set(loop.carried)
        aside = {x: self.value(self.dtypes[x]) for x in (*loop.nexts, again) if x in carried}
        yield from map(self.copy, aside.values(), aside)
        name = "copy" if loop.enter == again == TRUE else "hold"
        for target, source in zip(loop.carried, loop.nexts, strict=True):
            yield self.copy(target, aside.get(source, source), name)
        yield Instruction("repeat", [], [loop.step, saved, aside.get(again, again)], loop.length)

    def instructions(self, statement: Statement) -> Iterator[Instruction]:
        op, results, operands, detail, _ = statement
        if op in ("call", "clear"):
            yield Instruction(op, results, operands, detail)
        elif op in ("load", "store", "add_to"):
            yield from self._access(op, results, operands, detail)
        elif op.startswith("round_"):
            yield Instruction(op, results, operands)
        elif op == "convert" or self.dtypes[operands[-1]] not in _KINDS:
            yield from self._with_integers(op, results[0], operands)
        else:
            name = {"max": "or", "min": "and"}.get(op, op) if self.dtypes[operands[-1]] is BOOL else op
            yield Instruction(f"{name}_{_KINDS[self.dtypes[operands[-1]]]}", results, operands)

    def _access(self, op: str, results: Any, operands: Sequence[int], access: Any) -> Iterator[Instruction]:
        """Memory holds a truth value as an integer."""
        detail = access, operands[0] in self.form.uniform or operands[0] in self.constants
        if access.buffer.dtype is not BOOL:
            yield Instruction(op, results, operands, detail)
            return
        number, zero = self.value(INT), self.constant(0, INT)
        if op == "load":
            yield Instruction(op, [number], operands, detail)
            yield Instruction("ne_int", results, [number, zero])
        else:
            yield Instruction("select_double", [number], [operands[1], self.constant(1, INT), zero])
            yield Instruction(op, [], [operands[0], number], detail)

    def _with_integers(self, op: str, result: int, operands: Sequence[int]) -> Iterator[Instruction]:
        """The tape computes in int64, and cuts a narrower result to its size."""
        code: list[Instruction] = []

        def emit(name: str, *values: int, dtype: torch.dtype = INT) -> int:
            code.append(Instruction(name, [self.value(dtype)], values))
            return int(code[-1].results[0])

        dtype, x, zero = self.dtypes[result], operands[0], self.constant(0, INT)
        if op == "convert":
            source, target = (_KINDS.get(self.dtypes[y], "int") for y in (x, result))
            x = emit("copy_double" if source == target else f"{source}_to_{target}", x, dtype=dtype)
        elif op in ("neg", "abs"):
            negated = emit("sub_int", zero, x)
            x = (
                negated
                if op == "neg"
                else emit("select_double", emit("lt_int", x, zero, dtype=BOOL), negated, x)
            )
        elif op in ("max", "min"):
            less = emit("lt_int", *operands, dtype=BOOL)
            emit("select_double", less, *(operands if op == "min" else operands[::-1]))
        elif op == "not":
            x = emit("xor_int", x, self.constant(-1, INT))
        else:
            x = emit("select_double" if op == "select" else f"{op}_int", *operands, dtype=dtype)
        if op in _WRAPPING and dtype not in (*_KINDS, INT):
            if dtype.is_signed:
                spare = self.constant(64 - 8 * dtype.itemsize, INT)
                emit("shr_int", emit("shl_int", x, spare), spare)
            else:
                emit("and_int", x, self.constant(255, INT))
        yield from code[:-1]
        yield code[-1]._replace(results=[result])
