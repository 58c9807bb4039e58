"""Assembled programs, loaded into a library (csrc/tape/load.cpp) and run on plain tensors."""

import functools
import itertools
import struct
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._dispatch import native, private
from .assembly import MOST_COLS, Assembled, Instruction
from .graph import Slot
from .scalars import Site

# Tapes to free at the next load. A garbage collection may run under a tracer, where no op must be called.
_unwanted: list[tuple[native.Backend, int]] = []


@functools.cache
def _opcode(backend: native.Backend, name: str) -> int:
    return int(backend.ops.find_instruction(name))


def _code(backend: native.Backend, code: Sequence[Instruction], sites: dict[Site, int]) -> list[int]:
    words: list[int] = []
    for name, results, operands, detail in code:
        opcode = _opcode(backend, name)
        if name == "call":
            words += (
                opcode,
                sites.setdefault(detail, len(sites)),
                len(operands) + len(results),
                *operands,
                *results,
            )
        elif name == "products":
            (rows, cols), factors = detail, operands[1 + len(results) :]
            words += (opcode + (rows - 1) * MOST_COLS + cols - 1, len(factors) // (rows + cols), operands[0])
            words += itertools.chain.from_iterable(zip(results, operands[1:], strict=False))
            words += factors
        else:
            words += (opcode, *results, *operands)
    return [*words, _opcode(backend, "end")]


def _listed(entries: Sequence[Sequence[int]]) -> list[int]:
    return [len(entries), *itertools.chain.from_iterable(entries)]


def _site(backend: native.Backend, site: Site) -> list[int]:
    words = [backend.kernels[site.kernel][1] | site.flags, site.is_complex]
    for operand in site.inputs:
        words += (0,) if operand is None else (1, *operand[0])
    return words


class Tape:
    """Calling it returns the outputs, and the items' statuses unless all are zero."""

    def __init__(
        self,
        backend: native.Backend,
        assembled: Assembled,
        slots: tuple[Sequence[Slot], Sequence[Slot]],
        shared: Sequence[bool],
        summed: Sequence[int],
    ) -> None:
        self.backend, self.warnings = backend, assembled.warnings
        self.inputs, self.outputs = slots
        self.shared, self.summed = shared, summed
        self.dtype = torch.float64 if assembled.wide else torch.float32
        self.load(assembled)

    def load(self, assembled: Assembled) -> None:
        raise NotImplementedError

    def __call__(self, operands: Sequence[Tensor], count: int) -> tuple[list[Tensor], Tensor | None]:
        raise NotImplementedError

    def held_as(self, slot: Slot) -> torch.dtype:
        return self.dtype.to_complex() if slot.dtype.is_complex else self.dtype

    def loaded(self, words: list[int]) -> int:
        number = int(self.backend.ops.load_tape(torch.tensor(words, dtype=torch.int64)))
        weakref.finalize(self, _unwanted.append, (self.backend, number))
        while _unwanted:
            backend, unwanted = _unwanted.pop()
            backend.ops.free_tape(unwanted)
        return number


class WholeTape(Tape):
    """On the CPU: one call, in which each thread takes a few packs of items through all of the tape."""

    def load(self, assembled: Assembled) -> None:
        backend = self.backend
        sites: dict[Site, int] = {}
        code = [*_code(backend, assembled.setup, sites), *_code(backend, assembled.body, sites)]
        inputs = [
            (port.first, port.words, shared, port.is_used)
            for port, shared in zip(assembled.inputs, self.shared, strict=True)
        ]
        outputs = [
            (port.first, i in self.summed, slot.dtype.is_complex, len(slot.shape), *slot.shape)
            for i, (port, slot) in enumerate(zip(assembled.outputs, self.outputs, strict=True))
        ]
        constants = [(i, *struct.unpack("q", struct.pack("d", x))) for i, x in assembled.constants.items()]
        lists: Sequence[Any] = (inputs, outputs, constants, [_site(backend, site) for site in sites])
        head = [assembled.wide, assembled.registers, assembled.status]
        self._number = self.loaded([*head, *itertools.chain.from_iterable(map(_listed, lists)), *code])
        self._run = private.unwrapped(backend.ops.run_tape.default)
        self._converts = any(x.dtype != self.dtype or len(x.shape) > 2 for x in self.inputs)
        self._converts_back = any(y.dtype != self.held_as(y) for y in self.outputs)

    def __call__(self, operands: Sequence[Tensor], count: int) -> tuple[list[Tensor], Tensor | None]:
        if self._converts:
            operands = [
                x.to(self.held_as(slot)).contiguous()
                if x.is_complex() or len(slot.shape) > 2
                else x.to(self.dtype)
                for x, slot in zip(operands, self.inputs, strict=True)
            ]
        try:
            outputs = self._run(self._number, count, operands)
        except RuntimeError as error:
            raise native.translated(error) from None
        statuses = outputs.pop() if len(outputs) > len(self.outputs) else None
        if self._converts_back:
            outputs = [y.to(slot.dtype) for y, slot in zip(outputs, self.outputs, strict=True)]
        return outputs, statuses
