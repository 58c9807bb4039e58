"""Runs a program on plain tensors: by its tape, and in eager mode for the items that the tape hands back."""

import math
import re
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._dispatch import native
from .._dispatch.shapes import broadcast_shapes
from .assembly import assemble
from .isolation import isolated
from .limits import Unsupported
from .program import Lowered, Program
from .scalars import REDO
from .tapes import Tape, WholeTape

_EAGER_CHUNK = 4096  # items at a time, which bounds the memory of eager mode's temporaries


def report(name: str, strict: bool, error: Exception, stacklevel: int = 2) -> None:
    """Says that a function cannot be fused."""
    place = f" at {error.place}" if isinstance(error, Unsupported) and error.place else ""
    cause = str(error) if isinstance(error, Unsupported) else f"tracing it raised {error!r}"
    if strict:
        raise RuntimeError(f"fuse: {name} cannot be fused{place}: {cause}") from error
    warnings.warn(f"fuse: {name} runs through torch.vmap{place}: {cause}", stacklevel=stacklevel + 1)


def build(
    program: Program,
    lowered: Lowered,
    backend: native.Backend,
    shared: tuple[bool, ...],
    summed: tuple[int, ...],
) -> Tape | None:
    """Makes and keeps the program's tape for one way to call it. It must be called in isolation."""
    assembled = assemble(lowered, program.inputs, shared, summed)
    if backend.name not in native.instruction_sets():
        program.tapes[backend, shared, summed] = None
        return None
    tape = WholeTape(backend, assembled, (program.inputs, program.outputs), shared, summed)
    program.tapes[backend, shared, summed] = tape
    return tape


def _tape(program: Program, *key: Any) -> Tape | None:
    def built() -> Any:
        return program.tapes[key] if key in program.tapes else build(program, program.lowered(), *key)

    try:
        return isolated(built)
    except Unsupported as error:
        report(
            f"a derivative of {program.name}" if program.derivatives else program.name, program.strict, error
        )
        program.tapes[key] = None
        return None


def batch_shape(program: Program, operands: Sequence[Tensor]) -> torch.Size:
    """Checks the operands, whose batches broadcast."""
    if len(operands) != len(program.inputs):
        raise RuntimeError(
            f"fuse: {program.name} takes {len(program.inputs)} tensors, but got {len(operands)}"
        )
    batches = []
    for position, (x, (shape, dtype)) in enumerate(zip(operands, program.inputs, strict=True)):
        dims = x.ndim - len(shape)
        if dims < 0 or x.shape[dims:] != shape or x.dtype != dtype:
            raise RuntimeError(
                f"fuse: tensor {position} of {program.name} must hold items of shape {shape} and {dtype}, "
                f"but it has shape {tuple(x.shape)} and {x.dtype}"
            )
        batches.append(x.shape[:dims])
    return broadcast_shapes(*batches)


def run(program: Program, operands: Sequence[Tensor], summed: tuple[int, ...]) -> list[Tensor]:
    """For any batch shapes."""
    batch = batch_shape(program, operands)
    count = math.prod(batch)
    flat = [
        x if x.ndim == len(shape) and batch else x.expand((*batch, *shape)).reshape(count, *shape)
        for x, (shape, _) in zip(operands, program.inputs, strict=True)
    ]
    outputs = run_flat(program, flat, summed, batch)
    if len(batch) == 1:
        return outputs
    return [y if i in summed else y.view((*batch, *y.shape[1:])).detach() for i, y in enumerate(outputs)]


def run_flat(
    program: Program, operands: Sequence[Tensor], summed: tuple[int, ...], batch: Sequence[int]
) -> list[Tensor]:
    """Each operand is one item, which all share, or has one batch dimension of all the items."""
    shared = tuple([x.ndim == rank for x, rank in zip(operands, program.ranks, strict=True)])
    first = operands[shared.index(False)]
    count, backend = first.shape[0], native.backend_for(first)
    if not first.is_cpu or not all([x.is_cpu for x in operands]):
        operands = _on_one_device(program, operands, first.device)
    key = backend, shared, summed
    tape = program.tapes[key] if key in program.tapes else backend and _tape(program, *key)
    if not tape:
        outputs = [
            first.new_zeros(y.shape if i in summed else (count, *y.shape), dtype=y.dtype)
            for i, y in enumerate(program.outputs)
        ]
        _in_eager_mode(
            program, operands, shared, summed, torch.arange(count, device=first.device), batch, outputs
        )
        return outputs

    outputs, statuses = tape(operands, count)
    if statuses is not None:
        again = (statuses & REDO).bool()
        _in_eager_mode(program, operands, shared, summed, again.nonzero()[:, 0], batch, outputs)
        for bit, (op, arguments) in enumerate(tape.warnings, 1):
            if (statuses[~again] & 1 << bit).any():
                op(torch.ones((), dtype=torch.bool), *arguments)
    return outputs


def _on_one_device(program: Program, operands: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    for x in operands:
        if x.device != device and not (x.is_cpu and x.ndim == 0):
            raise RuntimeError(f"fuse: the tensors of {program.name} are on both {device} and {x.device}")
    return [x.to(device) for x in operands]


def _in_eager_mode(
    program: Program,
    operands: Sequence[Tensor],
    shared: Sequence[bool],
    summed: Sequence[int],
    items: Tensor,
    batch: Sequence[int],
    outputs: Sequence[Tensor],
) -> None:
    """Puts these items' results into the outputs, or adds them there."""
    function = torch.vmap(program.function(mapped=True))
    for some in items.split(_EAGER_CHUNK) if len(items) else ():
        inputs = [
            (x.expand(len(some), *x.shape) if is_shared else x[some]).detach().contiguous()
            for x, is_shared in zip(operands, shared, strict=True)
        ]
        try:
            results = isolated(lambda: function(inputs), some.device)  # noqa: B023
        except torch.linalg.LinAlgError as error:
            raise torch.linalg.LinAlgError(_renumbered(str(error), some, batch)) from None
        for i, (y, result) in enumerate(zip(outputs, results, strict=True)):
            y.add_(result.sum(0)) if i in summed else y.index_copy_(0, some, result)


def _renumbered(message: str, items: Tensor, batch: Sequence[int]) -> str:
    """An error about one of some items, as it would be about the whole batch."""

    def whole(match: re.Match[str]) -> str:
        first, *inner = map(int, re.findall(r"\d+", match[0]))
        index = (*map(int, torch.unravel_index(items[first], tuple(batch))), *inner)
        return f"Batch element {index[0] if len(index) == 1 else index}"

    return re.sub(r"Batch element (\d+|\([\d, ]+\))", whole, message, count=1)
