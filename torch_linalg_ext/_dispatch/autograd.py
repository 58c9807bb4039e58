"""Attaches Python derivative formulas to an op, for every mode and transform.

`torch.library.register_autograd` has no forward mode and fails under `torch.func.grad`, and a plain
`autograd.Function` gets nested forward mode wrong. So the op gets an Autograd kernel that does what
ATen's generated ones do: record one level, and redispatch for the levels of `torch.func` beneath it.
Plain tensors outside any transform record the same node without the dispatcher.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from . import private
from .direct import DIRECT
from .inspection import are_unwatched, has_tangent, way_of
from .kernel import Tensors

_new_tuple = tuple.__new__  # which spares a named tuple its Python constructor


class Call(NamedTuple):
    """What a derivative formula knows of the call that it differentiates."""

    saved: Tensors
    options: tuple[Any, ...]
    needed: Sequence[bool]  # which operands' gradients are wanted
    dtypes: Sequence[torch.dtype]  # of the operands
    batch_dims: int  # of the outputs
    unwatched: bool = False  # whether a backward pass is neither traced nor differentiated again


# Of a node's call: the options, the operands' dtypes, the batch's dimensions, and whether it is plain.
Facts = tuple[tuple[Any, ...], Sequence[torch.dtype], int, bool]


class Differentiable:
    """An op of some tensors, its operands, and then of options."""

    op: Any
    ranks: tuple[int, ...] = ()  # of the operands, if the op declares them
    # inert(which operands are differentiated, *options): the outputs that get no derivative
    inert: Callable[..., Sequence[int]] | None = None

    def compute(self, *args: Any) -> Any:
        raise NotImplementedError

    def split(self, args: tuple[Any, ...]) -> tuple[Sequence[Tensor], tuple[Any, ...]]:
        """The operands and the options."""
        return args[: len(self.ranks)], args[len(self.ranks) :]

    def joined(self, operands: Sequence[Tensor], options: tuple[Any, ...]) -> tuple[Any, ...]:
        return *operands, *options

    def for_backward(self, args: tuple[Any, ...]) -> "Differentiable":
        """What runs in this one's place when a backward pass is recorded."""
        return self

    def remember(self, operands: Tensors, options: tuple[Any, ...], outputs: Tensors) -> Tensors:
        """The tensors that the derivatives need."""
        raise NotImplementedError

    def pull_back(self, call: Call, cotangents: Tensors) -> Tensors:
        raise NotImplementedError

    def push_forward(self, call: Call, tangents: Tensors) -> Tensors:
        raise NotImplementedError

    def attach(self, library: torch.library.Library) -> None:
        methods: dict[str, Any] = {"forward": self._forward, "backward": self._backward, "jvp": self._jvp}
        function: Any = type(
            type(self).__name__.lstrip("_"),
            (private.SingleLevelFunction,),
            {name: staticmethod(method) for name, method in methods.items()},
        )
        # node((facts, the outputs or a function of the operands or None to compute them), *operands)
        self.node: Callable[..., Any] = function.apply
        library.impl(self.op, self._autograd, "Autograd", with_keyset=True)

    def facts(self, operands: Sequence[Tensor], options: tuple[Any, ...], is_plain: bool = True) -> Facts:
        batch_dims = max([0, *[x.ndim - rank for x, rank in zip(operands, self.ranks, strict=False)]])
        return options, [x.dtype for x in operands], batch_dims, is_plain

    def _autograd(self, keyset: Any, *args: Any) -> Any:
        (operands, options), modes = (
            self.split(args),
            (torch.is_grad_enabled(), private.is_forward_grad_enabled()),
        )
        has_backward = modes[0] and private.any_requires_grad(*operands)
        if not has_backward and not any(map(has_tangent, operands)):
            return self._redispatch(keyset, args)
        chosen = self.for_backward(args) if has_backward else self

        def beneath(operands: Sequence[Tensor]) -> Any:
            # `apply` has switched both modes off, but the levels beneath need the caller's.
            with torch.set_grad_enabled(modes[0]), private.set_forward_grad_enabled(modes[1]):
                return chosen._redispatch(keyset, chosen.joined(operands, options))

        return chosen.record_level(beneath, operands, options)

    def record_level(self, beneath: Callable[..., Any], operands: Sequence[Tensor], options: Any) -> Any:
        with private.enable_single_level_function():
            return self.node((self.facts(operands, options, False), beneath), *operands)

    def _redispatch(self, keyset: Any, args: tuple[Any, ...]) -> Any:
        with private.below_autograd():
            return self.op.redispatch(keyset & private.after_autograd_keyset, *args)

    def _forward(self, ctx: Any, state: tuple[Facts, Any], *operands: Tensor) -> Any:
        ctx.facts, result = state
        options, _, _, is_plain = state[0]
        if result is None:
            result = self.compute(*operands, *options)
        elif type(result) is not tuple:
            result = result(operands)
            result = tuple(result) if type(result) is list else result
        outputs = result if type(result) is tuple else (result,)
        saved = self.remember(operands, options, outputs)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        if not is_plain:
            ctx.output_count = len(outputs) if outputs is result else None
            ctx.save_for_forward(*saved)
        if self.inert:
            needed = ctx.needs_input_grad[1:] if is_plain else (True,) * len(operands)
            ctx.mark_non_differentiable(*[outputs[i] for i in self.inert(needed, *options)])
        return result

    @private.never_compiled  # a compiled function may call `backward()`
    def _backward(self, ctx: Any, *cotangents: Tensor | None) -> Tensors:
        options, dtypes, batch_dims, is_plain = ctx.facts
        gradients: Tensors = ()
        for g in cotangents:
            if g is not None:
                saved = ctx.saved_tensors
                unwatched = (
                    way_of(*saved, *cotangents) == DIRECT if is_plain else are_unwatched(*saved, *cotangents)
                )
                facts = saved, options, ctx.needs_input_grad[1:], dtypes, batch_dims, unwatched
                gradients = self.pull_back(_new_tuple(Call, facts), cotangents)
                break
        return None, *gradients, *[None] * (len(dtypes) - len(gradients))

    def _jvp(self, ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        (options, dtypes, batch_dims, _), count = ctx.facts, ctx.output_count
        # Forward mode is on again for the levels beneath, so this level's tangents must come off.
        with private.set_forward_grad_enabled(True):
            saved = tuple(unpack_dual(x, level=0)[0] for x in ctx.saved_tensors)
            results = self.push_forward(Call(saved, options, (), dtypes, batch_dims), tangents)
        return results[0] if count is None else (*results, *[None] * (count - len(results)))


def beneath_autograd(function: Callable[..., Any], *args: Any) -> Any:
    """Calls a function from a device's kernel. Derivatives have been seen to, but the tensors carry them."""
    # Under __torch_dispatch__ the first two keys are off, and the function may make such views.
    with (
        private.set_key_excluded(private.DispatchKey.Conjugate, False),
        private.set_key_excluded(private.DispatchKey.Negative, False),
        torch.no_grad(),
        private.set_forward_grad_enabled(False),
    ):
        return function(*args)
