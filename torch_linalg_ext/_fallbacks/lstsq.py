"""lstsq for the shapes that go to ATen, by the method of csrc/algorithms/least_squares.h.

ATen's own lstsq will not do: its default driver finds another rank from one call to the next, and on a GPU
it takes the rank to be full.
"""

import torch
from torch import Tensor

from .._dispatch.kernel import Tensors
from .._dispatch.shapes import broadcast_shapes, per_matrix
from .._formulas.algebra import exact_product
from .handover import no_failures, one_by_one_on_failure


def _is_well_conditioned(R: Tensor, rcond: Tensor) -> Tensor:
    """Whether rcond |R| |R^-1| is well below 1 in the Frobenius norm, which bounds the 2-norm."""
    size = R.abs()
    largest = size.amax((-2, -1), keepdim=True)
    level = torch.linalg.matrix_norm(size / largest, keepdim=True) * per_matrix(rcond, 2) * largest
    identity = torch.eye(R.shape[-1], dtype=R.dtype, device=R.device)
    inverse = torch.linalg.solve_triangular(R, identity * level, upper=True)
    return torch.linalg.matrix_norm(inverse).square() < 0.5


def _divide(R: Tensor, C: Tensor, rcond: Tensor, adjoint: bool) -> Tensors:
    """R^+ C, or with R^H for R; then R's rank and `info`."""
    n, info = R.shape[-1], no_failures(R)
    X = torch.linalg.solve_triangular(R.mH if adjoint else R, C, upper=not adjoint)
    rank = torch.full_like(info, n)
    doubtful = ~_is_well_conditioned(R, rcond)
    if not doubtful.any():
        return X, rank, info
    U, S, Vh, info[doubtful] = one_by_one_on_failure(torch.linalg.svd, R[doubtful])
    count = (S > rcond.expand(rank.shape)[doubtful].unsqueeze(-1) * S[:, :1]).sum(-1, dtype=torch.int32)
    has_zero = (R.diagonal(0, -2, -1) == 0).any(-1)[doubtful]  # where the SVD may leave noise
    rank[doubtful] = count = torch.minimum(count, n - has_zero.int())
    inverse = torch.where(torch.arange(n, device=R.device) < count.unsqueeze(-1), 1 / S, 0).unsqueeze(-1)
    left, right = (U, Vh) if adjoint else (Vh.mH, U.mH)
    shortest = exact_product(left, inverse * exact_product(right, C[doubtful]))
    X[doubtful] = torch.where(per_matrix(count < n, 2), shortest, X[doubtful])
    return X, rank, info


def large_lstsq(A: Tensor, B: Tensor, rcond: Tensor, by_rows: bool) -> Tensors:
    """The solution, the rank and `info`, for a finite A."""
    (m, n), k = A.shape[-2:], B.shape[-1]
    batch = broadcast_shapes(A.shape[:-2], B.shape[:-2], rcond.shape)
    if m == 0 or n == 0:
        zeros = A.new_zeros(batch, dtype=torch.int32)
        return A.new_zeros(*batch, n, k), zeros, zeros.clone()
    by_rows = m < n or (m == n and by_rows)
    packed, tau = torch.geqrf(A.mH if by_rows else A)
    packed, tau = packed.expand(*batch, -1, -1), tau.expand(*batch, -1)
    R, B = packed[..., : min(m, n), :].triu(), B.expand(*batch, m, k)
    if not by_rows:
        X, rank, info = _divide(R, torch.ormqr(packed, tau, B, transpose=True)[..., :n, :], rcond, False)
        return X, rank, info
    Y, rank, info = _divide(R, B, rcond, True)
    return torch.ormqr(packed, tau, torch.nn.functional.pad(Y, (0, 0, 0, n - m))), rank, info
