"""lstsq for the shapes that go to ATen, by the methods of our kernels.

ATen's own lstsq will not do: its default driver finds another rank from one call to the next, and on a GPU
it takes the rank to be full.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .._dispatch.kernel import Tensors
from .._dispatch.shapes import broadcast_shapes, per_matrix
from .basic_columns import by_basic_columns, dependent_ulps
from .grading import can_widen
from .handover import no_failures, one_by_one_on_failure
from .precision import exact_product, exact_quotient, widened

_MOST_MIXING, _CENTRING_ULPS = 4096, 32  # as in csrc/kernels/lstsq_in_any_units.h


def _is_well_conditioned(R: Tensor, rcond: Tensor) -> Tensor:
    """Whether rcond |R| |R^-1| is well below 1 in the Frobenius norm, which bounds the 2-norm."""
    size = R.abs()
    largest = size.amax((-2, -1), keepdim=True)
    level = torch.linalg.matrix_norm(size / largest, keepdim=True) * per_matrix(rcond, 2) * largest
    identity = torch.eye(R.shape[-1], dtype=R.dtype, device=R.device)
    inverse = exact_quotient(R, identity * level, upper=True)
    return torch.linalg.matrix_norm(inverse).square() < 0.5


def _divide(R: Tensor, C: Tensor, rcond: Tensor, adjoint: bool) -> Tensors:
    """R^+ C, or with R^H for R; then R's rank and `info`."""
    n, info = R.shape[-1], no_failures(R)
    X = exact_quotient(R.mH if adjoint else R, C, upper=not adjoint)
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


def _has_full_rank(R: Tensor, rows: int, is_mixed: bool) -> Tensor:
    """The test of csrc/kernels/lstsq_in_any_units.h."""
    inverse = exact_quotient(R.mT, R.abs().sum(-2).diag_embed().to(R.dtype), upper=False)
    limit = 1 / (2 * (rows + dependent_ulps(R.shape[-1])) * torch.finfo(R.dtype).eps)
    return torch.linalg.matrix_norm(inverse) < (min(limit, _MOST_MIXING) if is_mixed else limit)


def _by_qr(A: Tensor, B: Tensor, by_rows: bool, divide: Callable[[Tensor, Tensor, bool], Tensors]) -> Tensors:
    """The solution, and then the rest of what divide(R, C, adjoint) returns. B has the whole batch."""
    (m, n), batch = A.shape[-2:], B.shape[:-2]
    if m == 0 or n == 0:
        return A.new_zeros(*batch, n, B.shape[-1]), no_failures(B), no_failures(B)
    by_rows = m < n or (m == n and by_rows)
    packed, tau = torch.geqrf(A.mH if by_rows else A)
    packed, tau = packed.expand(*batch, -1, -1), tau.expand(*batch, -1)
    R = packed[..., : min(m, n), :].triu()
    if not by_rows:
        return divide(R, torch.ormqr(packed, tau, B, transpose=True)[..., :n, :], False)
    Y, *rest = divide(R, B, True)
    return torch.ormqr(packed, tau, torch.nn.functional.pad(Y, (0, 0, 0, n - m))), *rest


def large_lstsq(A: Tensor, B: Tensor, rcond: Tensor, by_rows: bool) -> Tensors:
    """The solution, the rank and `info`, for a finite A."""
    B = B.expand(*broadcast_shapes(A.shape[:-2], B.shape[:-2], rcond.shape), -1, -1)
    return _by_qr(A, B, by_rows, lambda R, C, adjoint: _divide(R, C, rcond, adjoint))


def of_residues(A: Tensor, B: Tensor, X: Tensor) -> Tensor:
    """The coefficients of what centring leaves of a constant column, which the kernel clears."""
    (m, n), ulp, first = A.shape[-2:], torch.finfo(A.dtype).eps, A.narrow(-2, 0, min(A.shape[-2], 1))
    if min(m, n) < 2:
        return torch.zeros_like(X, dtype=torch.bool)
    largest = A.abs().amax((-2, -1), keepdim=True)
    lengths = (A / largest).abs().square().sum(-2 if m >= n else -1, keepdim=True)
    limit = largest * (lengths.amax((-2, -1), keepdim=True) / m).sqrt() * (max(m, n) * ulp)
    is_residue = (first.abs() < limit) & (first != 0) & (A == first).all(-2, keepdim=True)
    rounding = B.abs().amax(-2, keepdim=True) * (_CENTRING_ULPS * ulp)
    is_centred = B.mean(-2, keepdim=True).abs() <= rounding
    return is_residue.mT & is_centred & ((first.mT * X).abs() < rounding)


def large_lstsq_in_any_units(A: Tensor, B: Tensor, by_rows: bool) -> Tensors:
    """The same with no cut-off."""
    batch, M = broadcast_shapes(A.shape[:-2], B.shape[:-2]), A.mH if by_rows else A
    B, (m, n) = B.expand(*batch, -1, -1), M.shape[-2:]

    def divide(R: Tensor, C: Tensor, adjoint: bool) -> Tensors:
        X = exact_quotient(R.mH if adjoint else R, C, upper=not adjoint)
        return X, _has_full_rank(R, max(m, n), m < n).int() * min(m, n), no_failures(R)

    X, rank, info = _by_qr(A, B, by_rows, divide)
    if (doubtful := rank < min(m, n)).any():
        # Devices with no double precision leave this to the CPU.
        M, C = (
            widened(x[doubtful] if can_widen(A) else x[doubtful].cpu()) for x in (M.expand(*batch, m, n), B)
        )
        shortest, count = by_basic_columns(M, C, by_rows, torch.finfo(A.dtype).eps)
        X[doubtful], rank[doubtful] = shortest.to(X.dtype).to(X.device), count.to(rank)
    return X if by_rows else X.masked_fill(of_residues(A, B, X), 0), rank, info
