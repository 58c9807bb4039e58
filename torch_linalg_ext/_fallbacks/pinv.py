"""pinv for the shapes that go to ATen, with the small values of graded matrices."""

import torch
from torch import Tensor

from .._dispatch.kernel import Tensors
from .graded_svd import graded_svd
from .grading import can_widen, has_graded_rows_or_columns
from .handover import mirrored, one_by_one_on_failure
from .precision import multiplying, narrowed, widened


def _graded_pinv(A: Tensor, atol: Tensor, rtol: Tensor) -> Tensor:
    U, S, Vh = graded_svd(widened(A), False, A.dtype, float(rtol.min()))
    cut_off = torch.maximum(atol, rtol * S[:, 0]).clamp(min=0).unsqueeze(-1)
    return narrowed(Vh.mH * torch.where(S > cut_off, 1 / S, 0).unsqueeze(-2) @ U.mH, A)


def large_pinv(A: Tensor, atol: Tensor, rtol: Tensor, hermitian: bool) -> Tensors:
    def usual(A: Tensor, atol: Tensor, rtol: Tensor) -> Tensor:
        X: Tensor = multiplying(torch.linalg.pinv, A, atol=atol, rtol=rtol, hermitian=hermitian)
        return X

    def pinv(A: Tensor, *tolerances: Tensor) -> Tensors:
        whole = mirrored(A) if hermitian else A
        if not can_widen(A) or not (graded := has_graded_rows_or_columns(whole)).any():
            return (usual(A, *tolerances),)
        X, operands = A.new_empty(A.mT.shape), (whole, *(x.expand(graded.shape) for x in tolerances))
        X[graded], X[~graded] = (
            _graded_pinv(*(x[graded] for x in operands)),
            usual(*(x[~graded] for x in operands)),
        )
        return (X,)

    return one_by_one_on_failure(pinv, A, atol, rtol)
