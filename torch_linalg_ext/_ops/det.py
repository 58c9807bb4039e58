"""det and slogdet, and the adjugate that is det's derivative at every rank."""

from typing import Any

import torch
from torch import Tensor

from .._dispatch import native
from .._dispatch.autograd import Call
from .._dispatch.failure import per_matrix
from .._dispatch.operator import Run, operator
from .._dispatch.ownership import owns
from .._dispatch.primitive import Primitive, Spec, Tensors
from .algebra import H, conj, eye, mm, spare_unused, total
from .checks import check_square
from .handover import by_aten, no_failures
from .results import Out, Outs, deliver, deliver_all, torch_types
from .solve import invert_quietly

_LOGARITHM = 1  # a flag of csrc/kernels/det.h


def _trace_of_product(A: Tensor, B: Tensor) -> Tensor:
    return (A.mT * B).sum((-2, -1))


def _large_adjugate(A: Tensor) -> Tensors:
    """det(A) A^-1 or, where that fails, det(U) det(Vh) V adj(S) U^H."""
    determinant = torch.linalg.det(A)
    adjugate = torch.linalg.inv_ex(A).inverse * per_matrix(determinant, 2)
    singular = ~adjugate.isfinite().flatten(-2).all(-1) | (determinant.abs() < torch.finfo(A.dtype).tiny)
    if singular.any():
        U, S, Vh = torch.linalg.svd(A[singular])
        others = torch.where(eye(S, S.shape[-1]).bool(), 1, S.unsqueeze(-1)).prod(-2, keepdim=True)
        adjugate[singular] = per_matrix(torch.linalg.det(U) * torch.linalg.det(Vh), 2) * mm(
            H(Vh) * others, H(U)
        )
    return adjugate, no_failures(A)


class _Adjugate(Primitive):
    schema = "_linalg_adjugate(Tensor A) -> Tensor"
    ranks = (2,)

    def specs(self, A: Tensor) -> list[Spec]:
        return [(A.shape[-2:], A.dtype)]

    def compute(self, A: Tensor) -> Tensors:
        if owns(*A.shape[-2:]) and (backend := native.backend_for(A)):
            return tuple(native.run(backend, "adjugate", 0, A)[:1])
        return by_aten(_large_adjugate, A)[:1]

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands

    def jvp(self, call: Call, dA: Tensor) -> Tensors:
        # Column i of the adjugate does not depend on row i of A, and is linear in each other row.
        (A,) = call.saved
        same = eye(A, A.shape[-1]) != 0
        row_replaced = torch.where(same.unsqueeze(-1), dA.unsqueeze(-3), A.unsqueeze(-3))
        return (torch.where(same.unsqueeze(-2), 0, self(row_replaced)[0]).sum(-3),)

    def vjp(self, call: Call, g: Tensor) -> Tensors:
        # tr(M d adj[E]) is det's second derivative along M and E, which is symmetric in the two.
        return (H(self.jvp(call, H(g))[0]).clone(),)


class _Det(Primitive):
    schema = "_linalg_det(Tensor A) -> Tensor"
    ranks = (2,)

    def specs(self, A: Tensor) -> list[Spec]:
        return [((), A.dtype)]

    def compute(self, A: Tensor) -> Tensors:
        n = A.shape[-1]
        if owns(n, n) and (backend := native.backend_for(A)):
            return tuple(native.run(backend, "det", 0, A)[:1])
        return by_aten(lambda A: (torch.linalg.det(A), no_failures(A)), A)[:1]

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands

    def jvp(self, call: Call, dA: Tensor) -> Tensors:
        # Jacobi's formula.
        return (_trace_of_product(_ADJUGATE(*call.saved)[0], dA),)

    def vjp(self, call: Call, g: Tensor) -> Tensors:
        (A,) = call.saved
        return (spare_unused(per_matrix(g, 2) * _ADJUGATE(H(A))[0], (g, 0)),)


class _Slogdet(Primitive):
    schema = "_linalg_slogdet(Tensor A) -> (Tensor, Tensor)"
    ranks = (2,)

    def specs(self, A: Tensor) -> list[Spec]:
        return [((), A.dtype), ((), A.dtype.to_real())]

    def compute(self, A: Tensor) -> Tensors:
        n = A.shape[-1]
        if owns(n, n) and (backend := native.backend_for(A)):
            return tuple(native.run(backend, "det", _LOGARITHM, A)[:2])
        return by_aten(lambda A: (*torch.linalg.slogdet(A), no_failures(A)), A)[:2]

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands[0], outputs[0]

    def jvp(self, call: Call, dA: Tensor) -> Tensors:
        # d log det = tr(A^-1 dA): its real part moves the modulus, and its imaginary part the sign.
        A, sign = call.saved
        change = _trace_of_product(invert_quietly(A), dA)
        if A.is_complex():
            return 1j * sign * change.imag, change.real.clone()
        return torch.zeros_like(change), change

    def vjp(self, call: Call, g_sign: Tensor | None, g_log: Tensor | None) -> Tensors:
        A, sign = call.saved
        turning = 1j * (conj(sign) * g_sign).imag if g_sign is not None and A.is_complex() else None
        g = total(g_log, turning)
        if g is None:
            return (torch.zeros_like(A),)
        return (spare_unused(per_matrix(g, 2) * invert_quietly(H(A)), (g, 0)),)


_ADJUGATE, DET, _SLOGDET = _Adjugate(), _Det(), _Slogdet()


@operator("linalg_det(Tensor A) -> Tensor")
def _det(run: Run, A: Tensor) -> Any:
    check_square("linalg.det", A)
    return run(DET, A)[0]


@operator("linalg_slogdet(Tensor A) -> (Tensor sign, Tensor logabsdet)")
def _slogdet(run: Run, A: Tensor) -> Tensors:
    check_square("linalg.slogdet", A)
    return run(_SLOGDET, A)


def det(A: Tensor, *, out: Out = None) -> Tensor:
    """The determinant. Its derivatives of every order are right at singular matrices too."""
    return deliver("linalg.det", _det(A), out)


def slogdet(A: Tensor, *, out: Outs = None) -> Any:
    """`(sign, logabsdet)`: the determinant's sign and the logarithm of its modulus; (0, -inf) if singular."""
    return torch_types.linalg_slogdet(deliver_all("linalg.slogdet", _slogdet(A), out))
