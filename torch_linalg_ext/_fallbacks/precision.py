"""Keeps `torch.set_float32_matmul_precision` from costing ATen's routines their digits.

That setting is the whole process's, so it is not ours to suspend. Double precision is beyond its reach.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_SINGLE = (torch.float32, torch.complex64)


def widened(A: Tensor) -> Tensor:
    return A.to(torch.complex128 if A.is_complex() else torch.float64)


def narrowed(y: Tensor, like: Tensor) -> Tensor:
    """An output in the precision of `like`."""
    if y.is_complex():
        return y.to(like.dtype.to_complex())
    return y.to(like.dtype.to_real()) if y.is_floating_point() else y


def has_lossy_products(A: Tensor) -> bool:
    backend = torch.backends.cuda if A.is_cuda else torch.backends.mkldnn
    is_reached = A.dtype in _SINGLE and (A.is_cuda or A.is_cpu)
    return is_reached and backend.matmul.fp32_precision in ("tf32", "bf16")


def _has_lossy_solves(A: Tensor) -> bool:
    """On a GPU the setting is a mode of the cuBLAS handle, which ATen's triangular solves use too."""
    return A.is_cuda and has_lossy_products(A)


def _in_double(routine: Callable[..., Any], *operands: Tensor, **options: Any) -> Any:
    result = routine(*(widened(x) if x.dtype in _SINGLE else x for x in operands), **options)
    if isinstance(result, Tensor):
        return narrowed(result, operands[0])
    return tuple(narrowed(y, operands[0]) for y in result)


def multiplying(routine: Callable[..., Any], *operands: Tensor, **options: Any) -> Any:
    """Calls a routine that multiplies matrices inside."""
    if has_lossy_products(operands[0]):
        return _in_double(routine, *operands, **options)
    return routine(*operands, **options)


def substituting(routine: Callable[..., Any], *operands: Tensor, **options: Any) -> Any:
    """Calls a routine that solves triangular systems inside."""
    if _has_lossy_solves(operands[0]):
        return _in_double(routine, *operands, **options)
    return routine(*operands, **options)


def exact_product(A: Tensor, B: Tensor) -> Tensor:
    product: Tensor = multiplying(operator.matmul, A, B)
    return product


def exact_quotient(T: Tensor, B: Tensor, **options: bool) -> Tensor:
    """`torch.linalg.solve_triangular`."""
    quotient: Tensor = substituting(torch.linalg.solve_triangular, T, B, **options)
    return quotient


def split_product(A: Tensor, X: Tensor) -> tuple[Tensor, Tensor]:
    """A X in double precision, as two terms whose sum has 20 more bits. The leading parts of the rows and
    columns multiply without rounding (Ozaki, Ogita, Oishi and Rump, "Error-free transformations of matrix
    multiplication...", 2012)."""

    def leading(M: Tensor, dim: int) -> Tensor:
        shift = (torch.frexp(M.abs().amax(dim, keepdim=True)).exponent + 33).double().exp2()
        shift = shift * (1.5 + 1.5j if M.is_complex() else 1.5)
        return (M + shift) - shift

    A1, X1 = leading(A, -1), leading(X, -2)
    return A1 @ X1, A1 @ (X - X1) + (A - A1) @ X
