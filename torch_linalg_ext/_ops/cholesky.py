"""The Cholesky factorization."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._dispatch import routes
from .._dispatch.autograd import Call
from .._dispatch.checks import check_square
from .._dispatch.failure import Fallible, Policy
from .._dispatch.kernel import Kernel, Tensors
from .._dispatch.operator import Run, fallible_operator, torchs_if_finite, unviewed
from .._dispatch.results import Out, Outs, deliver, deliver_as, result_type
from .._fallbacks.handover import by_aten, lower_hermitian
from .._formulas.algebra import H, hermitian_part, lower_half, mm
from .triangular import divide_left, divide_right

_BACKWARD = Kernel("cholesky_backward")


class _Cholesky(Fallible):
    """The derivatives are those of Murray, "Differentiation of the Cholesky decomposition", 2016."""

    schema = "_linalg_cholesky(Tensor A, str caller, int mode) -> (Tensor, Tensor)"
    kernel: Kernel = Kernel("cholesky")
    saved_ranks = (2,)

    def by_aten(self, A: Tensor) -> Tensors:
        return by_aten(torch.linalg.cholesky_ex, A, lower_hermitian)

    def cause(self, code: int) -> str:
        return f"the input is not positive-definite (its leading minor of order {code} is not)"

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return outputs[:1]

    def jvp(self, call: Call, dA: Tensor) -> Tensors:
        # dL = L lower_half(L^-1 dA L^-H).
        (L,) = call.saved
        whitened = divide_right(divide_left(L, hermitian_part(dA), upper=False), H(L), upper=True)
        return (mm(L, lower_half(whitened)),)

    def fused_vjp(self, call: Call, gL: Tensor) -> Tensors | None:
        return _BACKWARD(0, *call.saved, gL)

    def vjp(self, call: Call, gL: Tensor) -> Tensors:
        # gA = L^-H lower_half(L^H gL) L^-1, made Hermitian.
        (L,) = call.saved
        inner = lower_half(mm(H(L), gL))
        return (hermitian_part(divide_right(divide_left(H(L), inner, upper=True), L, upper=False)),)


CHOLESKY = _Cholesky()


def _factor(run: Run, op: str, policy: Policy, A: Tensor, upper: bool) -> Tensors:
    check_square(op, A)
    if not upper:
        return run(CHOLESKY, A, *policy)
    L, info = run(CHOLESKY, A.mT, *policy)  # A^T = L L^H, so A = (L^T)^H L^T
    return unviewed(L.mT), info


_cholesky, _cholesky_ex = fallible_operator(
    "linalg_cholesky(Tensor self, *, bool upper=False) -> Tensor L", _factor
)


@result_type("linalg_cholesky_ex")
class CholeskyEx(NamedTuple):
    L: Tensor
    info: Tensor


def cholesky(input: Tensor, *, upper: bool = False, out: Out = None) -> Tensor:
    """L with A = L L^H, or U with A = U^H U if `upper`. Only that triangle of A is read.

    A matrix that is not positive definite or not finite raises `LinAlgError`.
    """
    return deliver("linalg.cholesky", _cholesky(input, upper), out)


def cholesky_ex(
    input: Tensor, *, upper: bool = False, check_errors: bool = False, out: Outs = None
) -> CholeskyEx:
    """`cholesky` that returns `(L, info)` instead of raising."""
    results = _cholesky_ex(input, upper, check_errors)
    return deliver_as(CholeskyEx, "linalg.cholesky_ex", results, out)


torchs_if_finite(_cholesky)
routes.column_major(_cholesky, _cholesky_ex, routes.alias("cholesky", level="above autograd")(_cholesky.body))
