"""Least squares with too many rows for a kernel. Reflectors, whose sums become loops, reduce it to a triangle
(Golub and Van Loan, "Matrix Computations", section 5.3.3), and the kernel then decides the rank."""

from typing import Any

import torch
from torch import Tensor

from ..._fallbacks.lstsq import of_residues
from ..limits import MOST_KERNEL_ENTRIES

_SOLVERS = "_linalg_lstsq", "_linalg_lstsq_truncated", "_linalg_lstsq_in_any_units", "_linalg_lstsq_routed"
_Reflector = tuple[Tensor, Tensor]  # v and w, for I - w v v^H


def is_long_system(name: str, args: Any) -> bool:
    if name not in (*_SOLVERS, "_linalg_right_factors"):
        return False
    m, n = args[0].shape[-2:]
    # A reflector must not mix entries whose units may differ, as `by_rows` says.
    keeps_units = name != "_linalg_lstsq_in_any_units" or args[-3] == (m < n)
    return bool(keeps_units and m * n > MOST_KERNEL_ENTRIES >= min(m, n) ** 2)


def _reflector(x: Tensor, k: int) -> _Reflector:
    """Of a column, to zeros below row k."""
    rows = torch.arange(x.shape[-2]).unsqueeze(-1)
    x = torch.where(rows >= k, x, 0)
    largest = x.abs().amax(-2, keepdim=True)
    x = x / torch.where(largest == 0, 1, largest)
    pivot, length = x[..., k : k + 1, :], (x * x.conj()).real.sum(-2, keepdim=True).sqrt()
    v = torch.where(rows == k, pivot + torch.where(pivot == 0, 1, pivot.sgn()) * length, x)
    return v, torch.where(largest == 0, 0, 1 / (length * (length + pivot.abs())))


def _reflected(reflector: _Reflector, X: Tensor) -> Tensor:
    v, w = reflector
    return X - v * (w * (v.conj() * X).sum(-2, keepdim=True))


def _qr(A: Tensor) -> tuple[list[_Reflector], Tensor]:
    reflectors, rows = [], []
    for k in range(A.shape[-1]):
        reflectors.append(_reflector(A[..., :1], k))
        A = _reflected(reflectors[-1], A)
        rows.append(torch.cat([A.new_zeros(*A.shape[:-2], k), A[..., k, :]], -1))
        A = A[..., 1:]
    return reflectors, torch.stack(rows, -2)


def long_system(op: Any, A: Tensor, *others: Any) -> Any:
    if not others:  # the triangle has the same right factors
        return op(_qr(A.to(torch.promote_types(A.dtype, torch.float64)))[1].to(A.dtype))
    X, *rest = _long_lstsq(op, A, *others)
    if op is torch.ops.torch_linalg_ext._linalg_lstsq_in_any_units.default and not others[1]:
        X = torch.where(of_residues(A, others[0], X), 0, X)
    return X, *rest


def _long_lstsq(op: Any, A: Tensor, B: Tensor, *others: Any) -> Any:
    (m, n), (*rcond, _, caller, mode), dtype = A.shape[-2:], others, A.dtype
    if op is torch.ops.torch_linalg_ext._linalg_lstsq_routed.default:  # whose cut-off counts the rows
        op = torch.ops.torch_linalg_ext._linalg_lstsq.default
        rcond = [torch.full((), max(m, n) * torch.finfo(dtype).eps, dtype=dtype.to_real())]
    wide = torch.promote_types(dtype, torch.float64)
    reflectors, R = _qr((A if m > n else A.mH).to(wide))
    if m > n:
        B = B.to(wide)
        for reflector in reflectors:
            B = _reflected(reflector, B)
        return op(R.to(dtype), B[..., :n, :].to(dtype), *rcond, False, caller, mode)
    Y, rank, info = op(R.mH.to(dtype), B, *rcond, True, caller, mode)
    X = torch.eye(n, m, dtype=wide) @ Y.to(wide)
    for reflector in reversed(reflectors):
        X = _reflected(reflector, X)
    return X.to(dtype), rank, info
