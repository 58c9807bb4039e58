"""det and slogdet, and the adjugate that is det's derivative at every rank."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch import routes
from .._dispatch.autograd import Call
from .._dispatch.checks import check_square
from .._dispatch.failure import QUIET
from .._dispatch.kernel import Kernel, Tensors
from .._dispatch.operator import Run, operator, torchs_if_finite
from .._dispatch.primitive import Primitive
from .._dispatch.results import Out, Outs, deliver, deliver_as, result_type
from .._dispatch.shapes import likely_shape, per_matrix
from .._fallbacks.det import large_adjugate, large_det, large_slogdet
from .._fallbacks.handover import by_aten
from .._formulas.algebra import H, conj, eye, total
from .solve import INV, invert_quietly

_WEIGH = Kernel("weigh")


def _trace_of_product(A: Tensor, B: Tensor) -> Tensor:
    return (A.mT * B).sum((-2, -1))


def _weighed(X: Tensor, g: Tensor) -> Tensors:
    """g X, and zero where g is."""
    return _WEIGH(0, X, g) or (torch.where(per_matrix(g, 2) == 0, 0, per_matrix(g, 2) * X),)


def _inverse_adjoint(A: Tensor, invert: Callable[[Tensor], Any] = invert_quietly) -> Any:
    """By the factors that served the determinant: our kernel's are A's, and ATen's those of its transpose."""
    return H(invert(A)) if likely_shape(A)[-1] <= 32 else invert(H(A))


class _Adjugate(Primitive):
    schema = "_linalg_adjugate(Tensor A) -> Tensor"
    kernel = Kernel("adjugate")
    spares_unused = False

    def by_aten(self, A: Tensor) -> Tensors:
        return by_aten(large_adjugate, A)[:1]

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
    kernel = Kernel("det")

    def by_aten(self, A: Tensor) -> Tensors:
        return by_aten(large_det, A)[:1]

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands

    def jvp(self, call: Call, dA: Tensor) -> Tensors:
        # Jacobi's formula.
        return (_trace_of_product(_ADJUGATE(*call.saved)[0], dA),)

    def fused_vjp(self, call: Call, g: Tensor) -> Tensors | None:
        return _weighed(_ADJUGATE.compute(call.saved[0].mH)[0], g)

    def vjp(self, call: Call, g: Tensor) -> Tensors:
        (A,) = call.saved
        return (per_matrix(g, 2) * _ADJUGATE(H(A))[0],)


class _Slogdet(Primitive):
    schema = "_linalg_slogdet(Tensor A) -> (Tensor, Tensor)"
    kernel = Kernel("det", "logarithm")

    def by_aten(self, A: Tensor) -> Tensors:
        return by_aten(large_slogdet, A)[:2]

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands[0], outputs[0]

    def jvp(self, call: Call, dA: Tensor) -> Tensors:
        # d log det = tr(A^-1 dA): its real part moves the modulus, and its imaginary part the sign.
        A, sign = call.saved
        change = _trace_of_product(invert_quietly(A), dA)
        if A.is_complex():
            return 1j * sign * change.imag, change.real.clone()
        return torch.zeros_like(change), change

    def _of_logarithm(self, call: Call, g_sign: Tensor | None, g_log: Tensor | None) -> Any:
        """The cotangent of the determinant's complex logarithm."""
        A, sign = call.saved
        return total(
            g_log, 1j * (conj(sign) * g_sign).imag if g_sign is not None and A.is_complex() else None
        )

    def fused_vjp(self, call: Call, *cotangents: Tensor | None) -> Tensors | None:
        A, g = call.saved[0], self._of_logarithm(call, *cotangents)
        if g is None:
            return None
        return _weighed(_inverse_adjoint(A, lambda A: INV.compute(A, *QUIET)[0]), g.to(A.dtype))

    def vjp(self, call: Call, *cotangents: Tensor | None) -> Tensors:
        A, g = call.saved[0], self._of_logarithm(call, *cotangents)
        return (torch.zeros_like(A) if g is None else per_matrix(g, 2) * _inverse_adjoint(A),)


_ADJUGATE, DET, _SLOGDET = _Adjugate(), _Det(), _Slogdet()


@operator("linalg_det(Tensor A) -> Tensor")
def _det(run: Run, A: Tensor) -> Any:
    check_square("linalg.det", A)
    return run(DET, A)[0]


@operator("linalg_slogdet(Tensor A) -> (Tensor sign, Tensor logabsdet)")
def _slogdet(run: Run, A: Tensor) -> Tensors:
    check_square("linalg.slogdet", A)
    return run(_SLOGDET, A)


@result_type("linalg_slogdet")
class Slogdet(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def det(A: Tensor, *, out: Out = None) -> Tensor:
    """The determinant. Its derivatives of every order are right at singular matrices too."""
    return deliver("linalg.det", _det(A), out)


def slogdet(A: Tensor, *, out: Outs = None) -> Slogdet:
    """`(sign, logabsdet)`: the determinant's sign and the logarithm of its modulus; (0, -inf) if singular."""
    return deliver_as(Slogdet, "linalg.slogdet", _slogdet(A), out)


torchs_if_finite(_slogdet)
routes.alias("det")(_det.body)
routes.alias("slogdet")(_slogdet.body)


@routes.alias("logdet")
def _logdet(run: Run, A: Tensor) -> Any:
    sign, logabsdet = _slogdet.body(run, A)
    return sign.log() + logabsdet if A.is_complex() else torch.where(sign < 0, torch.nan, logabsdet)
