"""The op that runs a program.

Like a primitive's, its operands' batches broadcast. Each output has the whole batch, unless `summed` lists
it: then it is the sum over the batch. A derivative is the same op on another program.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch import private
from .._dispatch.direct import WATCHED
from .._dispatch.functions import is_in_first_pass
from .._dispatch.inspection import way_of
from .._dispatch.primitive import Primitive
from .._dispatch.shapes import with_mapped_first
from . import anomaly, stages
from .derivatives import Derivative
from .execution import batch_shape, on_any_batch, report, run_flat, sharing
from .list_op import Call, Gradients, ListOp, spread
from .program import PROGRAMS, Program

_MOST_UNSUMMED = 4096  # entries of a summed output that torch.vmap may form for each item


def is_direct(operands: Sequence[Tensor]) -> bool:
    """Whether they are plain, and no transform or tracer is at work."""
    return way_of(*operands) != WATCHED


def call(program: Program, operands: Sequence[Tensor], summed: tuple[int, ...], count: int | None) -> Any:
    """The op, less the dispatcher's cost for plain tensors. A `count` vouches that each operand is a valid
    item or a batch of that many, and that the program runs whole."""
    if count is None or not is_direct(operands):
        PROGRAMS[program.text] = program
        return dispatch(program.text, program.ranks, operands, summed)
    return directly(program, operands, summed, count)


def _unrecorded(program: Program) -> Program:
    """What runs when no backward pass is recorded. A checkpoint's two runs must part equal values alike."""
    return program.for_backward if is_in_first_pass() else program


def directly(program: Program, operands: Sequence[Tensor], summed: tuple[int, ...], count: int) -> Any:
    if torch.is_grad_enabled() and private.any_requires_grad(*operands):
        program = program.for_backward
        operands = [x.clone() if x.is_inference() else x for x in operands]  # which autograd cannot save
        compute = functools.partial(run_flat, program, summed=summed, batch=(count,))
        return _FUSED.node((_FUSED.facts(operands, (program, summed, count)), compute), *operands)
    return run_flat(_unrecorded(program), operands, summed, (count,))


class _OnShards(NamedTuple):
    """A program, as a subclass's handler sees a primitive."""

    text: str
    ranks: tuple[int, ...]

    def __call__(self, *operands: Tensor) -> Any:
        return tuple(FUSED(operands, self.text, []))


def dispatch(text: str, ranks: tuple[int, ...], operands: Sequence[Tensor], summed: Sequence[int]) -> Any:
    for x in operands:
        if type(x) in Primitive.subclass_handlers:
            outputs = Primitive.subclass_handlers[type(x)](_OnShards(text, ranks), tuple(operands))
            dims = list(range(max(y.ndim - rank for y, rank in zip(operands, ranks, strict=True))))
            return [y.sum(dims) if i in summed and dims else y for i, y in enumerate(outputs)]
    return FUSED(list(operands), text, list(summed))


def _unpacked(options: Sequence[Any]) -> tuple[Program, tuple[int, ...], int | None]:
    """From the op's arguments, or from those of the short way."""
    return (PROGRAMS[options[0]], tuple(options[1]), None) if len(options) == 2 else options  # type: ignore[return-value]


def _reaching(
    program: Program, wrt: tuple[int, ...], of: tuple[int, ...]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Those of some inputs and outputs that a derivative connects."""
    if (wrt, of) not in program.flows:
        inputs = set(range(len(program.inputs)))
        sources = {i: set(wrt) & (inputs if program.derivatives else program.graph.sources[i]) for i in of}
        outputs = tuple(i for i in of if sources[i] and program.outputs[i].is_differentiable)
        program.flows[wrt, of] = tuple(i for i in wrt if any(i in sources[y] for y in outputs)), outputs
    return program.flows[wrt, of]


def _places(flags: Sequence[Any]) -> tuple[int, ...]:
    return tuple([i for i, flag in enumerate(flags) if flag is not None and flag is not False])


class _Fused(ListOp):
    """It saves the operands alone."""

    schema = "_fused(Tensor[] operands, str program, int[] summed) -> Tensor[]"

    def compute(self, operands: Sequence[Tensor], text: str, summed: Sequence[int]) -> Sequence[Tensor]:
        outputs = self.in_parts(operands, text, summed)
        if outputs is None:
            program = _unrecorded(PROGRAMS[text])
            return [y.detach() for y in on_any_batch(run_flat, program, operands, tuple(summed))]
        return [y.resolve_conj().clone(memory_format=torch.contiguous_format) for y in outputs]

    def in_parts(
        self, operands: Sequence[Tensor], text: str, summed: Sequence[int]
    ) -> Sequence[Tensor] | None:
        program = PROGRAMS[text]
        if (
            torch.is_grad_enabled()
            and private.any_requires_grad(*operands)
            and program.for_backward is not program
        ):
            return list(call(program.for_backward, operands, tuple(summed), None))
        has_batch = bool(batch_shape(program, operands))
        shared = sharing(program, operands) if has_batch else (False,) * len(operands)
        split = stages.split(program, shared, tuple(summed), operands[shared.index(False)].device)
        if split and split.error and (program.strict or not split.is_reported):
            split.is_reported = True
            report(program.name, program.strict, split.error)
        if split is None:
            return None
        return on_any_batch(functools.partial(split.run, call), program, operands, tuple(summed))

    def fake(self, operands: Sequence[Tensor], text: str, summed: Sequence[int]) -> list[Tensor]:
        program = PROGRAMS[text]
        batch = batch_shape(program, operands)
        like = max(zip(operands, program.ranks, strict=True), key=lambda pair: pair[0].ndim - pair[1])[0]
        return [
            like.new_empty(shape if i in summed else (*batch, *shape), dtype=dtype)
            for i, (shape, dtype) in enumerate(program.outputs)
        ]

    def batched(
        self, size: int, dims: Sequence[int | None], operands: Sequence[Tensor], text: str, summed: Any
    ) -> Any:
        """The mapped dimension becomes the outermost one of the batch, and stays out of the sums."""
        program = PROGRAMS[text]
        if size and any(torch.Size(program.outputs[i].shape).numel() > _MOST_UNSUMMED for i in summed):
            each = (
                [x if dim is None else x.select(dim, i) for x, dim in zip(operands, dims, strict=True)]
                for i in range(size)
            )
            return list(map(torch.stack, zip(*(FUSED(some, text, summed) for some in each), strict=True)))
        moved, depth = with_mapped_first(operands, dims, program.ranks)
        inner = list(range(1, 1 + depth))
        return [y.sum(inner) if i in summed and inner else y for i, y in enumerate(FUSED(moved, text, []))]

    def inert(self, needed: Sequence[bool], *options: Any) -> Sequence[int]:
        program = _unpacked(options)[0]
        if needed not in program.flows:
            every = tuple(range(len(program.outputs)))
            moving = _reaching(program, _places(needed), every)[1]
            program.flows[needed] = [i for i in every if i not in moving]
        return program.flows[needed]

    def vjp(self, call_: Call, cotangents: Gradients) -> Gradients:
        (program, _, count), operands = _unpacked(call_.options), call_.operands
        wrt, of = _reaching(program, _places(call_.needed), _places(cotangents))
        if not of:
            return [None] * len(operands)
        summed = tuple([place for place, i in enumerate(wrt) if operands[i].ndim == program.ranks[i]])
        derived, given = (
            program.derived(Derivative("vjp", wrt, of)),
            (*operands, *[cotangents[i] for i in of]),
        )
        gradients = call(derived, given, summed, count)
        if torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled() and is_direct(given):
            anomaly.explain(derived, given, gradients)
        if not gradients[0].is_cpu:
            gradients = [g.to(operands[i].device) for i, g in zip(wrt, gradients, strict=True)]
        return spread(gradients, wrt, len(operands))

    def jvp(self, call_: Call, tangents: Gradients) -> Gradients:
        program, summed, _ = _unpacked(call_.options)
        every = tuple(range(len(program.outputs)))
        of = _reaching(program, tuple(range(len(tangents))), every)[1]
        if not of:
            return [None] * len(every)
        wrt = _places(tangents)
        derived, places = (
            program.derived(Derivative("jvp", wrt, of)),
            tuple(p for p, i in enumerate(of) if i in summed),
        )
        return spread(
            call(derived, (*call_.operands, *(tangents[i] for i in wrt)), places, None), of, len(every)
        )


_FUSED = _Fused()
FUSED = _FUSED.op
