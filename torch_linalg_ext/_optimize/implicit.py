"""Derivatives of a solution x of F(x) = 0 by whatever F reads, from the implicit function theorem.

Let M be the inverse of F's Jacobian at the solution, as a constant. The step x - M (F(x) - F(solution))
changes no value, and each one makes one more order of x's derivatives exact (Griewank and Walther, Evaluating
Derivatives, chapter 15). The steps are ordinary operations, so they serve every mode and transform.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._dispatch import private
from .._dispatch.inspection import is_plain
from .._formulas.algebra import only_derivatives
from .._fuse.control.flow import cond
from .._fuse.suspension import current


class _Change(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(y: Tensor) -> Tensor:
        return torch.zeros_like(y)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Tensor:
        return cotangent

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return tangent


def change_of(y: Tensor) -> Tensor:
    """Zeros, with the derivatives of y. A fused function does not compute y for them."""
    if current.recorder is None:
        return only_derivatives(y)
    return _Change.apply(y)


def attached(F: Callable[[Tensor], Tensor], x: Tensor, M: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """x with exact first derivatives; x with exact second ones too; and a zero to add to results, whose third
    ones are NaN. Where M is not finite, neither are the first."""
    is_regular = M.isfinite().all()
    M, change = torch.where(is_regular, M, 0), change_of(F(x))
    once = x - M @ change + torch.where(is_regular, 0, torch.where(is_regular, 1, change).sqrt().sum())
    return once, once - M @ change_of(F(once)), (change**2.5).sum()


class _ByOrder(torch.autograd.Function):
    """Of two equal tensors, the first serves a backward pass that will not be differentiated."""

    @staticmethod
    def forward(ctx: Any, once: Tensor, twice: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return once.clone()

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor | None, Tensor | None]:
        return (None, cotangent) if torch.is_grad_enabled() else (cotangent, None)


def cheapest(results: Sequence[Tensor]) -> Sequence[Tensor]:
    """Given some results with first derivatives, and then the same with second ones too."""
    once, twice = results[: len(results) // 2], results[len(results) // 2 :]
    if private.in_dual_level() or private.are_transforms_active() or not all(map(is_plain, results)):
        return twice
    return list(map(_ByOrder.apply, once, twice))


def only_if(
    succeeded: Tensor, function: Callable[[], tuple[Tensor, ...]], *otherwise: Tensor
) -> tuple[Tensor, ...]:
    """A failed item does not run the function, so none of its NaNs can reach a shared gradient."""
    return cond(succeeded, function, lambda: tuple(y.clone() for y in otherwise), ())
