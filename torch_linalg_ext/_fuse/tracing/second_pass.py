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
from ..._formulas.algebra import total


class _Seed(NamedTuple):
    """A tensor of the hidden graph, and its cotangent."""

    root: Tensor
    cotangent: Tensor | None
    stand_ins: Sequence[tuple[Tensor, Tensor]] = ()  # what stands in it for earlier cotangents, and those


def is_kept(cotangents: Sequence[Any]) -> bool:
    """Whether this backward pass has `create_graph`, and neither a transform nor a batch of cotangents."""
    is_plain = not (private.are_transforms_active() or private.in_dual_level())
    return (
        torch.is_grad_enabled()
        and is_plain
        and not any(g is not None and private.is_subclass_like(g) for g in cotangents)
    )


def _stand_in(x: Tensor) -> Tensor:
    """A place at which a pass through the hidden graph can stop."""
    return x.view_as(x) if x.requires_grad else x.detach().requires_grad_()


class _Waiting:
    """For the call's node, in one backward pass."""

    def __init__(self) -> None:
        self.seeds, self.gradients = list[_Seed](), list[Sequence[Any]]()


class HiddenGraph:
    def __init__(self, function: Callable[..., list[Tensor]], operands: Sequence[Tensor]) -> None:
        self._operands = list(map(_stand_in, operands))
        self._outputs = function(*self._operands)
        self._waiting = weakref.WeakValueDictionary[int, _Waiting]()
        self._exposing = set[int]()  # the passes whose results lead into it

    @property
    def is_exposed(self) -> bool:
        """Whether a batch of cotangents has made it a part of the user's graph, which this pass may free."""
        return bool(self._exposing - {private.current_backward()})

    def waiting(self) -> _Waiting:
        """The pass owns it, so nothing outlives one that raises or never comes to the call's node."""
        found = self._waiting.setdefault(private.current_backward(), _Waiting())
        private.after_backward(lambda: found)
        return found

    def defer(self, seeds: Sequence[_Seed], link: Tensor) -> None:
        if self.is_exposed:
            self.waiting().gradients.append(self.pulled_back(seeds, self._operands, link))
        else:
            self.waiting().seeds += seeds

    def gradients(self, cotangents: Sequence[Any], link: Tensor) -> Sequence[Any]:
        """Of the operands. `link` is an output of the node that calls this."""
        waiting = self.waiting()
        seeds = [*map(_Seed, self._outputs, cotangents), *waiting.seeds]
        found = self.pulled_back(seeds, self._operands, link)
        if not private.keeps_graph():
            self._operands, self._outputs = [], []
        return list(map(total, found, *waiting.gradients))

    def pulled_back(self, seeds: Sequence[_Seed], ends: Sequence[Tensor], link: Tensor) -> Sequence[Any]:
        seeds = [x for x in seeds if x.cotangent is not None and x.root.requires_grad]
        if not (seeds and ends):
            return [None] * len(ends)
        given: list[Any] = [x.cotangent for x in seeds]
        hides = is_kept(given)
        roots, own = [x.root for x in seeds], list(map(_stand_in, given)) if hides else given
        found = torch.autograd.grad(roots, ends, own, True, torch.is_grad_enabled(), allow_unused=True)
        if not hides:
            if torch.is_grad_enabled():
                self._exposing.add(private.current_backward())
            return found
        pairs = {id(pair[0]): pair for x in seeds for pair in x.stand_ins}
        stand_ins, cotangents = zip(*pairs.values(), *zip(own, given, strict=True), strict=True)
        return _Gradients.apply(self, found, stand_ins, link, *cotangents)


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
        ctx.graph.defer(seeds, link)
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
