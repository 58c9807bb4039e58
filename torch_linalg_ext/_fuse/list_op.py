"""Ops that take a list of tensors and a program's text, with their rules for every transform and tracer."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch import autograd, private
from .._dispatch.kernel import Tensors
from .._dispatch.primitive import LIBRARY, define

Gradients = Sequence[Any]  # of tensors; None stands for zero


class Call(NamedTuple):
    """What a derivative knows of the call that it differentiates."""

    options: tuple[Any, ...]
    operands: Sequence[Tensor]
    saved: Sequence[Tensor]  # of the outputs
    needed: Sequence[bool]


class ListOp(autograd.Differentiable):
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

    def vjp(self, call: Call, cotangents: Gradients) -> Gradients:
        raise NotImplementedError

    def jvp(self, call: Call, tangents: Gradients) -> Gradients:
        raise NotImplementedError

    def in_parts(self, operands: Sequence[Tensor], *options: Any) -> Sequence[Tensor] | None:
        """The outputs by way of other ops, for autograd to record in this one's place; or None."""
        return None

    def __init__(self) -> None:
        self.op = define(self.schema)
        self.attach(LIBRARY)
        LIBRARY.impl(self.op, self._kernel, "CompositeExplicitAutograd")
        LIBRARY.impl(self.op, self._batched_for_autograd, "Batched")
        torch.library.register_fake(self.op, self.fake, lib=LIBRARY)
        torch.library.register_vmap(self.op, self._batched, lib=LIBRARY)

    def _kernel(self, operands: list[Tensor], *options: Any) -> list[Tensor]:
        return list(autograd.beneath_autograd(self.compute, operands, *options))

    def _batched(self, info: Any, in_dims: Any, operands: list[Tensor], *options: Any) -> Any:
        outputs = list(self.batched(info.batch_size, in_dims[0], operands, *options))
        return outputs, [0] * len(outputs)

    def _batched_for_autograd(self, operands: list[Tensor], *options: Any) -> Any:
        """`is_grads_batched` and `vectorize` have a vmap of their own."""
        inner, dims, wrapped = private.without_legacy_batch(operands)
        return list(map(wrapped, self.batched(len(inner[dims.index(0)]), dims, inner, *options)))

    # What autograd calls.

    def split(self, args: tuple[Any, ...]) -> tuple[Sequence[Tensor], tuple[Any, ...]]:
        return args[0], args[1:]

    def joined(self, operands: Sequence[Tensor], options: tuple[Any, ...]) -> tuple[Any, ...]:
        return list(operands), *options

    def record_level(self, beneath: Callable[..., Any], operands: Sequence[Tensor], options: Any) -> Any:
        outputs = self.in_parts(operands, *options)
        return list(super().record_level(beneath, operands, options) if outputs is None else outputs)

    def remember(self, operands: Tensors, options: tuple[Any, ...], outputs: Tensors) -> Tensors:
        return *operands, *self.save(outputs, *options)

    def pull_back(self, call: autograd.Call, cotangents: Tensors) -> Tensors:
        return tuple(self.vjp(_of_lists(call), cotangents))

    def push_forward(self, call: autograd.Call, tangents: Tensors) -> Tensors:
        return tuple(self.jvp(_of_lists(call), tangents))


def _of_lists(call: autograd.Call) -> Call:
    count = len(call.dtypes)
    return Call(call.options, call.saved[:count], call.saved[count:], call.needed)


def spread(values: Sequence[Any], places: Sequence[int], count: int) -> list[Any]:
    """A list with the values at the places, which ascend, and None elsewhere."""
    if len(places) == count:
        return list(values)
    return list(map(dict(zip(places, values, strict=True)).get, range(count)))
