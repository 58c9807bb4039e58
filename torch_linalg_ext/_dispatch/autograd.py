"""Attaches a primitive's Python derivative formulas to its op, for every mode and transform.

`torch.library.register_autograd` has no forward mode and fails under `torch.func.grad`, and a plain
`autograd.Function` gets nested forward mode wrong. So the op gets an Autograd kernel that does what
ATen's generated ones do: record one level, and redispatch for the levels of `torch.func` beneath it.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from . import private
from .inspection import has_tangent

if TYPE_CHECKING:
    from .primitive import Primitive


class Call(NamedTuple):
    """What a derivative formula knows of the call that it differentiates."""

    saved: tuple[Any, ...]
    options: tuple[Any, ...]
    needed: Sequence[bool]  # which operands' gradients are wanted
    dtypes: Sequence[torch.dtype]  # of the operands


def register_derivatives(library: torch.library.Library, primitive: "Primitive") -> None:
    arity = len(primitive.ranks)

    def redispatch(keyset: Any, *args: Any) -> Any:
        with private.below_autograd():
            return primitive.op.redispatch(keyset & private.after_autograd_keyset, *args)

    def forward(ctx: Any, state: tuple[Any, ...], *operands: torch.Tensor) -> Any:
        keyset, ctx.options, grad_enabled, forward_grad_enabled = state
        # `apply` has switched both modes off, but the levels beneath need the caller's.
        with torch.set_grad_enabled(grad_enabled), private.set_forward_grad_enabled(forward_grad_enabled):
            result = redispatch(keyset, *operands, *ctx.options)
        outputs = result if isinstance(result, tuple) else (result,)
        saved = primitive.remember(operands, ctx.options, outputs)
        ctx.dtypes, ctx.output_count = [x.dtype for x in operands], len(outputs)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        ctx.save_for_forward(*saved)
        return result

    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[Any, ...]:
        gradients: tuple[Any, ...] = ()
        if any(g is not None for g in cotangents):
            call = Call(ctx.saved_tensors, ctx.options, ctx.needs_input_grad[1:], ctx.dtypes)
            gradients = primitive.pull_back(call, cotangents)
        return None, *_padded(gradients, arity)

    def jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> Any:
        # Forward mode is on again for the levels beneath, so this level's tangents must come off.
        with private.set_forward_grad_enabled(True):
            saved = tuple(private.unpack_dual(x, 0)[0] for x in ctx.saved_tensors)
            results = primitive.push_forward(Call(saved, ctx.options, (), ctx.dtypes), tangents)
        return results[0] if ctx.output_count == 1 else _padded(results, ctx.output_count)

    methods: dict[str, Any] = {"forward": forward, "backward": backward, "jvp": jvp}
    function: Any = type(
        type(primitive).__name__.lstrip("_"),
        (private.SingleLevelFunction,),
        {name: staticmethod(method) for name, method in methods.items()},
    )

    def kernel(keyset: Any, *args: Any) -> Any:
        operands, grad_enabled = args[:arity], torch.is_grad_enabled()
        if not (grad_enabled and private.any_requires_grad(*operands)) and not any(
            map(has_tangent, operands)
        ):
            return redispatch(keyset, *args)
        state = (keyset, args[arity:], grad_enabled, private.is_forward_grad_enabled())
        with private.enable_single_level_function():
            return function.apply(state, *operands)

    library.impl(primitive.op, kernel, "Autograd", with_keyset=True)


def _padded(values: tuple[Any, ...], count: int) -> tuple[Any, ...]:
    return (*values, *[None] * (count - len(values)))
