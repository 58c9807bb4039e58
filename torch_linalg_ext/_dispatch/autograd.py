"""Attaches a primitive's Python derivative formulas to its op, for every mode and transform.

`torch.library.register_autograd` has no forward mode and fails under `torch.func.grad`, and a plain
`autograd.Function` gets nested forward mode wrong. So the op gets an Autograd kernel that does what
ATen's generated ones do: record one level, and redispatch for the levels of `torch.func` beneath it.
Plain tensors outside any transform record the same node without the dispatcher.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from . import private
from .inspection import are_unwatched, has_tangent

if TYPE_CHECKING:
    from .primitive import Primitive


class Call(NamedTuple):
    """What a derivative formula knows of the call that it differentiates."""

    saved: tuple[Any, ...]
    options: tuple[Any, ...]
    needed: Sequence[bool]  # which operands' gradients are wanted
    dtypes: Sequence[torch.dtype]  # of the operands
    batch_dims: int  # of the outputs
    unwatched: bool = False  # whether a backward pass is neither traced nor differentiated again


class Derivatives:
    """A primitive's autograd node, and the two ways to it."""

    def __init__(self, primitive: "Primitive") -> None:
        self._primitive, self._arity = primitive, len(primitive.ranks)
        methods: dict[str, Any] = {"forward": self._forward, "backward": self._backward, "jvp": self._jvp}
        function: Any = type(
            type(primitive).__name__.lstrip("_"),
            (private.SingleLevelFunction,),
            {name: staticmethod(method) for name, method in methods.items()},
        )
        self.node = function.apply

    def record(self, *args: Any) -> Any:
        """The short way, for plain tensors while grad mode is on."""
        operands = args[: self._arity]
        for x in operands:
            if x.requires_grad:
                return self._primitive.for_backward(args).node((args[self._arity :], None), *operands)
        return self._primitive.compute(*args)

    def kernel(self, keyset: Any, *args: Any) -> Any:
        """The op's Autograd kernel."""
        operands, grad_enabled = args[: self._arity], torch.is_grad_enabled()
        has_backward = grad_enabled and private.any_requires_grad(*operands)
        if not has_backward and not any(map(has_tangent, operands)):
            return self._redispatch(keyset, *args)
        beneath = (keyset, grad_enabled, private.is_forward_grad_enabled())
        node = self._primitive.for_backward(args).node if has_backward else self.node
        with private.enable_single_level_function():
            return node((args[self._arity :], beneath), *operands)

    def _redispatch(self, keyset: Any, *args: Any) -> Any:
        with private.below_autograd():
            return self._primitive.op.redispatch(keyset & private.after_autograd_keyset, *args)

    def _forward(self, ctx: Any, state: tuple[Any, Any], *operands: torch.Tensor) -> Any:
        options, beneath = state
        if beneath is None:
            result = self._primitive.compute(*operands, *options)
        else:
            keyset, grad_enabled, forward_grad_enabled = beneath
            # `apply` has switched both modes off, but the levels beneath need the caller's.
            with torch.set_grad_enabled(grad_enabled), private.set_forward_grad_enabled(forward_grad_enabled):
                result = self._redispatch(keyset, *operands, *options)
        outputs = result if isinstance(result, tuple) else (result,)
        saved = self._primitive.remember(operands, options, outputs)
        dtypes, batch_dims = [], 0
        for x, rank in zip(operands, self._primitive.ranks, strict=True):
            dtypes.append(x.dtype)
            batch_dims = max(batch_dims, x.ndim - rank)
        ctx.facts = options, dtypes, batch_dims
        ctx.is_eager = beneath is None
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        if beneath is not None:
            ctx.output_count = len(outputs)
            ctx.save_for_forward(*saved)
        return result

    @private.never_compiled  # a compiled function may call `backward()`
    def _backward(self, ctx: Any, *cotangents: torch.Tensor | None) -> tuple[Any, ...]:
        gradients: tuple[Any, ...] = ()
        if given := [g for g in cotangents if g is not None]:
            saved, (options, dtypes, batch_dims) = ctx.saved_tensors, ctx.facts
            unwatched = are_unwatched(*saved, *given, is_eager=ctx.is_eager)
            call = Call(saved, options, ctx.needs_input_grad[1:], dtypes, batch_dims, unwatched)
            gradients = self._primitive.pull_back(call, cotangents)
        return None, *_padded(gradients, self._arity)

    def _jvp(self, ctx: Any, _: None, *tangents: torch.Tensor | None) -> Any:
        options, dtypes, batch_dims = ctx.facts
        # Forward mode is on again for the levels beneath, so this level's tangents must come off.
        with private.set_forward_grad_enabled(True):
            saved = tuple(private.unpack_dual(x, 0)[0] for x in ctx.saved_tensors)
            results = self._primitive.push_forward(Call(saved, options, (), dtypes, batch_dims), tangents)
        return results[0] if ctx.output_count == 1 else _padded(results, ctx.output_count)


def _padded(values: tuple[Any, ...], count: int) -> tuple[Any, ...]:
    return (*values, *[None] * (count - len(values)))
