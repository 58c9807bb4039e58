"""The primitives of the pseudoinverse, at constant rank and with singular values cut off."""

from typing import Any

import torch
from torch import Tensor

from .._dispatch import routes
from .._dispatch.autograd import Call
from .._dispatch.failure import QUIET, Fallible
from .._dispatch.inspection import is_free_to_read
from .._dispatch.kernel import Kernel, Spec, Tensors
from .._dispatch.primitive import Primitive
from .._dispatch.shapes import likely_shape, per_matrix
from .._fallbacks.handover import by_aten, lower_hermitian
from .._fallbacks.pinv import large_pinv
from .._formulas.algebra import H, hermitian_part, mm, only_derivatives, total
from .._formulas.refinement import without_noise
from .svd import SVD

_BACKWARD = Kernel("pinv_backward")


def _derivative(A: Tensor, X: Tensor, dA: Tensor) -> Any:
    """dX = -X dA X + X X^H dA^H (I - A X) + (I - X A) dA^H X^H X, for X = pinv(A) of constant rank (Golub
    and Pereyra, "The differentiation of pseudo-inverses...", 1973). No product is larger than A."""
    if A.shape[-2] < A.shape[-1]:
        return _derivative(A.mT, X.mT, dA.mT).mT
    X = without_noise(A, X)
    P = mm(X, dA)
    off_range, null = H(dA - mm(A, P)), H(P - mm(P, mm(X, A)))
    return mm(X, H(X), off_range) + mm(null - P, X)


class _Pinv(Fallible):
    schema = (
        "_linalg_pinv(Tensor A, Tensor atol, Tensor rtol, bool hermitian, str caller, int mode)"
        " -> (Tensor, Tensor)"
    )
    kernel = Kernel("pinv")
    saved_ranks = (2, 2)

    def by_aten(self, A: Tensor, atol: Tensor, rtol: Tensor, hermitian: bool) -> Tensors:
        A = A.expand(*self.batch_shape((A, atol, rtol)), *A.shape[-2:])
        return by_aten(
            lambda A: large_pinv(A, atol, rtol, hermitian), A, lower_hermitian if hermitian else None
        )

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands[0], outputs[0]

    def jvp(self, call: Call, dA: Tensor, *_: None) -> Tensors:
        A, X = call.saved
        if call.options[0]:
            A, dA = _mirrored(A), hermitian_part(dA)
        return (_derivative(A, X, dA),)

    def fused_vjp(self, call: Call, gX: Tensor) -> Tensors | None:
        return _BACKWARD(_BACKWARD.bits["hermitian"] * call.options[0], *call.saved, gX)

    def vjp(self, call: Call, gX: Tensor) -> Tensors:
        A, X = call.saved
        hermitian = call.options[0]
        gA = hermitian_part(_derivative(_mirrored(A), X, gX)) if hermitian else _derivative(H(A), H(X), gX)
        return (gA,)


class _RoutedPinv(_Pinv):
    """Torch differentiates with respect to every entry, also where only a triangle is read."""

    schema = _Pinv.schema.replace("_linalg_pinv", "_linalg_pinv_routed")

    def jvp(self, call: Call, dA: Tensor, *_: None) -> Tensors:
        A, X = call.saved
        return (_derivative(_mirrored(A, False) if call.options[0] else A, X, dA),)

    def pull_back(self, call: Call, cotangents: Tensors) -> Tensors:
        if call.options[0]:
            A, X = call.saved
            call = call._replace(saved=(_mirrored(A, False), X), options=(False, *call.options[1:]))
        return super().pull_back(call, cotangents)


def _mirrored(A: Tensor, symmetrize: bool = True) -> Tensor:
    """The Hermitian matrix that A's lower triangle stands for, differentiated as A's Hermitian part or,
    without `symmetrize`, as A."""
    below = torch.ones(A.shape[-2:], dtype=torch.bool, device=A.device).tril()
    fixed = A.detach()
    change = only_derivatives(A)
    mirrored = torch.where(below, fixed, H(fixed))
    return hermitian_part(mirrored + change) if symmetrize else hermitian_part(mirrored) + change


class _TruncatedPinv(_Pinv):
    """What is cut off is more than rounding, so it is the kept part of A that has a constant rank."""

    schema = _Pinv.schema.replace("_linalg_pinv", "_linalg_pinv_truncated")

    def _of_kept_part(self, call: Call, D: Tensor) -> Tensor:
        A, X = call.saved
        A = _mirrored(A) if call.options[0] else A
        return of_kept_part(A, D, (A.detach() * X.detach().mT).real.sum((-2, -1)).round())

    def jvp(self, call: Call, dA: Tensor, *_: None) -> Tensors:
        return super().jvp(call, self._of_kept_part(call, dA))

    def fused_vjp(self, call: Call, gX: Tensor) -> Tensors | None:
        found = super().fused_vjp(call, gX)
        return found and (self._of_kept_part(call, found[0]),)

    def vjp(self, call: Call, gX: Tensor) -> Tensors:
        return (self._of_kept_part(call, super().vjp(call, gX)[0]),)


class _RightFactors(Primitive):
    """S and Vh of a tall matrix, which `fuse` can find at any number of rows."""

    schema = "_linalg_right_factors(Tensor A) -> (Tensor, Tensor)"
    ranks = (2,)
    differentiable = False

    def specs(self, A: Tensor) -> list[Spec]:
        return [(A.shape[-1:], A.dtype.to_real()), ((A.shape[-1],) * 2, A.dtype)]

    def compute(self, A: Tensor) -> Tensors:
        return SVD(A, False, None, *QUIET)[1:3]


class _KeptPart(Primitive):
    """Y with Y - T(Y) = D, for a tall A. With X its truncated pseudoinverse and E = A - A X A the part that
    is cut off, T(Y) = E Y^H X^H + X^H Y^H E. If D is a change of A, then Y is that of A - E, but for a block
    that X does not feel. The map is self-adjoint, so it takes gradients the other way.

    In the basis of the SVD, T swaps the entries (i, j) and (j, i) of a kept i and a dropped j, times
    S[j] / S[i]. The factors only say how to solve, so every order is exact at ties on either side."""

    schema = "_linalg_kept_part(Tensor A, Tensor D, Tensor S, Tensor Vh, Tensor rank) -> Tensor"
    ranks = (2, 2, 1, 2, 0)

    def specs(self, A: Tensor, *_: Tensor) -> list[Spec]:
        return [(A.shape[-2:], A.dtype)]

    def compute(self, A: Tensor, D: Tensor, S: Tensor, Vh: Tensor, rank: Tensor) -> Tensors:
        is_kept = _kept(S, rank)
        unit = torch.where(is_kept, S, 1).unsqueeze(-2)
        is_pair = ~is_kept.unsqueeze(-1) & is_kept.unsqueeze(-2)
        ratio = torch.where(is_pair, S.unsqueeze(-1) / unit, 0)
        # A V stands for U S, since a dropped value may be zero. The least kept one is the unit.
        least = torch.where(is_kept, S, torch.inf).amin(-1, keepdim=True).unsqueeze(-1)
        W = mm(A, H(Vh)) / least
        P = mm(H(W), D, H(Vh))
        weights = torch.where(is_pair, (least / unit).square() / (1 - ratio * ratio), 0)
        K = weights * (P + H(P)) + H(weights * (P + ratio * ratio * H(P)))
        return (D + mm(W, mm(K, Vh)),)

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands[0], *operands[2:], *outputs

    def _parts(self, A: Tensor, S: Tensor, _: Tensor, rank: Tensor) -> Tensors:
        """X and E."""
        is_kept = _kept(S, rank)
        below, above = torch.where(is_kept, 0, S).amax(-1), torch.where(is_kept, S, torch.inf).amin(-1)
        cut = torch.where(is_kept.all(-1), 0, below / 2 + above / 2)
        X, _ = TRUNCATED_PINV(A, cut, torch.zeros_like(cut), False, *QUIET)
        return X, torch.where(per_matrix(is_kept.all(-1), 2), 0, A - mm(A, mm(X, A)))

    def jvp(self, call: Call, dA: Tensor | None, dD: Tensor | None, *_: None) -> Tensors:
        A, *method, Y = call.saved
        if dA is not None:
            X, E = self._parts(A, *method)
            dX = _derivative(A, X, self(A, dA, *method)[0])
            dE = dA - mm(dA, mm(X, A)) - mm(A, mm(dX, A) + mm(X, dA))
            dD = total(dD, *(mm(e, H(mm(x, Y))) + mm(H(x), mm(H(Y), e)) for e, x in ((dE, X), (E, dX))))
        return self(A, dD, *method)

    def vjp(self, call: Call, gY: Tensor) -> Tensors:
        A, *method, Y = call.saved
        (G,) = self(A, gY, *method)
        if not call.needed[0]:
            return None, G
        X, E = self._parts(A, *method)
        gE = mm(G, mm(X, Y)) + mm(Y, mm(X, G))
        gX = mm(H(G), E, H(Y)) + mm(H(Y), E, H(G)) - mm(H(A), gE, H(A))
        through_X = self(A, _derivative(H(A), H(X), gX), *method)[0]
        return gE - mm(gE, H(mm(X, A))) - mm(H(X), mm(H(A), gE)) + through_X, G


def _kept(S: Tensor, rank: Tensor) -> Tensor:
    return torch.arange(S.shape[-1], device=S.device) < rank.unsqueeze(-1)


def exceeds_rounding(A: Tensor, rtol: float) -> bool:
    """Whether a relative cut-off can drop more than the default does."""
    return rtol > max(likely_shape(A)[-2:]) * torch.finfo(A.dtype).eps


def of_kept_part(A: Tensor, D: Tensor, rank: Tensor) -> Tensor:
    """Takes a change of A to one of its best approximation of that rank, and a gradient back."""
    if A.shape[-2] < A.shape[-1]:
        return of_kept_part(A.mT, D.mT, rank).mT
    if A.numel() == 0 or (is_free_to_read(rank) and not (rank < A.shape[-1]).any()):
        return D
    Y: Tensor = _KEPT_PART(A, D, *_RIGHT_FACTORS(A.detach()), rank)[0]
    return Y


PINV, TRUNCATED_PINV, _ROUTED_PINV = _Pinv(), _TruncatedPinv(), _RoutedPinv()
_RIGHT_FACTORS, _KEPT_PART = _RightFactors(), _KeptPart()
routes.substitute(PINV, _ROUTED_PINV)
routes.substitute(TRUNCATED_PINV, _ROUTED_PINV)
