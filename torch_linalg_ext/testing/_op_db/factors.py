"""lu_factor, lu and lu_solve, and cholesky_inverse."""

from itertools import product

import numpy as np
import torch
from numpy.random import Generator

from torch_linalg_ext import linalg

from .. import accuracy
from .entry import (
    Case,
    ExtOpInfo,
    Wrong,
    ex_form,
    matrix_errors,
    rectangular_cases,
    square_cases,
    value_error,
)
from .operands import Array, Operand, Shape, adjoint, draw_normal, family, literal, normal, ones, triangular
from .traits import Traits, column


def _draw_pivoting(rng: Generator, shape: Shape, dtype: torch.dtype) -> Array:
    """A dominant diagonal with its rows shuffled, so that no rounding can change the pivots."""
    m, n = shape[-2:]
    A = draw_normal(rng, shape, dtype) / (m + n + 4) + 2 * np.eye(m, n)
    return np.take_along_axis(A, rng.random((*shape[:-1], 1)).argsort(-2), -2)


def _draw_factor(rng: Generator, shape: Shape, dtype: torch.dtype) -> Array:
    """With a real diagonal, as a Cholesky factor has."""
    A = triangular(*shape).draw(rng, shape, dtype)
    return np.where(np.eye(shape[-1], dtype=bool), A.real, A)


_pivoting, _factor = family(_draw_pivoting), family(_draw_factor)


def _pivots(*shape: int) -> Operand:
    """Any rows at all, as LAPACK's solver takes them."""
    return Operand(lambda rng, shape, dtype: 1 + np.floor(rng.random(shape) * shape[-1]), shape, torch.int32)


def _lu_factor(A: Array) -> tuple[Array, Array]:
    LU, pivots = A.copy(), np.zeros((*A.shape[:-2], min(A.shape[-2:])), np.int32)
    for index in np.ndindex(A.shape[:-2]):
        a = LU[index]
        for k in range(pivots.shape[-1]):
            row = k + int(np.argmax(np.abs(a[k:, k].real) + np.abs(a[k:, k].imag)))
            a[[k, row]], pivots[index][k] = a[[row, k]], row + 1
            a[k + 1 :, k] /= a[k, k]
            a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return LU, pivots


def _unpack(LU: Array, pivots: Array) -> tuple[Array, Array, Array]:
    m, k = LU.shape[-2], pivots.shape[-1]
    P = np.broadcast_to(np.eye(m, dtype=LU.dtype), (*pivots.shape[:-1], m, m)).copy()
    for index in np.ndindex(pivots.shape[:-1]):
        for step, row in enumerate((pivots[index] - 1).tolist()):
            P[index][:, [step, row]] = P[index][:, [row, step]]
    return P, np.tril(LU[..., :k], -1) + np.eye(m, k), np.triu(LU[..., :k, :])


def _lu_solve(LU: Array, pivots: Array, B: Array, left: bool = True, adjoint: bool = False) -> Array:
    P, L, U = _unpack(LU, pivots)
    A = (P @ L @ U).conj().mT if adjoint else P @ L @ U
    return np.linalg.solve(A, B) if left else np.linalg.solve(A.mT, B.mT).mT


def _cholesky_inverse(factor: Array, upper: bool = False) -> Array:
    L = adjoint(np.triu(factor)) if upper else np.tril(factor)
    return np.linalg.inv(L @ adjoint(L))


def _product(LU: torch.Tensor, pivots: torch.Tensor) -> torch.Tensor:
    P, L, U = torch.lu_unpack(LU, pivots)
    return P @ L @ U


_LU_FACTOR = ExtOpInfo(
    "linalg.lu_factor",
    traits=Traits(
        "general",
        tall=True,
        wide=True,
        ratio=lambda A, LU, pivots, *_: accuracy.lu_ratio(A, *torch.lu_unpack(LU, pivots)),
    ),
    ref=_lu_factor,
    cases=[*rectangular_cases(_pivoting), Case(_pivoting(3, 3)).small()],
    errors=[*matrix_errors(), value_error(0, "singular")],
    fields=("LU", "pivots"),
)

_CHOLESKY_INVERSE = ExtOpInfo(
    "linalg.cholesky_inverse",
    traits=Traits(
        "triangular", in_torch=torch.cholesky_inverse, ratio=lambda L, X, *_: accuracy.inv_ratio(L @ L.mH, X)
    ),
    raw_name="cholesky_inverse",
    ref=_cholesky_inverse,
    cases=[
        *square_cases(_factor),
        Case(_factor(3, 3), upper=True).small(),
        *(Case(triangular(*shape), upper=True) for shape in [(19, 4, 4), (33, 33)]),
    ],
    errors=[
        *(Wrong(Case(L), r"\bL\b") for L in (ones(3), ones(2, 3), ones(3, 3).to(torch.int64))),
        value_error(0, "singular"),
    ],
)

_SYSTEMS = [
    ((1, 1), (1, 1)),
    ((3, 3), (19, 3, 2)),
    ((2, 1, 5, 5), (3, 5, 2)),
    ((35, 4, 4), (35, 4, 1)),
    ((2, 2), (2, 70)),
    ((32, 32), (32, 3)),
    ((0, 0), (0, 3)),
    ((0, 3, 3), (3, 2)),
    ((2, 3, 3), (2, 3, 0)),
    ((2, 33, 33), (33, 2)),
]

ENTRIES = [
    _LU_FACTOR,
    ex_form(_LU_FACTOR),
    ExtOpInfo(
        "linalg.lu",
        traits=Traits("general", tall=True, wide=True, ratio=accuracy.lu_ratio),
        ref=lambda A: _unpack(*_lu_factor(A)),
        cases=rectangular_cases(_pivoting),
        errors=matrix_errors(),
        fields=("P", "L", "U"),
        gradcheck_wrapper=lambda op, A: op(A)[1:],
    ),
    ExtOpInfo(
        "linalg.lu_solve",
        traits=Traits(
            "general",
            lambda A: (*linalg.lu_factor_ex(A)[:2], column(A)),
            ratio=lambda LU, pivots, B, X: accuracy.solve_ratio(_product(LU, pivots), B, X),
        ),
        ref=_lu_solve,
        cases=[
            Case(triangular(2, 3, 3), _pivots(2, 3), normal(2, 3, 4)).small(),
            Case(triangular(3, 3), _pivots(3), normal(2, 1, 3), left=False).small(),
            Case(triangular(17, 3, 3).strided(), _pivots(17, 3).strided(), normal(17, 3, 2).strided()),
            *(Case(triangular(*a), _pivots(*a[:-1]), normal(*b)) for a, b in _SYSTEMS),
            *(
                Case(triangular(*shape), _pivots(*shape[:-1]), normal(*shape), left=left, adjoint=True)
                for shape, left in product([(19, 3, 3), (12, 12), (33, 33)], (False, True))
            ),
        ],
        errors=[
            Wrong(Case(ones(2, 3), _pivots(2), ones(2, 1)), r"\bLU\b.*square"),
            Wrong(Case(ones(3, 3), _pivots(2), ones(3, 1)), "pivots"),
            Wrong(Case(ones(3, 3), literal([1, 2, 3]).to(torch.int64), ones(3, 1)), "pivots"),
            *(
                Wrong(Case(ones(2, 3, 3), _pivots(2, 3), B), r"\bB\b")
                for B in (ones(3), ones(2, 4), ones(4, 3, 1), ones(3, 1).to(torch.float64))
            ),
        ],
    ),
    _CHOLESKY_INVERSE,
    ex_form(_CHOLESKY_INVERSE, ["inverse"], raw_name="cholesky_inverse_ex"),
]
