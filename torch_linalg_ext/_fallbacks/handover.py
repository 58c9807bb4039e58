"""Gives ATen's results, for the shapes that we hand to it, the failures that our kernels report."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._dispatch.failure import INFO_NON_FINITE
from .._dispatch.inspection import is_finite, is_free_to_read
from .._dispatch.kernel import Tensors
from .._dispatch.shapes import per_matrix


def lower_hermitian(A: Tensor) -> Tensor:
    """The part of A that an op on Hermitian matrices reads."""
    return A.tril(-1) + A.diagonal(0, -2, -1).real.diag_embed()


def mirrored(A: Tensor) -> Tensor:
    """The Hermitian matrix that this part stands for."""
    return lower_hermitian(A) + A.tril(-1).mH


def by_aten(
    function: Callable[[Tensor], Tensors], A: Tensor, read: Callable[[Tensor], Tensor] | None = None
) -> Tensors:
    """function(A), which returns its outputs and then LAPACK's `info`, with failure per matrix.

    ATen never sees a non-finite matrix: some of its routines crash on one, and others hide it.
    `read` extracts the part of A that counts.
    """
    finite = None
    if not is_finite(A):
        A = read(A) if read else A
        finite = A.isfinite().flatten(-2).all(-1)
        A = torch.where(per_matrix(finite, 2), A, torch.eye(*A.shape[-2:], dtype=A.dtype, device=A.device))
    *outputs, info = function(A)
    if finite is not None:
        info = torch.where(finite, info, INFO_NON_FINITE).int()
    if finite is not None or has_any(info):
        failed = info != 0
        outputs = [torch.where(per_matrix(failed, y.ndim - info.ndim), nan_of(y), y) for y in outputs]
    return *outputs, info


def has_any(flags: Tensor) -> bool:
    """`flags.any()`, which for one flag takes several times as long."""
    return bool(flags if flags.ndim == 0 else flags.any())


def nan_of(like: Tensor) -> complex | float:
    return complex(torch.nan, torch.nan) if like.is_complex() else torch.nan


def small_diagonal(A: Tensor) -> list[float] | None:
    """The moduli on the diagonal of one matrix that is free to read. Python is quicker on those than ATen."""
    return list(map(abs, A.diagonal().tolist())) if A.ndim == 2 and is_free_to_read(A) else None


def zero_on_diagonal(A: Tensor) -> Tensor:
    """Of each matrix."""
    if (entries := small_diagonal(A)) is not None:
        return torch.scalar_tensor(0 in entries, dtype=torch.bool, device=A.device)
    return (A.diagonal(0, -2, -1) == 0).any(-1)


def no_failures(A: Tensor) -> Tensor:
    return A.new_zeros(A.shape[:-2], dtype=torch.int32)


def large_lu_factor(A: Tensor) -> Tensors:
    """The factors, the pivots and `info`. A failed matrix's factors mean nothing."""
    LU, pivots, info = torch.linalg.lu_factor_ex(A)
    if is_free_to_read(A) and is_finite(A):
        return LU, pivots, info
    return LU, pivots, torch.where(A.isfinite().flatten(-2).all(-1), info, INFO_NON_FINITE).int()


def one_by_one_on_failure(function: Callable[..., Tensors], A: Tensor, *per_matrix_args: Tensor) -> Tensors:
    """The outputs of an iterative routine, which raises for the whole batch, and then `info`."""
    info = no_failures(A)
    try:
        return *function(A, *per_matrix_args), info
    except torch.linalg.LinAlgError:
        A = A.clone(memory_format=torch.contiguous_format)
    args: list[Any] = [x.expand(info.shape).flatten() for x in per_matrix_args]
    for position, matrix in enumerate(A.view(-1, *A.shape[-2:])):
        try:
            function(matrix, *(x[position] for x in args))
        except torch.linalg.LinAlgError:
            matrix.zero_()
            info.view(-1)[position] = 1
    return *function(A, *per_matrix_args), info
