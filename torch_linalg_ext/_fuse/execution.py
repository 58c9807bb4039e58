"""Runs a program on plain tensors: by its tape or kernel, and in eager mode for the items handed back."""

import contextlib
import gc
import math
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._dispatch import native, plan
from .._dispatch.shapes import broadcast_shapes
from .gpu.run import Kernel
from .limits import Unsupported
from .program import Program
from .suspension import suspended
from .tape.run import Tape

_EAGER_ITEMS, _EAGER_ENTRIES = 4096, 1 << 24  # at a time, which bounds the memory of eager mode's temporaries


def report(name: str, strict: bool, error: Exception, stacklevel: int = 2) -> None:
    """Says that a function cannot be fused."""
    place = f" at {error.place}" if isinstance(error, Unsupported) and error.place else ""
    cause = (
        f"{error}. To fuse it, {error.remedy}."
        if isinstance(error, Unsupported)
        else f"tracing it raised {error!r}"
    )
    if strict:
        raise RuntimeError(f"fuse: {name} cannot be fused{place}: {cause}") from error
    warnings.warn(f"fuse: {name} runs through torch.vmap{place}: {cause}", stacklevel=stacklevel + 1)


@contextlib.contextmanager
def _uncollected() -> Iterator[None]:
    """Compiling makes many objects and no garbage, and searching them would take a third of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def runner_for(
    program: Program, backend: native.Backend | None, shared: tuple[bool, ...], summed: tuple[int, ...]
) -> Any:
    """The program's tape or kernel for one way to call it; None if eager mode must serve."""
    key = backend, shared, summed
    if key not in program.runners:
        with suspended(), _uncollected():
            if backend is None or not (backend.runtime or backend.name in native.instruction_sets()):
                program.runners[key] = None
            elif backend.runtime:
                program.runners[key] = Kernel(program.name, program.form(shared, summed), backend.runtime)
            else:
                program.runners[key] = Tape(program.form(shared, summed), backend)
    return program.runners[key]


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


def on_any_batch(
    run: Callable[..., Sequence[Tensor]],
    program: Program,
    operands: Sequence[Tensor],
    summed: tuple[int, ...],
) -> list[Tensor]:
    """Calls a function like `run_flat` on operands of any batch shapes."""
    batch = batch_shape(program, operands)
    count = math.prod(batch)
    flat = [
        x if x.ndim == len(shape) and batch else x.expand((*batch, *shape)).reshape(count, *shape)
        for x, (shape, _) in zip(operands, program.inputs, strict=True)
    ]
    outputs = run(program, flat, summed, batch)
    return [
        y if i in summed or len(batch) == 1 else y.view((*batch, *y.shape[1:])) for i, y in enumerate(outputs)
    ]


def sharing(program: Program, operands: Sequence[Tensor]) -> tuple[bool, ...]:
    return tuple([x.ndim == rank for x, rank in zip(operands, program.ranks, strict=True)])


def run_flat(
    program: Program, operands: Sequence[Tensor], summed: tuple[int, ...], batch: Sequence[int]
) -> list[Tensor]:
    """Each operand is one item, which all share, or has one batch dimension of all the items."""
    shared = sharing(program, operands)
    first = operands[shared.index(False)]
    if not first.is_cpu or not all([x.is_cpu for x in operands]):
        check_devices(program, operands, shared)
    backend = native.backend_for(first)
    try:
        runner = runner_for(program, backend, shared, summed)
    except Unsupported as error:
        report(
            f"a derivative of {program.name}" if program.derivatives else program.name, program.strict, error
        )
        runner = program.runners[backend, shared, summed] = None

    if plan.precompiler and runner:
        key = plan.precompiler.runtime, shared, summed
        kernel = program.runners[key] = program.runners.get(key) or Kernel(
            program.name, program.form(shared, summed), key[0]
        )
        plan.precompiler.source(*kernel.sources(kernel.prepared(operands)[1]))

    ran = runner and runner(operands, first.shape[0])
    if ran and ran[1] is None:
        return ran[0]
    eager = _Eager(program, operands, shared, summed, batch)
    return eager.mend(runner, *ran) if ran else eager.run()


def check_devices(program: Program, operands: Sequence[Tensor], shared: Sequence[bool]) -> torch.device:
    """The items' device. A shared tensor may also be on the CPU."""
    device = operands[shared.index(False)].device
    for x, is_shared in zip(operands, shared, strict=True):
        if x.device != device and not (x.is_cpu and is_shared):
            raise RuntimeError(f"fuse: the tensors of {program.name} are on both {device} and {x.device}")
    return device


def eager_chunk(program: Program) -> int:
    largest = max(math.prod(slot.shape) for slot in program.outputs)
    return max(1, min(_EAGER_ITEMS, _EAGER_ENTRIES // max(largest, 1)))


class _Eager:
    def __init__(
        self,
        program: Program,
        operands: Sequence[Tensor],
        shared: Sequence[bool],
        summed: Sequence[int],
        batch: Sequence[int],
    ) -> None:
        self.program, self.shared, self.summed, self.batch = program, shared, summed, batch
        self.first = operands[shared.index(False)]
        self.operands = [x.detach().to(self.first.device) for x in operands]

    def run(self) -> list[Tensor]:
        count = len(self.first)
        outputs = [
            self.first.new_zeros(y.shape if i in self.summed else (count, *y.shape), dtype=y.dtype)
            for i, y in enumerate(self.program.outputs)
        ]
        self._fill(outputs, torch.arange(count, device=self.first.device))
        return outputs

    def mend(self, runner: Any, outputs: list[Tensor], statuses: Tensor) -> list[Tensor]:
        """Does what the items' signals ask for."""
        due = [(signal, (statuses & 1 << bit) != 0) for bit, signal in enumerate(runner.signals)]
        again = next(
            (items for signal, items in due if signal.kind == "redo"),
            torch.zeros_like(statuses, dtype=torch.bool),
        )
        if self.summed and again.any():  # which have added nonsense to the sums
            rest = (~again).nonzero()[:, 0]
            sums = runner(self._of(rest), len(rest))[0]
            outputs = [sums[i] if i in self.summed else y for i, y in enumerate(outputs)]
        self._fill(outputs, again.nonzero()[:, 0])
        for signal, items in due:
            if signal.kind != "redo" and (items := items & ~again).any():
                op, arguments, *place = signal.detail
                try:
                    op(
                        items.view(tuple(self.batch)) if place else torch.ones((), dtype=torch.bool),
                        *arguments,
                    )
                except RuntimeError as error:
                    raise self._located(error, str(error), *place) from None
        return outputs

    def _of(self, items: Tensor) -> list[Tensor]:
        return [x if is_shared else x[items] for x, is_shared in zip(self.operands, self.shared, strict=True)]

    def _computed(self, items: Tensor) -> Sequence[Tensor]:
        dims = ([None if is_shared else 0 for is_shared in self.shared],)
        with suspended():
            return torch.vmap(self.program.function(mapped=True), dims)(self._of(items))

    def _fill(self, outputs: Sequence[Tensor], items: Tensor) -> None:
        """Puts these items' results into the outputs, or adds them there."""
        for some in items.split(eager_chunk(self.program)) if len(items) else ():
            try:
                results = self._computed(some)
            except (RuntimeError, IndexError, ValueError) as error:
                raise self._first_failure(some, error) from None
            for i, (y, result) in enumerate(zip(outputs, results, strict=True)):
                y.add_(result.sum(0)) if i in self.summed else y.index_copy_(0, some, result)

    def _first_failure(self, items: Tensor, error: Exception) -> Exception:
        while len(items) > 1 and not (items.is_cuda and "CUDA error" in str(error)):
            for half in items.chunk(2):
                try:
                    self._computed(half)
                except (RuntimeError, IndexError, ValueError) as own:
                    items, error = half, own
                    break
            else:
                return error
        index = tuple(map(int, torch.unravel_index(items[0], tuple(self.batch)))) if self.batch else ()

        def element(match: re.Match[str] | None = None) -> str:
            whole = (*index, *map(int, re.findall(r"\d+", match[0])[1:] if match else ()))
            return f"Batch element {whole[0] if len(whole) == 1 else whole}"

        message, count = re.subn(r"Batch element (\d+|\([\d, ]+\))", element, str(error), count=1)
        return self._located(
            error, message if count else f"({element()}): {message}", getattr(error, "place", "")
        )

    def _located(self, error: Exception, message: str, place: str = "") -> Exception:
        located = type(error)(
            f"{message}\n  in the fused function {self.program.name}{f', at {place}' if place else ''}"
        )
        located.is_an_items = True  # type: ignore[attr-defined]
        return located
