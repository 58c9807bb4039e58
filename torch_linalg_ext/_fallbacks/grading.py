"""Which of the matrices that go to ATen are graded, by the rules of csrc/algorithms/grading.h."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._dispatch.inspection import is_free_to_read
from .._dispatch.kernel import Tensors
from .handover import has_any, small_diagonal
from .precision import narrowed, widened

Routine = Callable[[Tensor], Tensors]

# LAPACK knows a value to an ulp of the largest. In double precision that is 10 digits of this share.
RESOLVED = 1e-6
# Vectors that need a wider turn than this belong to values that are only noise, as a singular matrix leaves.
WIDEST_TURN = 1e-6


def is_single(A: Tensor) -> bool:
    return A.dtype.to_real() == torch.float32


def can_widen(A: Tensor) -> bool:
    """Whether A has entries, on a device that has double precision."""
    return A.numel() > 0 and (A.is_cpu or A.is_cuda)


def with_care_for(chosen: Tensor, careful: Routine, usual: Routine, A: Tensor) -> Tensors:
    """careful(A), in double precision, for the chosen matrices, and usual(A) for the others."""
    if not has_any(chosen):
        return usual(A)
    outputs = []
    for rare, common in zip(careful(widened(A[chosen])), usual(A[~chosen]), strict=True):
        y = common.new_empty(chosen.shape + common.shape[1:])
        y[chosen], y[~chosen] = narrowed(rare, A), common
        outputs.append(y)
    return tuple(outputs)


def _mild_spread(A: Tensor) -> float:
    return 2.0**10 if is_single(A) else 2.0**20


def has_graded_variables(A: Tensor) -> Tensor:
    """Of Hermitian matrices, given by their lower triangles."""
    spread = _mild_spread(A)
    entries = None if A.is_complex() else small_diagonal(A)
    if entries and min(entries) * spread > 2 * max(entries):
        return A.new_zeros((), dtype=torch.bool)
    diagonal = A.diagonal(0, -2, -1).real.abs()
    suspects = diagonal <= diagonal.amax(-1, keepdim=True) / spread
    if not suspects.any():
        return suspects[..., 0]
    below = A.tril(-1).abs()
    rows = torch.maximum(torch.maximum(below.amax(-1), below.amax(-2)), diagonal)
    return (suspects & (rows > 0) & (rows < rows.amax(-1, keepdim=True) / spread**0.5)).any(-1)


def has_graded_rows_or_columns(A: Tensor) -> Tensor:
    sizes = (A if A.shape[-2] >= A.shape[-1] else A.mT).abs()
    rows, columns = sizes.amax(-1), sizes.amax(-2)
    if A.ndim == 2 and is_free_to_read(A):
        lines = rows.tolist() + columns.tolist()
        if min(lines) * _mild_spread(A) > 2 * max(lines):
            return A.new_zeros((), dtype=torch.bool)
    small = columns.amax(-1, keepdim=True) / _mild_spread(A)
    too_few = (rows >= small).sum(-1) < columns.shape[-1]
    return ((columns < small) & (columns > 0)).any(-1) | (too_few & ((rows < small) & (rows > 0)).any(-1))
