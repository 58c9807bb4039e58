"""Assembled programs, loaded into a library (csrc/tape/load.cpp) and run on plain tensors."""

import functools
import itertools
import math
import struct
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._dispatch import native, private
from .assembly import MOST_COLS, Assembled, Instruction
from .graph import Slot
from .limits import Unsupported
from .lowering import kernel_named
from .scalars import Site

_SCRATCH_BYTES = 256 << 20  # for the registers of a chunk of the batch, on a GPU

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


class SegmentedTape(Tape):
    """Under the GPU's drivers: a launch for each kernel and for each stretch of instructions between two,
    on a chunk of the batch whose registers are the rows of a matrix."""

    def load(self, assembled: Assembled) -> None:
        self._assembled = assembled._replace(setup=[], body=[])
        self._stages: list[tuple[Any, ...]] = []
        self._on_device: dict[torch.device, list[Any]] = {}
        for is_call, some in itertools.groupby(
            [*assembled.setup, *assembled.body], lambda x: x.name == "call"
        ):
            if is_call:
                for _, results, operands, site in some:
                    self._check(site)
                    # Results that nothing reads share a register, which must be written only once.
                    places = list({register: place for place, register in enumerate(results)}.items())
                    self._stages.append((site, *map(_indices, (operands, *zip(*places, strict=True)))))
            else:
                code = _code(self.backend, list(some), {})
                head = [assembled.wide, assembled.registers, assembled.status, 0, 0, 0, 0]
                number = self.loaded([*head, _opcode(self.backend, "end"), *code])
                self._stages.append((number, torch.tensor(code, dtype=torch.int32)))
        values = torch.tensor(list(assembled.constants.values()), dtype=self.dtype)
        self._stages.insert(0, (None, _indices(list(assembled.constants)), values[:, None]))

    def _check(self, site: Site) -> None:
        dtype = self.dtype.to_complex() if site.is_complex else self.dtype
        shapes = [x and torch.empty(x[0], device="meta") for x in site.inputs]
        kernel = kernel_named(site.kernel)
        if not kernel.scheme_of(self.backend, site.flags, dtype, batch=1, **kernel.sizes(shapes)):
            raise Unsupported(f"the kernel {site.kernel} does not take these sizes on this device")

    def __call__(self, operands: Sequence[Tensor], count: int) -> tuple[list[Tensor], Tensor | None]:
        assembled, device = self._assembled, operands[0].device
        if device not in self._on_device:
            self._on_device[device] = [(what, *(x.to(device) for x in rest)) for what, *rest in self._stages]
        outputs = [
            torch.zeros(y.shape, dtype=y.dtype, device=device)
            if i in self.summed
            else torch.empty((count, *y.shape), dtype=y.dtype, device=device)
            for i, y in enumerate(self.outputs)
        ]
        statuses = torch.empty(count, dtype=torch.uint8, device=device)
        chunk = max(1, _SCRATCH_BYTES // (assembled.registers * self.dtype.itemsize))
        for start in range(0, count, chunk):
            items = slice(start, start + chunk)
            registers = torch.empty(
                assembled.registers, min(chunk, count - start), dtype=self.dtype, device=device
            )
            for x, (first, words, _), shared in zip(operands, assembled.inputs, self.shared, strict=True):
                registers[first : first + words] = _rows(x[None] if shared else x[items])
            for stage in self._on_device[device]:
                self._run_stage(registers, *stage)
            for i, (y, slot, (first, words, _)) in enumerate(
                zip(outputs, self.outputs, assembled.outputs, strict=True)
            ):
                made = _items(registers[first : first + words], slot.shape, slot.dtype.is_complex)
                y.add_(made.sum(0)) if i in self.summed else y[items].copy_(made)
            statuses[items] = registers[assembled.status]
        is_readable = assembled.has_status and not (
            statuses.is_cuda and torch.cuda.is_current_stream_capturing()
        )
        return outputs, statuses if is_readable and statuses.any() else None

    def _run_stage(self, registers: Tensor, what: Any, *tensors: Tensor) -> None:
        if what is None:
            registers[tensors[0]] = tensors[1]
        elif isinstance(what, int):
            self.backend.ops.run_segment(what, tensors[0], registers)
        else:
            sources, targets, places = tensors
            registers[targets] = self._launch(what, registers[sources])[places]

    def _launch(self, site: Site, rows: Tensor) -> Tensor:
        kernel, operands = kernel_named(site.kernel), list[Tensor | None]()
        for described, declared in zip(site.inputs, kernel.inputs, strict=True):
            if described is None:
                operands.append(None)
                continue
            words = math.prod(described[0]) * (1 + described[1])
            x, rows = _items(rows[:words], *described), rows[words:]
            operands.append(x.int() if declared.kind == "int" else x)
        op, request = self.backend.kernels[site.kernel]
        results = [_rows(y).to(self.dtype) for y in op(request | site.flags, *operands) if y is not None]
        return torch.cat(results if kernel.has_info else [*results, rows.new_zeros(1, rows.shape[1])])


def _indices(numbers: Sequence[int]) -> Tensor:
    return torch.tensor(numbers, dtype=torch.int64)


def _rows(x: Tensor) -> Tensor:
    """A batch as a matrix with a row for each real number of an item."""
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    return x.reshape(len(x), math.prod(x.shape[1:])).T


def _items(rows: Tensor, shape: Sequence[int], is_complex: bool) -> Tensor:
    entries = torch.complex(rows[::2], rows[1::2]) if is_complex else rows
    return entries.T.reshape(rows.shape[1], *shape)
