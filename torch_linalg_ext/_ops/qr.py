"""The QR factorization."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch import routes
from .._dispatch.autograd import Call
from .._dispatch.checks import check_choice, check_matrix
from .._dispatch.failure import QUIET
from .._dispatch.kernel import Kernel, Tensors
from .._dispatch.operator import Run, operator, torchs_if_finite
from .._dispatch.primitive import Primitive
from .._dispatch.results import Outs, deliver_as, result_type
from .._fallbacks.handover import by_aten, no_failures
from .._formulas.algebra import H, eye, lower_half, mm, total
from .lstsq import LSTSQ
from .triangular import divide_right

_BACKWARD = Kernel("qr_backward")

# The derivatives of the reduced factorization follow Roberts and Roberts, "QR and LQ decomposition
# matrix backpropagation algorithms for square, wide, and deep matrices", 2020.


def _upper_half(A: Tensor) -> Tensor:
    return lower_half(A.mT).mT


def _tall_jvp(Q: Tensor, R: Tensor, dA: Tensor) -> Tensors:
    # Q^H dA R^-1 is the sum of Q^H dQ, which is skew, and of dR R^-1, which is upper triangular.
    B = divide_right(dA, R, upper=True)
    P = mm(H(Q), B)
    upper = _upper_half(P + H(P))
    return B - mm(Q, upper), mm(upper, R)


def _tall_vjp(Q: Tensor, R: Tensor, gQ: Tensor | None, gR: Tensor | None) -> Any:
    upper = _upper_half(total(mm(gR, H(R)), mm(-H(Q), gQ)))
    return divide_right(total(gQ, mm(Q, upper + H(upper))), H(R), upper=False)


def _reduced_jvp(Q: Tensor, R: Tensor, dA: Tensor) -> Tensors:
    m, n = dA.shape[-2:]
    if m >= n:
        return _tall_jvp(Q, R, dA)
    # The leading square block fixes Q, and R = Q^H A.
    dQ, _ = _tall_jvp(Q, R.narrow(-1, 0, m), dA.narrow(-1, 0, m))
    return dQ, mm(H(Q), dA - mm(dQ, R)).triu()


def _reduced_vjp(Q: Tensor, R: Tensor, gQ: Tensor | None, gR: Tensor | None) -> Any:
    m, n = Q.shape[-2], R.shape[-1]
    if m >= n:
        return _tall_vjp(Q, R, gQ, gR)
    # Q^H dQ is skew, so the lower triangle of Q^H dA R^-1 over the leading block gives all of it.
    gR = None if gR is None else gR.triu()
    M = total(mm(H(Q), gQ), mm(gR, -H(R)))
    turning = divide_right(mm(Q, lower_half(M - H(M))), H(R.narrow(-1, 0, m)), upper=False)
    return total(mm(Q, gR), torch.nn.functional.pad(turning, (0, n - m)))


def _completion(Q: Tensor, n: int) -> Tensors:
    """(Q1, Q2, W) for a complete Q = [Q1, Q2] of n reflectors.

    Q - I has rank n, so Q2 is a function of Q1: Q2 = I[:, n:] - (Q1 - I[:, :n]) W, with
    W = (I - Q11^H)^-1 Q21^H. Differentiating that gives, with C = Q2^H dQ1,
    dQ2 = -Q1 C^H + Q2 (W^H C^H - C W - W^H Q1^H dQ1 W).
    Where a reflector is the identity, that system is singular. Any solution then gives the derivative along
    the changes that keep it so. At others Q2 jumps, and its span is still differentiated.
    """
    m = Q.shape[-1]
    Q1, Q2 = Q.narrow(-1, 0, n), Q.narrow(-1, n, m - n)
    rcond = torch.full((), 64 * torch.finfo(Q.dtype).eps, dtype=Q.dtype.to_real(), device=Q.device)
    W, *_ = LSTSQ(eye(Q, n) - H(Q1.narrow(-2, 0, n)), H(Q1.narrow(-2, n, m - n)), rcond, False, *QUIET)
    return Q1, Q2, W


class _Qr(Primitive):
    schema = "_linalg_qr(Tensor A, bool complete) -> (Tensor, Tensor)"
    kernel: Kernel = Kernel("qr", "q")

    def by_aten(self, A: Tensor, complete: bool) -> Tensors:
        return by_aten(
            lambda A: (*torch.linalg.qr(A, "complete" if complete else "reduced"), no_failures(A)), A
        )[:2]

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return outputs

    def jvp(self, call: Call, dA: Tensor) -> Tensors:
        Q, R = call.saved
        k, n = R.shape[-2:]
        if k <= n:
            return _reduced_jvp(Q, R, dA)
        Q1, Q2, W = _completion(Q, n)
        dQ1, dR = _tall_jvp(Q1, R.narrow(-2, 0, n), dA)
        C = mm(H(Q2), dQ1)
        CW = mm(C, W)
        dQ2 = mm(Q2, H(CW) - CW - mm(H(W), mm(H(Q1), dQ1), W)) - mm(Q1, H(C))
        return torch.cat([dQ1, dQ2], -1), torch.nn.functional.pad(dR, (0, 0, 0, k - n))

    def fused_vjp(self, call: Call, gQ: Tensor | None, gR: Tensor | None) -> Tensors | None:
        Q, R = call.saved
        return _BACKWARD(0, Q, R, gQ, gR) if R.shape[-2] <= R.shape[-1] else None

    def vjp(self, call: Call, gQ: Tensor | None, gR: Tensor | None) -> Tensors:
        Q, R = call.saved
        k, n = R.shape[-2:]
        if k <= n:
            return (_reduced_vjp(Q, R, gQ, gR),)
        gQ1 = None
        if gQ is not None:
            Q1, Q2, W = _completion(Q, n)
            gQ2 = gQ.narrow(-1, n, k - n)
            K = mm(H(Q2), gQ2)
            gC = mm(H(K) - K, H(W)) - mm(H(gQ2), Q1)
            gQ1 = gQ.narrow(-1, 0, n) + mm(Q2, gC) - mm(Q1, mm(W, K, H(W)))
        gA = _tall_vjp(
            Q.narrow(-1, 0, n), R.narrow(-2, 0, n), gQ1, None if gR is None else gR.narrow(-2, 0, n)
        )
        return (gA,)


class _OnlyR(Primitive):
    """Q is computed only when a derivative needs it."""

    schema = "_linalg_qr_r(Tensor A) -> Tensor"
    kernel = Kernel("qr")

    def by_aten(self, A: Tensor) -> Tensors:
        return by_aten(lambda A: (torch.linalg.qr(A, "r").R, no_failures(A)), A)[:1]

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands

    def jvp(self, call: Call, dA: Tensor) -> Tensors:
        return _QR.jvp(call._replace(saved=_QR(*call.saved, False)), dA)[1:]

    def fused_vjp(self, call: Call, gR: Tensor) -> Tensors | None:
        return _BACKWARD(0, *_QR.compute(*call.saved, False), None, gR)

    def vjp(self, call: Call, gR: Tensor) -> Tensors:
        return _QR.vjp(call._replace(saved=_QR(*call.saved, False)), None, gR)


_QR, _ONLY_R = _Qr(), _OnlyR()


@operator('linalg_qr(Tensor A, str mode="reduced") -> (Tensor Q, Tensor R)')
def _qr(run: Run, A: Tensor, mode: str) -> Tensors:
    check_matrix("linalg.qr", A)
    check_choice("linalg.qr", "mode", mode, ("reduced", "complete", "r"))
    if mode == "r":
        return A.new_empty(0), *run(_ONLY_R, A)
    return run(_QR, A, mode == "complete")


@result_type("linalg_qr")
class QR(NamedTuple):
    Q: Tensor
    R: Tensor


def qr(A: Tensor, mode: str = "reduced", *, out: Outs = None) -> QR:
    """`(Q, R)` with A = Q R, by Householder reflectors with LAPACK's signs.

    `mode` is "reduced", "complete" (a square Q) or "r" (an empty Q). Every mode is differentiable where
    A's first min(m, n) columns are independent. A non-finite matrix gives NaN.
    """
    return deliver_as(QR, "linalg.qr", _qr(A, mode), out)


@routes.alias("qr")
def _older_qr(run: Run, A: Tensor, some: bool) -> Any:
    return _qr.body(run, A, "reduced" if some else "complete")


torchs_if_finite(_qr)
routes.column_major(_qr, _older_qr)
