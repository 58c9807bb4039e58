"""cholesky, and the solves with a triangular factor."""

from itertools import product

import numpy as np
import torch

from .. import accuracy
from .entry import (
    Case,
    ExtOpInfo,
    Wrong,
    ex_form,
    from_triangle,
    hermitian_input,
    non_finite_errors,
    square_cases,
    square_errors,
    value_error,
)
from .operands import Array, Operand, adjoint, definite, normal, ones, triangular
from .traits import Traits, column, with_column


def _cholesky(A: Array, upper: bool = False) -> Array:
    L = np.linalg.cholesky(from_triangle(A, upper))
    return adjoint(L) if upper else L


def _cholesky_solve(B: Array, factor: Array, upper: bool = False) -> Array:
    L = adjoint(np.triu(factor)) if upper else np.tril(factor)
    return np.linalg.solve(L @ adjoint(L), B)


def _solve_triangular(
    A: Array, B: Array, upper: bool, left: bool = True, unitriangular: bool = False
) -> Array:
    T = np.triu(A) if upper else np.tril(A)
    if unitriangular:
        T = np.where(np.eye(A.shape[-1], dtype=bool), 1, T)
    return np.linalg.solve(T, B) if left else np.linalg.solve(T.mT, B.mT).mT


_SYSTEMS: list[tuple[Operand, Operand]] = [
    (triangular(1, 1), normal(1, 1)),
    (triangular(3, 3, 3), normal(3, 3)),
    (triangular(3, 3), normal(19, 3, 2)),
    (triangular(2, 1, 5, 5), normal(3, 5, 2)),
    (triangular(35, 4, 4), normal(35, 4, 1)),
    (triangular(17, 3, 3).strided(), normal(17, 3, 2).strided()),
    (triangular(2, 2), normal(2, 600)),
    (triangular(32, 32), normal(32, 3)),
    (triangular(0, 0), normal(0, 3)),
    (triangular(0, 3, 3), normal(3, 2)),
    (triangular(2, 3, 3), normal(2, 3, 0)),
    (triangular(2, 33, 33), normal(33, 2)),
]

_WRONG_RIGHT_HAND_SIDES = [ones(3), ones(2, 4), ones(4, 3, 1), ones(3, 1).to(torch.float64)]

_CHOLESKY = ExtOpInfo(
    "linalg.cholesky",
    traits=Traits("definite", ratio=accuracy.cholesky_ratio),
    ref=_cholesky,
    cases=[
        *square_cases(definite),
        Case(definite(3, 3), upper=True).small(),
        *(Case(definite(*shape), upper=True) for shape in [(19, 4, 4), (0, 0), (33, 33)]),
    ],
    errors=[*square_errors(), value_error(-1, "positive.definite"), *non_finite_errors()],
    gradcheck_wrapper=hermitian_input,
)

ENTRIES = [
    _CHOLESKY,
    ex_form(_CHOLESKY, ["L"]),
    ExtOpInfo(
        "linalg.cholesky_solve",
        traits=Traits(
            "triangular",
            lambda L: (column(L), L),
            in_torch=torch.cholesky_solve,
            ratio=lambda B, L, X: accuracy.solve_ratio(L @ L.mH, B, X),
        ),
        raw_name="cholesky_solve",
        ref=_cholesky_solve,
        cases=[
            Case(normal(2, 3, 4), triangular(2, 3, 3)).small(),
            Case(normal(2, 3, 1), triangular(3, 3), upper=True).small(),
            *(Case(B, L, upper=upper) for (L, B), upper in product(_SYSTEMS, (False, True))),
        ],
        errors=[
            Wrong(Case(ones(3, 1), ones(3)), r"\b(L|input2)\b"),
            Wrong(Case(ones(3, 1), ones(3, 2)), r"\b(L|input2)\b.*square"),
            *(Wrong(Case(B, ones(2, 3, 3)), r"\bB\b") for B in _WRONG_RIGHT_HAND_SIDES),
        ],
    ),
    ExtOpInfo(
        "linalg.solve_triangular",
        traits=Traits("triangular", with_column, {"upper": False}, ratio=accuracy.solve_ratio),
        ref=_solve_triangular,
        cases=[
            Case(triangular(2, 3, 3), normal(2, 3, 4), upper=True).small(),
            Case(triangular(3, 3), normal(2, 1, 3), upper=False, left=False, unitriangular=True).small(),
            *(Case(A, B, upper=index % 2 == 0) for index, (A, B) in enumerate(_SYSTEMS)),
            *(
                Case(triangular(*shape), normal(*shape), upper=upper, left=left, unitriangular=unit)
                for shape in [(19, 3, 3), (33, 33)]
                for upper, left, unit in product((False, True), repeat=3)
            ),
        ],
        errors=[
            *square_errors(ones(3, 1), upper=True),
            *(Wrong(Case(ones(2, 3, 3), B, upper=True), r"\bB\b") for B in _WRONG_RIGHT_HAND_SIDES),
            Wrong(Case(ones(3, 3), ones(3, 2), upper=True, left=False), r"\bB\b"),
        ],
    ),
]
