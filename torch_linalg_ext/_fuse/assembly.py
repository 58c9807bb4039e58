"""From a program of scalars to a tape: instructions (csrc/tape/instructions.h) on numbered registers."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .graph import Slot
from .limits import MOST_REGISTERS, Unsupported
from .program import Lowered
from .scalars import MINUS_ONE, ONE, WHOLE_LIMIT, ZERO, Scalars

MOST_ROWS, MOST_COLS = 3, 4  # kMaxRows and kMaxCols
_UNUSED = -1  # a result that nothing reads
_LEAVES = ("constant", "input", "whole_limit", "result")


class Instruction(NamedTuple):
    """`detail` is a call's site, or the rows and columns of `products`, whose operands are its scale, its
    addends and its factors. Results and operands are scalars at first, and registers in the end."""

    name: str
    results: Sequence[int]
    operands: Sequence[int]
    detail: Any = None


class Port(NamedTuple):
    """The adjacent registers of an input or output."""

    first: int
    words: int
    is_used: bool = True


class Assembled(NamedTuple):
    wide: bool
    registers: int
    status: int
    has_status: bool
    inputs: list[Port]
    outputs: list[Port]
    constants: dict[int, float]
    setup: list[Instruction]  # which is the same for all items
    body: list[Instruction]
    warnings: list[Any]  # for each bit of the status after the first, an op and its arguments


class _Sum(NamedTuple):
    """result = addend + scale * dot(left, right)"""

    result: int
    addend: int
    scale: int
    left: tuple[int, ...]
    right: tuple[int, ...]


def _operands(node: tuple[Any, ...]) -> Sequence[int]:
    name = node[0]
    if name in _LEAVES:
        return node[1:2] if name == "result" else ()
    return node[1] + node[2] if name == "dot" else node[2] if name == "call" else node[1:]


def _count_uses(scalars: Scalars, roots: Sequence[int]) -> list[int]:
    nodes = scalars.nodes
    uses = [0] * len(nodes)
    for root in roots:
        uses[root] += 1
    for scalar in range(len(nodes) - 1, -1, -1):
        if uses[scalar]:
            for operand in _operands(nodes[scalar]):
                uses[operand] += 1
    return uses


def _varying(scalars: Scalars, uses: Sequence[int], shared: Sequence[bool]) -> list[bool]:
    """For each scalar, whether it depends on the item."""
    varying = [False] * len(uses)
    for scalar, node in enumerate(scalars.nodes):
        if uses[scalar]:
            is_input = node[0] == "input"
            varying[scalar] = (
                not shared[node[1]] if is_input else any(map(varying.__getitem__, _operands(node)))
            )
    return varying


def _select(scalars: Scalars, uses: Sequence[int], varying: Sequence[bool]) -> dict[int, Any]:
    """An instruction or a sum for each scalar. A product that is read once merges into its reader."""
    nodes, chosen = scalars.nodes, dict[int, Any]()
    results: dict[int, list[int]] = {}

    def absorbed(scalar: int, reader: int) -> Any:
        if uses[scalar] == 1 and varying[scalar] == varying[reader]:
            made = chosen.get(scalar)
            if (type(made) is _Sum and made.addend == ZERO) or (
                type(made) is Instruction and made.name == "mul"
            ):
                return made
        return None

    for scalar, node in enumerate(nodes):
        name = node[0]
        if not uses[scalar] or name in _LEAVES:
            if uses[scalar] and name == "result":
                results[node[1]][node[2]] = scalar
            continue
        made: Any = None
        if name == "dot":
            made = _Sum(scalar, ZERO, ONE, node[1], node[2])
        elif name == "call":
            results[scalar] = [_UNUSED] * (node[1].words + 1)
            made = Instruction(name, results[scalar], node[2], node[1])
        elif name in ("add", "sub", "neg"):
            x, y = node[1:] if name != "neg" else (ZERO, node[1])
            for term, other, negated in ((y, x, name != "add"), (x, y, False)):
                product = absorbed(term, scalar)
                takes_other = name == "sub" and not negated  # term - other
                if type(product) is Instruction and name != "neg":
                    fused = "minus_product" if negated else "product_minus" if takes_other else "product_plus"
                    made = Instruction(fused, (scalar,), (*product.operands, other))
                elif type(product) is _Sum and not takes_other:
                    scale = ONE if (product.scale == ONE) != negated else MINUS_ONE
                    made = _Sum(scalar, other, scale, product.left, product.right)
                if made:
                    del chosen[term]
                    break
        elif name == "narrow" and not scalars.wide:
            name = "copy"
        chosen[scalar] = made or Instruction(name, (scalar,), node[1:])
    return chosen


def _even_parts(things: Sequence[Any], most: int) -> list[Sequence[Any]]:
    count = -(-len(things) // most)
    return [things[i * len(things) // count : (i + 1) * len(things) // count] for i in range(count)]


def _tiles(sums: Sequence[_Sum]) -> Iterator[Instruction]:
    """Independent sums of one length and scale, in blocks that share their factors."""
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
                factors = itertools.chain.from_iterable(zip(*lines, strict=True))
                operands = [tile[0].scale, *(one.addend for one in tile), *factors]
                yield Instruction(
                    "products", [one.result for one in tile], operands, (len(some_rows), len(columns))
                )


def _grouped(chosen: Sequence[Any]) -> list[Instruction]:
    code: list[Instruction] = []
    run: dict[int, _Sum] = {}
    kind = None
    for made in chosen:
        is_sum = type(made) is _Sum
        if run and not (
            is_sum
            and (made.scale, len(made.left)) == kind
            and run.keys().isdisjoint((made.addend, *made.left, *made.right))
        ):
            code += _tiles(list(run.values()))
            run = {}
        if is_sum:
            run[made.result], kind = made, (made.scale, len(made.left))
        else:
            code.append(made)
    return [*code, *_tiles(list(run.values()))]


class _Registers:
    def __init__(self) -> None:
        self.count = 0
        self.of: dict[int, int] = {}  # by scalar
        self.kept: set[int] = set()  # the scalars whose registers are never reused
        self.free: list[int] = []

    def take(self, count: int = 1) -> int:
        self.count += count
        if self.count > MOST_REGISTERS:
            raise Unsupported(f"an item needs more than {MOST_REGISTERS:,} numbers at once")
        return self.count - count if count else 0

    def allocate(self, code: Sequence[Instruction]) -> list[Instruction]:
        of, free, kept = self.of, self.free, self.kept
        dying: list[Any] = []
        later = set(kept)
        for instruction in reversed(code):
            dying.append(set(instruction.operands) - later)
            later.update(dying[-1])
        allocated = []
        for name, results, operands, detail in code:
            sources = [of[x] for x in operands]
            free += [of[x] for x in dying.pop()]
            for x in results:
                if x not in of:
                    of[x] = free.pop() if free else self.take()
            allocated.append(Instruction(name, [of[x] for x in results], sources, detail))
        return allocated


def assemble(
    lowered: Lowered, slots: Sequence[Slot], shared: Sequence[bool], summed: Sequence[int]
) -> Assembled:
    scalars = lowered.scalars
    # An item that eager mode computes again must not count twice.
    outputs = [
        [scalars.apply("select", scalars.redo, ZERO, x) for x in words] if i in summed else words
        for i, words in enumerate(lowered.outputs)
    ]
    status = scalars.status()
    uses = _count_uses(scalars, [ZERO, ONE, MINUS_ONE, status, *itertools.chain.from_iterable(outputs)])
    varying = _varying(scalars, uses, shared)
    chosen = _select(scalars, uses, varying)
    setup, body = (_grouped([made for x, made in chosen.items() if varying[x] == v]) for v in (False, True))

    registers = _Registers()
    of, kept = registers.of, registers.kept
    of[_UNUSED] = registers.take()
    sizes = [math.prod(slot.shape) * (1 + slot.dtype.is_complex) for slot in slots]
    firsts = list(map(registers.take, sizes))
    constants, used = {}, set()
    for scalar, node in enumerate(scalars.nodes):
        if uses[scalar] and node[0] == "input":
            of[scalar] = firsts[node[1]] + node[2]
            used.add(node[1])
        elif uses[scalar] and (scalar == WHOLE_LIMIT or scalar in scalars.constants):
            of[scalar] = registers.take()
            constants[of[scalar]] = scalars.constants.get(scalar, 2.0 ** (53 if scalars.wide else 24))
    kept.update(x for x in of if not varying[x])

    # A result goes straight to its output's register. One that already has a register is copied there.
    ports, spare = [], itertools.count(len(uses))
    for words in outputs:
        ports.append(Port(registers.take(len(words)), len(words)))
        for register, x in enumerate(words, ports[-1].first):
            if x in of:
                copy = Instruction("copy", (next(spare),), (x,))
                (body if varying[x] else setup).append(copy)
                x = copy.results[0]
            of[x] = register
            kept.add(x)
    kept.add(status)
    kept.update(x for instruction in body for x in instruction.operands if not varying[x])
    setup, body = registers.allocate(setup), registers.allocate(body)
    inputs = [Port(first, size, i in used) for i, (first, size) in enumerate(zip(firsts, sizes, strict=True))]
    return Assembled(
        scalars.wide,
        registers.count,
        of[status],
        status != ZERO,
        inputs,
        ports,
        constants,
        setup,
        body,
        list(scalars.warnings),
    )
