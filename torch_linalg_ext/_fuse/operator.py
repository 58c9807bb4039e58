"""The op that runs a program, and its rules for every transform and tracer.

Like a primitive's, its operands' batches broadcast. Each output has the whole batch, unless `summed` lists
it: then it is the sum over the batch. A derivative is the same op on another program.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch import private
from .._dispatch.inspection import PLAIN_TYPES, has_tangent
from .._dispatch.primitive import LIBRARY, Primitive, define
from .execution import batch_shape, run, run_flat
from .program import Derivative, Program, parse

FUSED = define("_fused(Tensor[] operands, str program, int[] summed) -> Tensor[]")


def call(program: Program, operands: Sequence[Tensor], summed: tuple[int, ...], count: int | None) -> Any:
    """The op, less the dispatcher's cost for plain tensors. A `count` vouches that each operand is a valid
    item or a batch of that many."""
    if (
        count is None
        or private.in_dual_level()
        or private.is_function_mode_enabled()
        or private.is_jit_tracing()
        or private.are_transforms_active()
    ):
        return dispatch(program.text, program.ranks, operands, summed)
    for x in operands:
        if type(x) not in PLAIN_TYPES or private.is_subclass_like(x):
            return dispatch(program.text, program.ranks, operands, summed)
    if torch.is_grad_enabled() and private.any_requires_grad(*operands):
        return _apply((program, summed, count, None), *operands)
    return run_flat(program, operands, summed, (count,))


class _OnShards(NamedTuple):
    """A program, as a subclass's handler sees a primitive."""

    text: str
    ranks: tuple[int, ...]

    def __call__(self, *operands: Tensor) -> Any:
        return tuple(FUSED(operands, self.text, []))


def dispatch(text: str, ranks: tuple[int, ...], operands: Sequence[Tensor], summed: Sequence[int]) -> Any:
    for x in operands:
        if type(x) in Primitive.subclass_handlers and not summed:
            return Primitive.subclass_handlers[type(x)](_OnShards(text, ranks), tuple(operands))
    return FUSED(list(operands), text, list(summed))


def _kernel(operands: list[Tensor], text: str, summed: list[int]) -> list[Tensor]:
    with (
        private.set_key_excluded(private.DispatchKey.Conjugate, False),
        private.set_key_excluded(private.DispatchKey.Negative, False),
        torch.no_grad(),
        private.set_forward_grad_enabled(False),
    ):
        return run(parse(text), operands, tuple(summed))


def _fake(operands: list[Tensor], text: str, summed: list[int]) -> list[Tensor]:
    program = parse(text)
    batch = batch_shape(program, operands)
    like = max(zip(operands, program.ranks, strict=True), key=lambda pair: pair[0].ndim - pair[1])[0]
    return [
        like.new_empty(shape if i in summed else (*batch, *shape), dtype=dtype)
        for i, (shape, dtype) in enumerate(program.outputs)
    ]


def _batched(_: Any, in_dims: Any, operands: list[Tensor], text: str, summed: list[int]) -> Any:
    """The mapped dimension becomes the outermost one of the batch, and stays out of the sums."""
    triples = list(zip(operands, in_dims[0], parse(text).ranks, strict=True))
    depth = max(x.ndim - rank - (dim is not None) for x, dim, rank in triples)
    moved = []
    for x, dim, rank in triples:
        if dim is not None:
            x = x.movedim(dim, 0)
            while x.ndim < 1 + depth + rank:
                x = x.unsqueeze(1)
        moved.append(x)
    inner = list(range(1, 1 + depth))
    outputs = [y.sum(inner) if i in summed and inner else y for i, y in enumerate(FUSED(moved, text, []))]
    return outputs, [0] * len(outputs)


class _Fused(private.SingleLevelFunction):
    """Records one level of autograd, as _dispatch/autograd.py does. It saves the operands alone."""

    @staticmethod
    def forward(ctx: Any, state: tuple[Any, ...], *operands: Tensor) -> tuple[Tensor, ...]:
        program, summed, count, beneath = ctx.state = state
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands)
        if beneath is None:
            return tuple(run_flat(program, operands, summed, (count,)))
        ctx.save_for_forward(*operands)
        keyset, grad_enabled, forward_grad_enabled = beneath
        with torch.set_grad_enabled(grad_enabled), private.set_forward_grad_enabled(forward_grad_enabled):
            return tuple(_redispatch(keyset, list(operands), program.text, list(summed)))

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Tensor | None, ...]:
        (program, _, count, _), operands = ctx.state, ctx.saved_tensors
        wrt = tuple([i for i, needed in enumerate(ctx.needs_input_grad[1:]) if needed])
        of = tuple(
            [i for i, g in enumerate(cotangents) if g is not None and program.outputs[i].is_differentiable]
        )
        gradients: list[Tensor | None] = [None] * len(operands)
        if of:
            summed = tuple([place for place, i in enumerate(wrt) if operands[i].ndim == program.ranks[i]])
            derived = program.derived(Derivative("vjp", wrt, of))
            for i, g in zip(
                wrt, call(derived, (*operands, *[cotangents[i] for i in of]), summed, count), strict=True
            ):
                gradients[i] = g
        return None, *gradients

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Any) -> tuple[Tensor | None, ...]:
        program, summed, _, _ = ctx.state
        wrt = tuple(i for i, d in enumerate(tangents) if d is not None)
        of = tuple(i for i, slot in enumerate(program.outputs) if slot.is_differentiable)
        results = {}
        if of:
            # Forward mode is on again for the levels beneath, so this level's tangents must come off.
            with private.set_forward_grad_enabled(True):
                operands = [
                    *(private.unpack_dual(x, 0)[0] for x in ctx.saved_tensors),
                    *(tangents[i] for i in wrt),
                ]
                derived = program.derived(Derivative("jvp", wrt, of))
                places = tuple(place for place, i in enumerate(of) if i in summed)
                results = dict(zip(of, call(derived, operands, places, None), strict=True))
        return tuple(map(results.get, range(len(program.outputs))))


_apply: Callable[..., Any] = _Fused.apply


def _redispatch(keyset: Any, *args: Any) -> Any:
    with private.below_autograd():
        return FUSED.redispatch(keyset & private.after_autograd_keyset, *args)


def _autograd(keyset: Any, operands: list[Tensor], text: str, summed: list[int]) -> Any:
    grad_enabled = torch.is_grad_enabled()
    if not (grad_enabled and private.any_requires_grad(*operands)) and not any(map(has_tangent, operands)):
        return _redispatch(keyset, operands, text, summed)
    beneath = keyset, grad_enabled, private.is_forward_grad_enabled()
    with private.enable_single_level_function():
        return list(_apply((parse(text), tuple(summed), None, beneath), *operands))


LIBRARY.impl(FUSED, _kernel, "CompositeExplicitAutograd")
LIBRARY.impl(FUSED, _autograd, "Autograd", with_keyset=True)
torch.library.register_fake(FUSED, _fake, lib=LIBRARY)
torch.library.register_vmap(FUSED, _batched, lib=LIBRARY)
