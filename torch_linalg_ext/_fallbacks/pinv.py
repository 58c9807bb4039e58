"""pinv for the shapes that go to ATen, with the small values of graded matrices."""

import torch
from torch import Tensor

from .._dispatch.kernel import Tensors
from .._formulas.algebra import has_lossy_products
from .grading import RESOLVED, can_widen, has_graded_rows_or_columns, narrowed, widened
from .handover import mirrored, one_by_one_on_failure

_STEPS = 3  # each takes at least 10 digits of the known vectors out of the others


def _level_by_level(A: Tensor, atol: float, rtol: float) -> Tensor:
    """pinv of one matrix. The values that LAPACK cannot resolve are found again, from what A makes of
    their right vectors: the products keep the grading that a reduction destroys."""
    if A.shape[0] < A.shape[1]:
        return _level_by_level(A.mT, atol, rtol).mT
    small = torch.eye(A.shape[1], dtype=A.dtype, device=A.device)
    left, values, right, rest = A[:, :0], A.real[0, :0], small[:, :0], A
    while small.shape[1] > 0:
        U, S, Wh = torch.linalg.svd(rest, full_matrices=False)
        atol = max(atol, rtol * float(torch.cat([values, S])[0]), 0)
        count = int((S > max(atol, RESOLVED * float(S[0]))).sum())
        if count == 0:
            break
        found, small = (small @ Wh.mH).tensor_split([count], 1)
        left, right = torch.cat([left, U[:, :count]], 1), torch.cat([right, found], 1)
        values = torch.cat([values, S[:count]])
        for _ in range(_STEPS):
            small = small - right @ (left.mH @ (A @ small) / values[:, None])
        rest = A @ small
        for _ in range(_STEPS):
            rest = rest - left @ (left.mH @ rest)
    return right / values @ left.mH


def large_pinv(A: Tensor, atol: Tensor, rtol: Tensor, hermitian: bool) -> Tensors:
    def pinv(A: Tensor, atol: Tensor, rtol: Tensor) -> Tensors:
        given = widened(A) if has_lossy_products(A) else A
        X: Tensor = torch.linalg.pinv(given, atol=atol, rtol=rtol, hermitian=hermitian).to(A.dtype)
        ulp = torch.finfo(A.dtype).eps
        if can_widen(A) and (rtol < ulp).any():  # else the cut-off hides what LAPACK cannot resolve
            A = mirrored(A) if hermitian else A
            chosen = (rtol < ulp) & (atol < A.abs().amax((-2, -1)) * ulp) & has_graded_rows_or_columns(A)
            for index in map(tuple, chosen.nonzero().tolist()):
                tolerances = (float(x.expand(chosen.shape)[index]) for x in (atol, rtol))
                X[index] = narrowed(_level_by_level(widened(A[index]), *tolerances), A)
        return (X,)

    return one_by_one_on_failure(pinv, A, atol, rtol)
