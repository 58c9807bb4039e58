"""The SVD of large matrices whose rows or columns differ widely in scale, with its small values."""

import torch
from torch import Tensor

from .._dispatch.kernel import Tensors
from .basic_columns import pivoted_qr
from .grading import RESOLVED, WIDEST_TURN

_STEPS = 3  # each takes at least 10 digits of the known vectors out of the others
_RESOLVED_FOR_SINGLE = 1e-9


def _orthonormal(X: Tensor, columns: int) -> Tensor:
    """Nearly orthonormal columns made exactly so, the later ones giving way, and completed to so many."""
    Q, R = torch.linalg.qr(X, "complete" if columns > X.shape[1] else "reduced")
    signs = R.diagonal().sgn()
    Q[:, : len(signs)] *= signs.masked_fill(signs == 0, 1)
    result: Tensor = Q
    return result


def _level_by_level(A: Tensor) -> Tensors:
    """U, S and V of a square matrix with graded columns. The values that LAPACK cannot resolve are found
    again, from what A makes of their right vectors: products keep the grading that a reduction destroys."""
    small = torch.eye(len(A), dtype=A.dtype, device=A.device)
    left, values, right, rest = A[:, :0], A.real[0, :0], small[:, :0], A
    while rest.any():
        U, S, Wh = torch.linalg.svd(rest, full_matrices=False)
        count = int((S >= RESOLVED * S[0]).logical_and(S > 0).sum())
        found, small = (small @ Wh.mH).tensor_split([count], 1)
        left, right = torch.cat([left, U[:, :count]], 1), torch.cat([right, found], 1)
        values = torch.cat([values, S[:count]])
        if not (left.mH @ (A @ small) / values[:, None]).abs().lt(WIDEST_TURN**0.5).all():
            break
        for _ in range(_STEPS):
            small = small - right @ (left.mH @ (A @ small) / values[:, None])
        rest = A @ small
        for _ in range(_STEPS):
            rest = rest - left @ (left.mH @ rest)
    S, order = torch.nn.functional.pad(values, (0, small.shape[1])).sort(descending=True, stable=True)
    V = _orthonormal(torch.cat([right, small], 1).flip(1), len(A)).flip(1)
    return _orthonormal(left, len(A))[:, order], S, V[:, order]


def _preconditioned(A: Tensor, full: bool) -> Tensors:
    """Of one matrix. Pivoted QR moves any grading to the columns of R^H (Drmac and Veselic, "New fast and
    accurate Jacobi SVD algorithm I", 2008)."""
    if A.shape[0] < A.shape[1]:
        U, S, Vh = _preconditioned(A.mT, full)
        return Vh.mT, S, U.mT
    Q, R, units, _, columns, _ = (x[0] for x in pivoted_qr(A.unsqueeze(0)))
    V, S, U = _level_by_level((R * units).mH)
    return _orthonormal(Q @ U, len(A)) if full else Q @ U, S, V[columns.argsort()].mH


def _improved(A: Tensor, full: bool) -> Tensors | None:
    """None if the result is no decomposition of A. A sparse singular matrix leaves noise at every level
    down to underflow, and that has no vectors to go by."""
    try:
        U, S, Vh = _preconditioned(A, full)
    except torch.linalg.LinAlgError:
        return None
    residual = (U[:, : len(S)] * S @ Vh[: len(S)] - A).abs().max()
    return (U, S, Vh) if residual <= 8 * max(A.shape) * torch.finfo(A.dtype).eps * S[0] else None


def _unresolved(S: Tensor, dtype: torch.dtype, rtol: float = 0) -> list[int]:
    resolved = _RESOLVED_FOR_SINGLE if dtype.to_real() == torch.float32 else RESOLVED
    return (S[:, -1] < resolved * S[:, 0]).nonzero().flatten().tolist() if rtol < resolved else []


def graded_svd(A: Tensor, full: bool, dtype: torch.dtype, rtol: float = 0) -> Tensors:
    """Of a batch in double precision, for results in `dtype`. No value below `rtol` is wanted."""
    U, S, Vh = torch.linalg.svd(A, full)
    for i in _unresolved(S, dtype, rtol):
        if better := _improved(A[i], full):
            U[i], S[i], Vh[i] = better
    return U, S, Vh


def graded_svdvals(A: Tensor, dtype: torch.dtype) -> Tensor:
    S: Tensor = torch.linalg.svdvals(A)
    for i in _unresolved(S, dtype):
        if better := _improved(A[i], False):
            S[i] = better[1]
    return S
