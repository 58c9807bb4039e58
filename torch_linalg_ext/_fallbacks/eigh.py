"""eigh for the shapes that go to ATen, with our signs, and with the small values of graded matrices."""

import torch
from torch import Tensor

from .._dispatch.kernel import Tensors
from .grading import RESOLVED, WIDEST_TURN, Routine, can_widen, has_graded_variables, with_care_for
from .handover import mirrored, one_by_one_on_failure
from .signs import orient


def _sorted(L: Tensor, V: Tensor) -> tuple[Tensor, Tensor]:
    L, order = L.sort(stable=True)
    return L, V[:, order]


def _level_by_level(A: Tensor) -> tuple[Tensor, Tensor]:
    """eigh of one Hermitian matrix. The values that LAPACK cannot resolve are found again, from A's
    projection on their vectors: the products keep the grading that a reduction destroys."""
    L, V = torch.linalg.eigh(A)
    known = ~(L.abs() < RESOLVED * L.abs().max())
    while not known.all():
        large, small = V[:, known], V[:, ~known]
        for _ in range(2):  # Each tiny rotation takes 16 digits of the large vectors out of the small ones.
            angles = large.mH @ (A @ small) / L[known, None]
            if not angles.abs().max() < WIDEST_TURN:
                return _sorted(L, V)
            large, small = large + small @ angles.mH, small - large @ angles
        values, W = torch.linalg.eigh(small.mH @ (A @ small))
        L, V = torch.cat([L[known], values]), torch.cat([large, small @ W], -1)
        known = torch.cat([known[known], ~(values.abs() < RESOLVED * values.abs().max())])
    return _sorted(L, V)


def _graded_eigh(A: Tensor) -> Tensors:
    L, V = zip(*map(_level_by_level, mirrored(A)), strict=True)
    return torch.stack(L), torch.stack(V)


def _solved(careful: Routine, usual: Routine, A: Tensor) -> Tensors:
    if not can_widen(A):
        return one_by_one_on_failure(usual, A)
    return one_by_one_on_failure(lambda A: with_care_for(has_graded_variables(A), careful, usual, A), A)


def large_eigh(A: Tensor) -> Tensors:
    L, V, info = _solved(_graded_eigh, torch.linalg.eigh, A)
    return L, orient(V)[0], info


def large_eigvalsh(A: Tensor) -> Tensors:
    return _solved(lambda A: _graded_eigh(A)[:1], lambda A: (torch.linalg.eigvalsh(A),), A)
