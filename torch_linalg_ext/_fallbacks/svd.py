"""svd for the shapes that go to ATen, with our signs."""

import torch
from torch import Tensor

from .._dispatch.kernel import Tensors
from .._formulas import spectrum
from .grading import Routine, can_widen, has_graded_rows_or_columns, is_single, with_care_for
from .handover import one_by_one_on_failure


def _solved(routine: Routine, A: Tensor) -> Tensors:
    """Double precision keeps the small values of a graded single-precision matrix."""
    if not (can_widen(A) and is_single(A)):
        return one_by_one_on_failure(routine, A)
    return one_by_one_on_failure(
        lambda A: with_care_for(has_graded_rows_or_columns(A), routine, routine, A), A
    )


def large_svd(A: Tensor, full: bool, driver: str | None) -> Tensors:
    U, S, Vh, info = _solved(lambda A: torch.linalg.svd(A, full, driver=driver), A)
    k = S.shape[-1]
    conjugate_V, factors = spectrum.orient(Vh.mT)
    U[..., :k] *= factors[..., :k].conj()
    if U.shape[-1] > k:
        U[..., k:] = spectrum.orient(U[..., k:])[0]
    return U, S, conjugate_V.mT, info


def large_svdvals(A: Tensor, driver: str | None) -> Tensors:
    return _solved(lambda A: (torch.linalg.svdvals(A, driver=driver),), A)
