"""From the typed form to a tape: instructions on numbered registers, as csrc/tape/load.cpp reads them."""

import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..._dispatch import native
from ..form.nodes import BOOL, DOUBLE, FLOAT, INT, TRUE, ZERO_INT, Access, Buffer, Site
from ..form.statements import Form, Statement, walk
from ..graph import Slot, word_dtype
from ..limits import MOST_REGISTERS, SHORTEN, Unsupported
from .selection import MOST_COLS, MOST_ROWS, Instruction, Selector

_TYPES = (FLOAT, DOUBLE, INT, torch.int32, torch.int16, torch.int8, torch.uint8, BOOL)  # as in tape.h


class _Registers:
    def __init__(self, dtypes: Sequence[torch.dtype]) -> None:
        self.count = 0
        self._dtypes = dtypes
        self.of: dict[int | None, int] = {None: self.take(2)}  # by value; None is a result that nothing reads
        self.kept: set[int] = set()  # the values whose registers are never reused
        self._free: dict[int, list[int]] = {1: [], 2: []}

    def width(self, value: int) -> int:
        return 1 if self._dtypes[value] in (FLOAT, BOOL) else 2

    def take(self, count: int) -> int:
        self.count += count
        if self.count > 2 * MOST_REGISTERS:
            raise Unsupported(f"an item needs more than {MOST_REGISTERS:,} numbers at once", SHORTEN)
        return self.count - count

    def allocate(self, code: Sequence[Instruction]) -> list[Instruction]:
        of, dying, allocated = self.of, self._last_uses(code), []
        for (name, results, operands, detail), dead in zip(code, dying, strict=True):
            sources = [of[x] for x in operands]
            if name != "loop":  # which must not put its step where its condition is
                self._release(dead)
            for x in results:
                if x not in of:
                    free = self._free[self.width(x)]
                    of[x] = free.pop() if free else self.take(self.width(x))
            if name == "loop":
                self._release(dead)
            allocated.append(Instruction(name, [of[x] for x in results], sources, detail))
        return allocated

    def _release(self, values: Sequence[int]) -> None:
        for x in values:
            self._free[self.width(x)].append(self.of[x])

    def _last_uses(self, code: Sequence[Instruction]) -> list[list[int]]:
        """What a loop uses and has not made itself lives to the end of that loop."""
        born: dict[int, int] = {}
        last: dict[int, int] = {}
        starts: list[tuple[int, set[int]]] = []
        for place, (name, results, operands, _) in enumerate(code):
            for x in operands:
                last[x] = place
            for x in results:
                born.setdefault(x, place)
            if starts:
                starts[-1][1].update(operands, results)
            if name == "loop":
                starts.append((place, set()))
            elif name == "repeat":
                start, used = starts.pop()
                outer = [x for x in used if born.get(x, -1) < start]
                last.update(dict.fromkeys(outer, place))
                if starts:
                    starts[-1][1].update(outer)
        dying: list[list[int]] = [[] for _ in code]
        for x, place in last.items():
            if x not in self.kept and x is not None:
                dying[place].append(x)
        return dying


def _listed(entries: Sequence[Sequence[int]]) -> list[int]:
    return [len(entries), *itertools.chain.from_iterable(entries)]


def _described(slot: Slot, is_shared: bool, first: int = -1, zeroed: bool = False) -> list[int]:
    kind = _TYPES.index(word_dtype(slot.dtype))
    return [kind, slot.dtype.is_complex, is_shared, first, zeroed, len(slot.shape), *slot.shape]


class _Assembler:
    def __init__(self, form: Form, backend: native.Backend) -> None:
        self.form, self.backend = form, backend
        self.selector = Selector(form)
        self.registers = _Registers(self.selector.dtypes)
        self.tables, self.scratch = form.buffers("table"), form.buffers("scratch")
        self.sites: dict[Site, int] = {}
        self.opcodes: dict[str, int] = {}
        self.setup: list[Instruction] = []
        self.body: list[Instruction] = []

    def words(self) -> list[int]:
        form, selector, registers = self.form, self.selector, self.registers
        inputs = self._inputs()
        self.setup += selector.code(form.setup)
        self.body += selector.code(form.body)
        made_once = {x for one in self.setup for x in one.results}
        outputs = [self._output(output, made_once) for output in form.outputs]

        read = {x for one in (*self.setup, *self.body) for x in one.operands} | set(form.signals.values())
        constants = []
        for x in sorted(read & selector.constants.keys()):
            dtype, value = selector.dtypes[x], selector.constants[x]
            registers.of[x] = registers.take(registers.width(x))
            bits = struct.unpack("q", struct.pack("d", value))[0] if dtype.is_floating_point else int(value)
            constants.append((_TYPES.index(dtype), registers.of[x], -bits if dtype is BOOL else bits))
            registers.kept.add(x)
        registers.kept.update(
            form.signals.values(), (x for one in self.body for x in one.operands if x in made_once)
        )
        code = [word for part in (self.setup, self.body) for word in self._encoded(registers.allocate(part))]

        scratch = [
            _described(
                Slot((x.words,), x.dtype if x.dtype.is_floating_point else INT), x in form.shared_scratch
            )
            for x in self.scratch
        ]
        signals = [(registers.of[x],) for x in form.signals.values()]
        # The items of a tile wait for its slowest one, so fewer share a tile where their steps differ.
        diverges = any(x.op == "loop" and x.detail.again != TRUE for x in walk(form.body))
        lists: Any = inputs, outputs, scratch, signals, constants, list(map(self._site, self.sites))
        return [registers.count, 2 if diverges else 4, *itertools.chain(*map(_listed, lists)), *code]

    def _inputs(self) -> list[list[int]]:
        """The driver moves real inputs into registers. Integers are loaded by instructions."""
        form, registers = self.form, self.registers
        firsts: dict[int, int] = {}
        for x, (position, word) in sorted(form.words.items()):
            dtype, width = form.dtypes[x], registers.width(x)
            if not dtype.is_floating_point:
                access = Access(Buffer("input", dtype, 0, position), word, 0)
                code = self.setup if form.shared[position] else self.body
                code += self.selector.instructions(Statement("load", [x], [ZERO_INT], access))
                continue
            if position not in firsts:
                shape, whole = form.inputs[position]
                firsts[position] = registers.take(math.prod(shape) * (1 + whole.is_complex) * width)
            registers.of[x] = firsts[position] + word * width
            if form.shared[position]:
                registers.kept.add(x)
        return [
            *(_described(slot, form.shared[i], firsts.get(i, -1)) for i, slot in enumerate(form.inputs)),
            *(_described(Slot((x.words,), x.dtype), True) for x in self.tables),
        ]

    def _output(self, output: Any, made_once: set[int]) -> list[int]:
        """A real result goes straight to its output's register, or is copied there if it has another."""
        selector, registers = self.selector, self.registers
        slot, buffer, words, is_summed = output
        if not words or not buffer.dtype.is_floating_point:
            for word, x in enumerate(words or ()):
                kind = "add_to" if is_summed else "store"
                self.body += selector.instructions(
                    Statement(kind, (), [ZERO_INT, x], Access(buffer, word, 0))
                )
            return _described(slot, is_summed, zeroed=buffer.accumulates and not is_summed)
        width = registers.width(words[0])
        first = registers.take(len(words) * width)
        for word, x in enumerate(words):
            if x in registers.of or x in selector.constants:
                copy = selector.copy(selector.value(buffer.dtype), x)
                is_once = (
                    x in made_once
                    or x in selector.constants
                    or (x in self.form.words and x in registers.kept)
                )
                (self.setup if is_once else self.body).append(copy)
                x = copy.results[0]
                made_once.update([x] * is_once)
            registers.of[x] = first + word * width
            registers.kept.add(x)
        return _described(slot, is_summed, first)

    def _site(self, site: Site) -> list[int]:
        words = [self.backend.kernels[site.kernel][1] | site.flags, site.dtype is DOUBLE, site.is_complex]
        for operand in site.inputs:
            words += (0,) if operand is None else (1, *operand[0])
        return words

    def _opcode(self, name: str) -> int:
        if name not in self.opcodes:
            self.opcodes[name] = int(self.backend.ops.find_instruction(name))
        return self.opcodes[name]

    def _place_of(self, buffer: Buffer) -> int:
        inputs, outputs = len(self.form.inputs), len(self.form.outputs)
        if buffer.kind in ("input", "output"):
            return buffer.position + (inputs + len(self.tables)) * (buffer.kind == "output")
        if buffer.kind == "table":
            return inputs + self.tables.index(buffer)
        return inputs + len(self.tables) + outputs + self.scratch.index(buffer)

    def _encoded(self, code: Sequence[Instruction]) -> Iterator[int]:
        words: list[int] = []
        starts = []
        for name, results, operands, detail in code:
            opcode = self._opcode("add" if name == "add_to" else name)
            if name == "call":
                site = self.sites.setdefault(detail, len(self.sites))
                words += (opcode, site, len(operands) + len(results), *operands, *results)
            elif name == "products":
                (rows, cols, rounds, is_double), factors = detail, operands[1 + len(results) :]
                shape = ((is_double + 2 * rounds) * MOST_ROWS + rows - 1) * MOST_COLS + cols - 1
                words += (opcode + shape, len(factors) // (rows + cols), operands[0])
                words += itertools.chain.from_iterable(zip(results, operands[1:], strict=False))
                words += factors
            elif name in ("load", "store", "add_to"):
                (buffer, offset, scale, _), is_uniform = detail
                value = results[0] if results else operands[1]
                words += (opcode, value, self._place_of(buffer), offset, scale, operands[0], is_uniform)
            elif name == "clear":
                words += (opcode, self._place_of(detail.buffer))
            elif name == "loop":
                starts.append(len(words))
                words += (opcode, *results, *operands, 0)
            elif name == "repeat":
                start = starts.pop()
                words += (opcode, *operands, len(words) - start - 5, detail)
                words[start + 4] = len(words) - start
            else:
                words += (opcode, *results, *operands)
        return iter([*words, self._opcode("end")])


def assemble(form: Form, backend: native.Backend) -> list[int]:
    return _Assembler(form, backend).words()
