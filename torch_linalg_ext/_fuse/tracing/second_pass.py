"""Differentiates the gradient of a call whose autograd.Function has a `backward` that is not linear.

A later pass reaches such a method twice, through the call's outputs and through their gradient. Torch adds
the two cotangents first, which matters if the method clips them, say. So the call is run again in eager mode,
on a graph of its own, and what reaches its gradient waits for what reaches its outputs.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._dispatch import private


class _Seed(NamedTuple):
    """A tensor of the hidden graph, and its cotangent."""

    root: Tensor
    cotangent: Tensor | None
    stand_ins: Sequence[tuple[Tensor, Tensor]] = ()  # the leaves in it for earlier cotangents, and those


def _leaf(x: Tensor) -> Tensor:
    return x.detach().requires_grad_(x.is_floating_point() or x.is_complex())


class HiddenGraph:
    def __init__(self, function: Callable[..., list[Tensor]], operands: Sequence[Tensor]) -> None:
        self._operands = list(map(_leaf, operands))
        self._outputs = function(*self._operands)
        self.waiting: dict[int, list[_Seed]] = {}  # by the backward pass

    def gradients(self, cotangents: Sequence[Any], link: Tensor) -> Sequence[Any]:
        """Of the operands. `link` is an output of the node that calls this."""
        seeds = [*map(_Seed, self._outputs, cotangents), *self.waiting.pop(private.current_backward(), ())]
        return self.pulled_back(seeds, self._operands, link)

    def pulled_back(self, seeds: Sequence[_Seed], leaves: Sequence[Tensor], link: Tensor) -> Sequence[Any]:
        seeds = [x for x in seeds if x.cotangent is not None and x.root.requires_grad]
        if not (seeds and leaves):
            return [None] * len(leaves)
        given: list[Any] = [x.cotangent for x in seeds]
        is_kept = torch.is_grad_enabled()
        own = list(map(_leaf, given)) if is_kept else given
        found = torch.autograd.grad([x.root for x in seeds], leaves, own, True, is_kept, allow_unused=True)
        if not is_kept:
            return found
        pairs = {id(pair[0]): pair for x in seeds for pair in x.stand_ins}
        stand_ins, cotangents = zip(*pairs.values(), *zip(own, given, strict=True), strict=True)
        return _Gradients.apply(self, found, stand_ins, link, *cotangents)


class _Gradients(torch.autograd.Function):
    """Stands for gradients of the hidden graph. The link makes the call's node run after this one."""

    @staticmethod
    def forward(ctx: Any, graph: HiddenGraph, found: Any, stand_ins: Any, *tensors: Tensor) -> Any:
        ctx.graph, ctx.found, ctx.stand_ins, ctx.tensors = graph, found, stand_ins, tensors
        ctx.set_materialize_grads(False)
        return tuple(None if g is None else g.clone() for g in found)

    @staticmethod
    @private.never_compiled
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        link, *given = ctx.tensors
        pairs = list(zip(ctx.stand_ins, given, strict=True))
        seeds = [_Seed(g, v, pairs) for g, v in zip(ctx.found, cotangents, strict=True)]
        if private.will_run(link.grad_fn):
            ctx.graph.waiting.setdefault(private.current_backward(), []).extend(seeds)
        return None, None, None, None, *ctx.graph.pulled_back(seeds, ctx.stand_ins, link)
