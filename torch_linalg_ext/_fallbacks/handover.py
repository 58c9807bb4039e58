"""Gives ATen's results, for the shapes that we hand to it, the failures that our kernels report."""

import cmath
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._dispatch.failure import INFO_NON_FINITE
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
    if not cmath.isfinite(A.sum().item()):
        A = read(A) if read else A
        finite = A.isfinite().flatten(-2).all(-1)
        A = torch.where(per_matrix(finite, 2), A, torch.eye(*A.shape[-2:], dtype=A.dtype, device=A.device))
    *outputs, info = function(A)
    if finite is not None:
        info = torch.where(finite, info, INFO_NON_FINITE).int()
    if finite is not None or info.any():
        failed = info != 0
        outputs = [torch.where(per_matrix(failed, y.ndim - info.ndim), nan_of(y), y) for y in outputs]
    return *outputs, info


def nan_of(like: Tensor) -> complex | float:
    return complex(torch.nan, torch.nan) if like.is_complex() else torch.nan


def no_failures(A: Tensor) -> Tensor:
    return A.new_zeros(A.shape[:-2], dtype=torch.int32)


def large_lu_factor(A: Tensor) -> Tensors:
    """The factors, the pivots and `info`. A failed matrix's factors mean nothing."""
    LU, pivots, info = torch.linalg.lu_factor_ex(A)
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
