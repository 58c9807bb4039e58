"""Whole powers of a square matrix."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch import routes
from .._dispatch.checks import as_number, check_square
from .._dispatch.dtypes import MATRIX_DTYPES
from .._dispatch.failure import MASKED, Policy
from .._dispatch.kernel import Tensors
from .._dispatch.operator import Run, fallible_operator
from .._dispatch.primitive import on_batches
from .._dispatch.results import Out, Outs, deliver, deliver_as, result_type
from .._fallbacks.handover import no_failures
from .._formulas.algebra import MATMUL, eye
from .._formulas.masking import CHECK_FINITE, unless_failed
from .solve import INV


def _by_squaring(run: Run, n: int, A: Tensor) -> Any:
    """A^n for n > 0, from the binary digits of n (Higham, Functions of Matrices, algorithm 4.1)."""
    result = None
    while True:
        if n % 2:
            result = A if result is None else run(MATMUL, result, A)[0]
        n //= 2
        if n == 0:
            return result
        (A,) = run(MATMUL, A, A)


def _identity(A: Tensor) -> Tensor:
    """A constant, but part of the autograd graph."""
    return torch.where(A.new_ones((), dtype=torch.bool), eye(A, A.shape[-1]), A).contiguous()


def _power(run: Run, op: str, policy: Policy, A: Tensor, n: int) -> Tensors:
    if A.dtype not in MATRIX_DTYPES or A.layout is not torch.strided:  # integers, say
        return torch.linalg.matrix_power(A, n), no_failures(A)
    check_square(op, A)
    if n < 0:
        inverse, info = run(INV, A, *policy)
        return unless_failed(policy, info, functools.partial(_by_squaring, run, -n), inverse), info
    if n == 0:
        return on_batches(_identity, (2,), A), no_failures(A)
    if policy[1] != MASKED:
        return A.clone() if n == 1 else _by_squaring(run, n, A), None
    (info,) = run(CHECK_FINITE, A.detach(), *policy)
    return unless_failed(policy, info, functools.partial(_by_squaring, run, n), A), info


_matrix_power, _matrix_power_ex = fallible_operator(
    "linalg_matrix_power(Tensor self, int n) -> Tensor result", _power
)


@result_type()
class MatrixPowerEx(NamedTuple):
    result: Tensor
    info: Tensor


def matrix_power(input: Tensor, n: int, *, out: Out = None) -> Tensor:
    """A^n for a whole number n. If n is negative, a singular matrix raises `LinAlgError`."""
    return deliver("linalg.matrix_power", _matrix_power(input, as_number(n)), out)


def matrix_power_ex(input: Tensor, n: int, *, check_errors: bool = False, out: Outs = None) -> MatrixPowerEx:
    """`matrix_power` that returns `(result, info)` instead of raising."""
    results = _matrix_power_ex(input, as_number(n), check_errors)
    return deliver_as(MatrixPowerEx, "linalg.matrix_power_ex", results, out)


routes.composed(_matrix_power)
routes.column_major(
    _matrix_power, routes.alias("matrix_power")(_matrix_power.body), when=lambda A, n: n == -1
)
