"""det, slogdet and the adjugate for the shapes that go to ATen."""

import torch
from torch import Tensor

from .._dispatch.kernel import Tensors
from .._dispatch.shapes import per_matrix
from .._formulas.algebra import H, eye, mm
from .handover import no_failures


def large_adjugate(A: Tensor) -> Tensors:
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


def large_det(A: Tensor) -> Tensors:
    return torch.linalg.det(A), no_failures(A)


def large_slogdet(A: Tensor) -> Tensors:
    return *torch.linalg.slogdet(A), no_failures(A)
