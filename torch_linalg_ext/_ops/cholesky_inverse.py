"""The inverse of a matrix, from its Cholesky factor."""

from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from .._dispatch import routes
from .._dispatch.autograd import Call
from .._dispatch.checks import check_square
from .._dispatch.failure import Fallible, Policy
from .._dispatch.kernel import Kernel, Tensors
from .._dispatch.operator import Run, fallible_operator, torchs_if_finite
from .._dispatch.results import Out, Outs, deliver, deliver_as, result_type
from .._dispatch.shapes import per_matrix
from .._fallbacks.handover import by_aten, has_any, no_failures, zero_on_diagonal
from .._fallbacks.precision import substituting
from .._formulas.algebra import H, diagonal, eye, mm
from .triangular import divide_right

_BACKWARD = Kernel("cholesky_inverse_backward")


def _invert_by_aten(L: Tensor) -> Tensors:
    info = no_failures(L)
    if has_any(singular := zero_on_diagonal(L)):  # ATen would raise for the whole batch
        info = torch.where(singular, ((diagonal(L) == 0).cumsum(-1) == 0).sum(-1) + 1, 0).int()
        L = torch.where(per_matrix(singular, 2), eye(L, L.shape[-1]), L)
    if L.is_complex() and diagonal(L).imag.any():  # which LAPACK takes to be real
        return substituting(torch.cholesky_solve, eye(L, L.shape[-1]), L), info
    return substituting(torch.cholesky_inverse, L), info


class _CholeskyInverse(Fallible):
    """With X = (L L^H)^-1 and K = X dL L^-1, dX = -K - K^H."""

    schema = "_linalg_cholesky_inverse(Tensor L, str caller, int mode) -> (Tensor, Tensor)"
    kernel = Kernel("cholesky_inverse")
    raises_on_non_finite = False
    saved_ranks = (2, 2)
    whole: ClassVar[bool] = False  # whether the zeros above L's diagonal have derivatives too

    def by_aten(self, L: Tensor) -> Tensors:
        return by_aten(_invert_by_aten, L, torch.tril)

    def cause(self, code: int) -> str:
        return f"the input matrix is singular (diagonal entry {code} is zero)"

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands[0], outputs[0]

    def jvp(self, call: Call, dL: Tensor) -> Tensors:
        L, X = call.saved
        K = divide_right(mm(X, dL if self.whole else dL.tril()), L, upper=False)
        return (-(K + H(K)),)

    def vjp(self, call: Call, gX: Tensor) -> Tensors:
        L, X = call.saved
        gL = -divide_right(mm(X, gX + H(gX)), H(L), upper=True)
        return (gL if self.whole else gL.tril(),)

    def fused_vjp(self, call: Call, gX: Tensor) -> Tensors | None:
        return _BACKWARD(_BACKWARD.bits["whole"] * self.whole, *call.saved, gX)


class _RoutedCholeskyInverse(_CholeskyInverse):
    """Torch differentiates A = L L^H with respect to every entry of L, and takes the triangle that is not
    read for part of L. That adds the terms in U, the strict upper triangle."""

    schema = "_linalg_cholesky_inverse_routed(Tensor L, str caller, int mode) -> (Tensor, Tensor)"
    whole = True

    def jvp(self, call: Call, dL: Tensor) -> Tensors:
        L, X = call.saved
        K = mm(X, dL, H(L.triu(1)), X)
        return (super().jvp(call, dL)[0] - (K + H(K)),)

    def vjp(self, call: Call, gX: Tensor) -> Tensors:
        L, X = call.saved
        return (super().vjp(call, gX)[0] - mm(X, gX + H(gX), mm(X, L.triu(1))),)


CHOLESKY_INVERSE = _CholeskyInverse()
routes.substitute(CHOLESKY_INVERSE, _RoutedCholeskyInverse())


def _invert(run: Run, op: str, policy: Policy, L: Tensor, upper: bool) -> Tensors:
    check_square(op, L, "L")
    return run(CHOLESKY_INVERSE, H(L) if upper else L, *policy)


_cholesky_inverse, _cholesky_inverse_ex = fallible_operator(
    "cholesky_inverse(Tensor self, bool upper=False) -> Tensor inverse", _invert, ("L",)
)


@result_type()
class CholeskyInverseEx(NamedTuple):
    inverse: Tensor
    info: Tensor


def cholesky_inverse(input: Tensor, upper: bool = False, *, out: Out = None) -> Tensor:
    """(L L^H)^-1, or (U^H U)^-1 if `upper`, as in `torch`. Only that triangle of the factor is read.

    A zero on its diagonal raises `LinAlgError`; a non-finite factor gives NaN.
    """
    return deliver("cholesky_inverse", _cholesky_inverse(input, upper), out)


def cholesky_inverse_ex(
    input: Tensor, upper: bool = False, *, check_errors: bool = False, out: Outs = None
) -> CholeskyInverseEx:
    """`cholesky_inverse` that returns `(inverse, info)` instead of raising."""
    results = _cholesky_inverse_ex(input, upper, check_errors)
    return deliver_as(CholeskyInverseEx, "cholesky_inverse_ex", results, out)


torchs_if_finite(_cholesky_inverse)
routes.column_major(_cholesky_inverse)
