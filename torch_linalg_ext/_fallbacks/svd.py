"""svd for the shapes that go to ATen, with our signs, and with the small values of graded matrices."""

import torch
from torch import Tensor

from .._dispatch.kernel import Tensors
from .graded_svd import graded_svd, graded_svdvals
from .grading import Routine, can_widen, has_graded_rows_or_columns, with_care_for
from .handover import one_by_one_on_failure
from .signs import orient


def _solved(careful: Routine, usual: Routine, A: Tensor) -> Tensors:
    if not can_widen(A):
        return one_by_one_on_failure(usual, A)
    return one_by_one_on_failure(lambda A: with_care_for(has_graded_rows_or_columns(A), careful, usual, A), A)


def large_svd(A: Tensor, full: bool, driver: str | None) -> Tensors:
    U, S, Vh, info = _solved(
        lambda X: graded_svd(X, full, A.dtype), lambda X: torch.linalg.svd(X, full, driver=driver), A
    )
    k = S.shape[-1]
    conjugate_V, factors = orient(Vh.mT)
    U[..., :k] *= factors[..., :k].conj()
    if U.shape[-1] > k:
        U[..., k:] = orient(U[..., k:])[0]
    return U, S, conjugate_V.mT, info


def large_svdvals(A: Tensor, driver: str | None) -> Tensors:
    return _solved(
        lambda X: (graded_svdvals(X, A.dtype),), lambda X: (torch.linalg.svdvals(X, driver=driver),), A
    )
