"""Triangular factors of one item's matrices, whose columns may be dependent."""

import torch
from torch import Tensor

from .._ops.qr import qr
from .._ops.triangular import solve_triangular

_MOST_FOR_KERNEL = 81  # entries that a GPU's thread hands to a kernel


def reciprocal(x: Tensor) -> Tensor:
    """Of numbers that are not negative; zero for those that are too small to have one."""
    return torch.where(x < torch.finfo(x.dtype).tiny, 0, 1 / x)


def norm(x: Tensor) -> Tensor:
    """The length of a vector, whose squares may be out of range."""
    size = x.abs().sum()
    x = x * reciprocal(size)
    return size * (x @ x).sqrt()


def gram_schmidt(columns: Tensor, negligible: Tensor | None = None) -> Tensor:
    """The rows of R, but the last, of the matrix whose columns are the rows of `columns`.

    Modified Gram-Schmidt on [A b] solves a least squares problem as stably as Householder's method (Bjorck,
    Numerical Methods for Least Squares Problems, section 2.4.3), and takes columns of any length. A column of
    which at most `negligible` is left depends on the earlier ones, and gets a row of zeros.
    """
    rows = []
    for k in range(len(columns) - 1):
        dots = columns @ columns[0]
        length = dots[0].sqrt()
        inverse = torch.where(length <= (0 if negligible is None else negligible[k]), 0, 1 / length)
        row = dots * inverse
        columns = columns[1:] - (row[1:, None] * inverse) * columns[0]
        rows.append(torch.constant_pad_nd(row, (k, 0)))
    return torch.stack(rows)


def triangle(columns: Tensor) -> Tensor:
    """`gram_schmidt` for independent columns, up to the rows' signs."""
    if columns.numel() > _MOST_FOR_KERNEL:
        return gram_schmidt(columns)
    return qr(columns.mT, mode="r").R[: len(columns) - 1]


def completed(R: Tensor) -> Tensor:
    """With a 1 on the diagonal of each row of zeros."""
    return R + torch.diag_embed(R.diagonal() == 0)


def back_substituted(R: Tensor, c: Tensor) -> Tensor:
    return solve_triangular(R, c[:, None], upper=True)[:, 0]


def inverted(R: Tensor) -> Tensor:
    return solve_triangular(R, torch.eye(len(R), dtype=R.dtype, device=R.device), upper=True)
