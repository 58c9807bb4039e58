"""Differentiates the gradient of a call whose autograd.Function has a `backward` that is not linear.

A later pass reaches such a method twice, through the call's outputs and through their gradient. Torch adds
the two cotangents first, which matters if the method clips them, say. So the call is run again in eager mode,
on a graph of its own, and what reaches its gradient waits for what reaches its outputs.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._dispatch import private
from ..._dispatch.inspection import has_tangent
from .rows import by_rows


class _Seed(NamedTuple):
    """A tensor of the hidden graph, and its cotangent."""

    root: Tensor
    cotangent: Tensor | None
    stand_ins: Sequence[tuple[Tensor, Tensor]] = ()  # what stands in it for earlier cotangents, and those


def can_hide(cotangents: Sequence[Any]) -> bool:
    """Whether no transform but vmap follows these cotangents."""

    def is_plain(g: Tensor) -> bool:
        if private.is_batched(g):
            return is_plain(private.unwrapped_once(g))
        return private.transform_level(g) == -1 and not (private.in_dual_level() and has_tangent(g))

    return all(is_plain(g) for g in cotangents if g is not None)


def _stand_in(x: Tensor) -> Tensor:
    """A place at which a pass through the hidden graph can stop."""
    return x.detach().requires_grad_()


class _Waiting(list[_Seed]):
    """For the call's node, in one backward pass. Unlike a list, it can be held weakly."""


class HiddenGraph:
    def __init__(self, function: Callable[..., list[Tensor]], operands: Sequence[Tensor]) -> None:
        with private.cleared_transforms():
            self._operands = list(map(_stand_in, operands))
            self._outputs = function(*self._operands)
        self._waiting = weakref.WeakValueDictionary[int, _Waiting]()

    def waiting(self) -> _Waiting:
        """The pass owns it, so nothing outlives one that raises or never comes to the call's node."""
        found = self._waiting.setdefault(private.current_backward(), _Waiting())
        private.after_backward(lambda: found)
        return found

    def gradients(self, cotangents: Sequence[Any], link: Tensor) -> Sequence[Any]:
        """Of the operands. `link` is an output of the node that calls this."""
        seeds = [*map(_Seed, self._outputs, cotangents), *self.waiting()]
        found = self.pulled_back(seeds, self._operands, link)
        if not private.keeps_graph():
            self._operands, self._outputs = [], []
        return found

    def pulled_back(self, seeds: Sequence[_Seed], ends: Sequence[Tensor], link: Tensor) -> Sequence[Any]:
        seeds = [x for x in seeds if x.cotangent is not None and x.root.requires_grad]
        if not (seeds and ends):
            return [None] * len(ends)
        roots, given = [x.root for x in seeds], list[Any](x.cotangent for x in seeds)
        if not torch.is_grad_enabled():
            return torch.autograd.grad(roots, ends, given, retain_graph=True, allow_unused=True)
        if not can_hide(given):
            raise RuntimeError(
                "fuse: a transform differentiates a backward pass that has create_graph=True, through an "
                "autograd.Function whose backward may not be linear. Call the fused function inside that "
                "transform."
            )
        earlier = {id(pair[0]): pair for x in seeds for pair in x.stand_ins}.values()

        def hidden(given: Sequence[Tensor]) -> Any:
            own = list(map(_stand_in, given))
            found = torch.autograd.grad(roots, ends, own, create_graph=True, allow_unused=True)
            stand_ins, cotangents = zip(*earlier, *zip(own, given, strict=True), strict=True)
            return _Gradients.apply(self, found, stand_ins, link, *cotangents)

        return by_rows(hidden, given)


class _Gradients(torch.autograd.Function):
    """Stands for gradients of the hidden graph. The link makes the call's node run after this one."""

    @staticmethod
    def forward(ctx: Any, graph: HiddenGraph, found: Any, stand_ins: Any, *tensors: Tensor) -> Any:
        ctx.graph, ctx.held = graph, (found, stand_ins, *tensors)
        ctx.save_for_backward(tensors[0])
        ctx.set_materialize_grads(False)
        return tuple(None if g is None else g.clone() for g in found)

    @staticmethod
    @private.never_compiled
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        (link,), (found, stand_ins, _, *given) = ctx.saved_tensors, ctx.held
        if not private.keeps_graph():
            ctx.held = None
        pairs = list(zip(stand_ins, given, strict=True))
        seeds = [_Seed(g, v, pairs) for g, v in zip(found, cotangents, strict=True)]
        ctx.graph.waiting().extend(seeds)
        return None, None, None, None, *ctx.graph.pulled_back(seeds, stand_ins, link)


class Apart(torch.autograd.Function):
    """Gives the outputs their own node, so that a pass which comes by the link alone skips their hooks."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*outputs: Tensor) -> tuple[Tensor, ...]:
        return tuple(y.detach() for y in outputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *given: Any) -> tuple[Any, ...]:
        return given

    jvp = backward
