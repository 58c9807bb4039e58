"""Ops that take a list of tensors and a program's text, with their rules for every transform and tracer.

Their Autograd kernel records one level and redispatches, as a primitive's does (_dispatch/autograd.py).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch import private
from .._dispatch.inspection import has_tangent
from .._dispatch.primitive import LIBRARY, define

Gradients = Sequence[Any]  # of tensors; None stands for zero


class Call(NamedTuple):
    """What a derivative knows of the call that it differentiates."""

    options: tuple[Any, ...]
    operands: Sequence[Tensor]
    saved: Sequence[Tensor]  # of the outputs
    needed: Sequence[bool]


class ListOp:
    schema: str

    def compute(self, operands: Sequence[Tensor], *options: Any) -> Sequence[Tensor]:
        raise NotImplementedError

    def fake(self, operands: Sequence[Tensor], *options: Any) -> list[Tensor]:
        raise NotImplementedError

    def batched(
        self, size: int, dims: Sequence[int | None], operands: Sequence[Tensor], *options: Any
    ) -> Any:
        """The outputs, with the mapped dimension first."""
        raise NotImplementedError

    def save(self, outputs: Sequence[Tensor], *options: Any) -> Sequence[Tensor]:
        return ()

    def inert(self, needed: Sequence[bool], *options: Any) -> Sequence[int]:
        """The outputs that get no derivative."""
        return ()

    def vjp(self, call: Call, cotangents: Gradients) -> Gradients:
        raise NotImplementedError

    def jvp(self, call: Call, tangents: Gradients) -> Gradients:
        raise NotImplementedError

    def in_parts(self, operands: Sequence[Tensor], *options: Any) -> Sequence[Tensor] | None:
        """The outputs by way of other ops, for autograd to record in this one's place; or None."""
        return None

    def __init__(self) -> None:
        self.op = define(self.schema)
        methods: dict[str, Any] = {"forward": self._forward, "backward": self._backward, "jvp": self._jvp}
        function: Any = type(
            type(self).__name__.lstrip("_"),
            (private.SingleLevelFunction,),
            {name: staticmethod(method) for name, method in methods.items()},
        )
        # record((options, compute, whether it is the short way), *operands)
        self.record = function.apply
        LIBRARY.impl(self.op, self._kernel, "CompositeExplicitAutograd")
        LIBRARY.impl(self.op, self._autograd, "Autograd", with_keyset=True)
        LIBRARY.impl(self.op, self._batched_for_autograd, "Batched")
        torch.library.register_fake(self.op, self.fake, lib=LIBRARY)
        torch.library.register_vmap(self.op, self._batched, lib=LIBRARY)

    def _kernel(self, operands: list[Tensor], *options: Any) -> list[Tensor]:
        with (
            private.set_key_excluded(private.DispatchKey.Conjugate, False),
            private.set_key_excluded(private.DispatchKey.Negative, False),
            torch.no_grad(),
            private.set_forward_grad_enabled(False),
        ):
            return list(self.compute(operands, *options))

    def _batched(self, info: Any, in_dims: Any, operands: list[Tensor], *options: Any) -> Any:
        outputs = list(self.batched(info.batch_size, in_dims[0], operands, *options))
        return outputs, [0] * len(outputs)

    def _batched_for_autograd(self, operands: list[Tensor], *options: Any) -> Any:
        """`is_grads_batched` and `vectorize` have a vmap of their own."""
        inner, dims, wrapped = private.without_legacy_batch(operands)
        return list(map(wrapped, self.batched(len(inner[dims.index(0)]), dims, inner, *options)))

    def _autograd(self, keyset: Any, operands: list[Tensor], *options: Any) -> Any:
        def redispatch(operands: Sequence[Tensor]) -> Any:
            with private.below_autograd():
                return self.op.redispatch(keyset & private.after_autograd_keyset, list(operands), *options)

        def beneath(operands: Sequence[Tensor]) -> Any:
            # `apply` has switched both modes off, but the levels beneath need the caller's.
            with torch.set_grad_enabled(modes[0]), private.set_forward_grad_enabled(modes[1]):
                return redispatch(operands)

        modes = torch.is_grad_enabled(), private.is_forward_grad_enabled()
        if not (modes[0] and private.any_requires_grad(*operands)) and not any(map(has_tangent, operands)):
            return redispatch(operands)
        if (outputs := self.in_parts(operands, *options)) is not None:
            return list(outputs)
        with private.enable_single_level_function():
            return list(self.record((options, beneath, False), *operands))

    def _forward(self, ctx: Any, state: tuple[Any, ...], *operands: Tensor) -> tuple[Tensor, ...]:
        options, compute, is_short = state
        outputs = tuple(compute(operands))
        saved = *operands, *self.save(outputs, *options)
        ctx.facts = options, len(operands)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        if not is_short:
            ctx.save_for_forward(*saved)
        if inert := self.inert(ctx.needs_input_grad[1:] if is_short else (True,) * len(operands), *options):
            ctx.mark_non_differentiable(*[outputs[i] for i in inert])
        return outputs

    @private.never_compiled  # a compiled function may call `backward()`
    def _backward(self, ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        (options, count), saved = ctx.facts, ctx.saved_tensors
        return None, *self.vjp(
            Call(options, saved[:count], saved[count:], ctx.needs_input_grad[1:]), cotangents
        )

    def _jvp(self, ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        options, count = ctx.facts
        # Forward mode is on again for the levels beneath, so this level's tangents must come off.
        with private.set_forward_grad_enabled(True):
            saved = [private.unpack_dual(x, 0)[0] for x in ctx.saved_tensors]
            return tuple(self.jvp(Call(options, saved[:count], saved[count:], ()), tangents))


def spread(values: Sequence[Any], places: Sequence[int], count: int) -> list[Any]:
    """A list with the values at the places, which ascend, and None elsewhere."""
    if len(places) == count:
        return list(values)
    return list(map(dict(zip(places, values, strict=True)).get, range(count)))
