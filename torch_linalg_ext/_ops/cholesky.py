"""The Cholesky factorization."""

from typing import Any

import torch
from torch import Tensor

from .._dispatch import native
from .._dispatch.autograd import Call
from .._dispatch.failure import PLAIN, Fallible, ex_arguments
from .._dispatch.operator import Run, operator
from .._dispatch.ownership import owns
from .._dispatch.primitive import Spec, Tensors
from .algebra import H, hermitian_part, lower_half, mm
from .checks import check_square
from .handover import by_aten, lower_hermitian
from .results import Out, Outs, deliver, deliver_all, torch_types
from .triangular import divide_left, divide_right


class _Cholesky(Fallible):
    """The derivatives are those of Murray, "Differentiation of the Cholesky decomposition", 2016."""

    schema = "_linalg_cholesky(Tensor A, str caller, int mode) -> (Tensor, Tensor)"
    ranks = output_ranks = saved_ranks = (2,)

    def specs(self, A: Tensor, *_: Any) -> list[Spec]:
        return [(A.shape[-2:], A.dtype), ((), torch.int32)]

    def attempt(self, flags: int, A: Tensor) -> Tensors:
        n = A.shape[-1]
        if owns(n, n) and (backend := native.backend_for(A)):
            L, _, _, info = native.run(backend, "cholesky", flags, A)
            return L, info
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

    def vjp(self, call: Call, gL: Tensor) -> Tensors:
        # gA = L^-H lower_half(L^H gL) L^-1, made Hermitian.
        (L,) = call.saved
        inner = lower_half(mm(H(L), gL))
        return (hermitian_part(divide_right(divide_left(H(L), inner, upper=True), L, upper=False)),)


_CHOLESKY = _Cholesky()


def _factor(run: Run, op: str, A: Tensor, upper: bool, caller: str, mode: int) -> Tensors:
    check_square(op, A)
    if not upper:
        return run(_CHOLESKY, A, caller, mode)
    L, info = run(_CHOLESKY, A.mT, caller, mode)  # A^T = L L^H, so A = (L^T)^H L^T
    return L.mT, info


@operator("linalg_cholesky(Tensor self, *, bool upper=False) -> Tensor")
def _cholesky(run: Run, A: Tensor, upper: bool) -> Any:
    return _factor(run, "linalg.cholesky", A, upper, "linalg.cholesky", PLAIN)[0]


@operator(
    "linalg_cholesky_ex(Tensor self, *, bool upper=False, bool check_errors=False) -> (Tensor L, Tensor info)"
)
def _cholesky_ex(run: Run, A: Tensor, upper: bool, check_errors: bool) -> Tensors:
    return _factor(run, "linalg.cholesky_ex", A, upper, *ex_arguments("linalg.cholesky_ex", check_errors))


def cholesky(input: Tensor, *, upper: bool = False, out: Out = None) -> Tensor:
    """L with A = L L^H, or U with A = U^H U if `upper`. Only that triangle of A is read.

    A matrix that is not positive definite or not finite raises `LinAlgError`.
    """
    return deliver("linalg.cholesky", _cholesky(input, upper), out)


def cholesky_ex(input: Tensor, *, upper: bool = False, check_errors: bool = False, out: Outs = None) -> Any:
    """`cholesky` that returns `(L, info)` instead of raising."""
    results = _cholesky_ex(input, upper, check_errors)
    return torch_types.linalg_cholesky_ex(deliver_all("linalg.cholesky_ex", results, out))
