"""The polar decomposition and the nearest rotation."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch.autograd import Call
from .._dispatch.checks import (
    check_matrix,
    check_square,
)
from .._dispatch.failure import (
    ANY_PHASE,
)
from .._dispatch.kernel import Spec, Tensors
from .._dispatch.operator import Run, operator
from .._dispatch.primitive import Primitive
from .._dispatch.results import Out, Outs, deliver, deliver_as, result_type
from .._formulas import spectrum
from .._formulas.algebra import MATMUL, H, eye, hermitian_part, mm
from .._formulas.lyapunov import solve_lyapunov
from .det import DET
from .svd import SVD


class _PolarFactor(Primitive):
    """Q = U Vh for A = U S Vh, differentiated whole, so that equal singular values do no harm.

    With P = Q^H A, the skew matrix K = Q^H dQ solves P K + K P = Q^H dA - dA^H Q, and
    dQ = Q K + (I - Q Q^H) dA P^-1 (Higham, Functions of Matrices, section 8.2). That map is self-adjoint.
    If `proper`, the last singular value and its left vector change sign wherever det Q would be -1.
    """

    schema = "_linalg_polar_factor(Tensor A, Tensor U, Tensor S, Tensor Vh, bool proper) -> (Tensor, Tensor)"
    ranks = (2, 2, 1, 2)

    def specs(self, A: Tensor, U: Tensor, S: Tensor, *_: Any) -> list[Spec]:
        return [(A.shape[-2:], A.dtype), (S.shape[-1:], S.dtype)]

    def compute(self, A: Tensor, U: Tensor, S: Tensor, Vh: Tensor, proper: bool) -> Tensors:
        """Q, and the eigenvalues of P."""
        (Q,), S = MATMUL.compute(U, Vh), S.clone()
        if not proper or S.shape[-1] == 0:
            return Q, S
        sign = DET.compute(Q)[0].sign().unsqueeze(-1)
        U = U.clone()
        U[..., -1] *= sign
        S[..., -1:] *= sign
        return *MATMUL.compute(U, Vh), S

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands[0], operands[3], *outputs

    def _change(self, call: Call, dA: Tensor) -> Any:
        A, Vh, Q, S = call.saved
        P, V, weights = mm(H(Q), A), H(Vh), spectrum.inverse_sums(S.detach())
        M = mm(H(Q), dA)
        K = solve_lyapunov(P, M - H(M), V, weights)
        dQ = mm(Q, (K - H(K)) * 0.5)  # a small singular value magnifies K's rounding off the skew part
        m, n = A.shape[-2:]
        return dQ if m == n else dQ + mm(dA - mm(Q, M), solve_lyapunov(P, 2 * eye(P, n), V, weights))

    def jvp(self, call: Call, dA: Tensor, *_: None) -> Tensors:
        return self._change(call, dA), torch.zeros_like(call.saved[-1])

    def vjp(self, call: Call, gQ: Tensor | None, _: Tensor | None) -> Tensors:
        return () if gQ is None else (self._change(call, gQ),)


_POLAR_FACTOR = _PolarFactor()


def _factor(run: Run, op: str, A: Tensor, proper: bool) -> Any:
    U, S, Vh, _ = run(SVD, A.detach(), False, None, op, ANY_PHASE)
    return run(_POLAR_FACTOR, A, U, S, Vh, proper)[0]


@operator("linalg_polar(Tensor A) -> (Tensor U, Tensor H)")
def _polar(run: Run, A: Tensor) -> Tensors:
    check_matrix("linalg.polar", A)
    if A.shape[-2] < A.shape[-1]:
        raise RuntimeError(
            f"linalg.polar: A must have at least as many rows as columns, but got shape {tuple(A.shape)}"
        )
    Q = _factor(run, "linalg.polar", A, False)
    return Q, hermitian_part(run(MATMUL, H(Q), A)[0])


@operator("linalg_nearest_rotation(Tensor A) -> Tensor")
def _nearest_rotation(run: Run, A: Tensor) -> Any:
    check_square("linalg.nearest_rotation", A)
    if A.is_complex():
        raise RuntimeError(f"linalg.nearest_rotation: A must be real, but got {A.dtype}")
    return _factor(run, "linalg.nearest_rotation", A, True)


@result_type()
class Polar(NamedTuple):
    U: Tensor
    H: Tensor


def polar(A: Tensor, *, out: Outs = None) -> Polar:
    """`(U, H)` with A = U H, for m >= n: U has orthonormal columns, and H is positive semidefinite.

    Derivatives of every order are exact at equal singular values. A non-finite matrix raises `LinAlgError`.
    """
    return deliver_as(Polar, "linalg.polar", _polar(A), out)


def nearest_rotation(A: Tensor, *, out: Out = None) -> Tensor:
    """The rotation (determinant +1) nearest to real square matrices in the Frobenius norm.

    For A = sum of y x^T over centred pairs of points, it is the one that best takes x to y (Kabsch,
    Procrustes). Derivatives of every order are exact wherever it is unique.
    """
    return deliver("linalg.nearest_rotation", _nearest_rotation(A), out)
