"""det, slogdet and the adjugate for the shapes that go to ATen. They overflow only where the result does."""

import torch
from torch import Tensor

from .._dispatch.inspection import is_finite, is_free_to_read
from .._dispatch.kernel import Tensors
from .._dispatch.shapes import per_matrix
from .grading import can_widen
from .handover import no_failures
from .precision import narrowed, substituting, widened


def _careful_slogdet(A: Tensor) -> Tensors:
    """In double precision, after making room for elimination to grow the largest columns."""
    A = widened(A)
    huge = A.abs().amax(-2, keepdim=True) > 2.0**990
    sign, logarithm = torch.linalg.slogdet(torch.where(huge, A * 2.0**-32, A))
    return sign, logarithm + huge.sum((-2, -1)) * logarithm.new_tensor(2.0**32).log()


def _out_of_range(x: Tensor) -> Tensor:
    return ~(x.isfinite() & (x.abs() >= torch.finfo(x.dtype).tiny))


def large_slogdet(A: Tensor) -> Tensors:
    sign, logarithm = torch.linalg.slogdet(A)
    if not is_finite(logarithm) and can_widen(A) and (lost := ~(logarithm < torch.inf)).any():
        sign[lost], logarithm[lost] = (narrowed(y, A) for y in _careful_slogdet(A[lost]))
    return sign, logarithm, no_failures(A)


def large_det(A: Tensor) -> Tensors:
    if A.ndim == 2 and is_free_to_read(A):
        determinant = torch.linalg.det(A)
        if torch.finfo(A.dtype).tiny <= abs(determinant.item()) < torch.inf:
            return determinant, no_failures(A)
    LU, swaps, _ = torch.linalg.lu_factor_ex(A)
    pivots = LU.diagonal(0, -2, -1)
    unmoved = swaps == torch.arange(1, A.shape[-1] + 1, device=A.device)
    pivots = torch.where(unmoved, pivots, -pivots)
    determinant = pivots.prod(-1)
    if can_widen(A) and (lost := _out_of_range(determinant)).any():
        pivots = widened(pivots[lost])
        sign, logarithm = pivots.sgn().prod(-1), pivots.abs().log().sum(-1)
        if (grown := ~(logarithm < torch.inf)).any():
            sign[grown], logarithm[grown] = _careful_slogdet(A[lost][grown])
        determinant[lost] = narrowed(sign * logarithm.exp(), A)
    return determinant, no_failures(A)


def _singular_adjugate(A: Tensor) -> Tensor:
    """det(U) det(Vh) V adj(S) U^H."""
    U, S, Vh = torch.linalg.svd(A)
    own = torch.eye(S.shape[-1], dtype=torch.bool, device=A.device)
    others = torch.where(own, 0, S.log().unsqueeze(-1)).sum(-2, keepdim=True).exp()
    adjugate: Tensor = per_matrix(torch.linalg.det(U) * torch.linalg.det(Vh), 2) * (Vh.mH * others @ U.mH)
    return adjugate


def large_adjugate(A: Tensor) -> Tensors:
    """det(A) A^-1, with more care where that is out of range, and by the SVD where A is singular."""
    determinant = torch.linalg.det(A)
    adjugate = substituting(torch.linalg.inv_ex, A)[0] * per_matrix(determinant, 2)
    lost = ~adjugate.isfinite().flatten(-2).all(-1) | _out_of_range(determinant)
    if lost.any():
        chosen = widened(A[lost]) if can_widen(A) else A[lost]
        sign, logarithm = _careful_slogdet(chosen) if can_widen(A) else torch.linalg.slogdet(chosen)
        inverse, root = torch.linalg.inv_ex(chosen).inverse, per_matrix((logarithm / 2).exp(), 2)
        redone = inverse * root * (root * per_matrix(sign, 2))
        singular = ~inverse.isfinite().flatten(-2).all(-1) | (sign == 0)
        redone[singular] = _singular_adjugate(chosen[singular])
        adjugate[lost] = narrowed(redone, A)
    return adjugate, no_failures(A)
