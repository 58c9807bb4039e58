"""matrix_rank, cond, matrix_norm and norm."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from .entry import (
    Case,
    ExtOpInfo,
    Wrong,
    ex_form,
    from_triangle,
    matrix_errors,
    non_finite_errors,
    rectangular_cases,
)
from .operands import Array, general, indefinite, literal, normal, ones, spoiled, tolerance
from .traits import Traits


def _singular_values(A: Array) -> Array:
    return np.asarray(np.linalg.svd(A, compute_uv=False))


def _matrix_rank(A: Array, tol: Any = 0, hermitian: bool = False, atol: Any = 0, rtol: Any = 1e-6) -> Array:
    S = _singular_values(from_triangle(A) if hermitian else A)
    cut_off = np.maximum(np.maximum(tol, atol), rtol * S.max(-1, initial=0))
    return np.asarray((S > cut_off[..., None]).sum(-1))


def _rank_overload(kwargs: Mapping[str, object]) -> str:
    has_tensor = any(isinstance(x, torch.Tensor) for x in kwargs.values())
    if "tol" in kwargs:
        return "tol_tensor" if has_tensor else "default"
    return "atol_rtol_tensor" if has_tensor else "atol_rtol_float"


def _cond(A: Array, p: Any = None) -> Array:
    return np.asarray(np.linalg.cond(A, p).real if A.size else np.zeros(A.shape[:-2]))


def _norm(A: Array, ord: Any = None, dim: Any = None, keepdim: bool = False) -> Array:
    return np.asarray(np.linalg.norm(A, ord, None if dim is None else tuple(dim), keepdim))


def _matrix_norm(A: Array, ord: Any, dim: Any = (-2, -1), keepdim: bool = False) -> Array:
    return _norm(A, ord, dim, keepdim) if A.size else A.real.sum(tuple(dim), keepdims=keepdim)


def _non_finite(**kwargs: object) -> Wrong:
    return Wrong(Case(spoiled(np.inf), **kwargs), r"element 1\b.*finite", torch.linalg.LinAlgError)


def _wrong_matrices(**kwargs: object) -> list[Wrong]:
    return [
        *matrix_errors(**kwargs),
        Wrong(Case(ones(3, 3), **kwargs | {"dim": (0, -2)}), "dim.*different"),
        Wrong(Case(ones(3, 3), **kwargs | {"dim": (0, 2)}), "dim.*range", IndexError),
        Wrong(Case(ones(3, 3), **kwargs, dtype=torch.complex64), "dtype"),
        _non_finite(**kwargs),
    ]


# A `general` matrix of three singular values has 1/2, 1 and 2, times a factor near 1.
_MATRIX_RANK = ExtOpInfo(
    "linalg.matrix_rank",
    traits=Traits("general", tall=True, wide=True),
    ref=_matrix_rank,
    cases=[
        *rectangular_cases(general),
        Case(literal([[1, 2, 3], [2, 4, 6], [0, 1, 1]])),
        Case(general(19, 4, 3), rtol=0.35),
        Case(general(19, 3, 4), atol=1.4),
        Case(general(2, 3, 3), atol=tolerance([[0.7], [1.4], [3.0]]), rtol=tolerance([0.1, 0.7])),
        Case(general(3, 3), tol=0.7),
        Case(general(2, 3, 3), tol=tolerance([0.7, 1.4])),
        Case(indefinite(19, 3, 3), rtol=0.35, hermitian=True),
        Case(indefinite(2, 0, 0), hermitian=True),
    ],
    errors=[*matrix_errors(), Wrong(Case(ones(2, 3), hermitian=True), "square"), *non_finite_errors()],
    overload=_rank_overload,
    supports_autograd=False,
)

_COND = ExtOpInfo(
    "linalg.cond",
    traits=Traits("general", tall=True, wide=True),
    ref=_cond,
    cases=[
        *rectangular_cases(general),
        Case(general(3, 3), p="nuc").small(),
        *(Case(general(19, 3, 3), p=p) for p in (-2, 1, -np.inf, "fro")),
        Case(general(2, 0, 0), p=1),
    ],
    errors=[
        *matrix_errors(),
        Wrong(Case(ones(2, 3), p=1), "square"),
        Wrong(Case(ones(3, 3), p=3), r"\bp\b"),
        Wrong(Case(ones(3, 3), p="other"), r"\bp\b"),
        *non_finite_errors(),
    ],
    overload=lambda kwargs: "p_str" if isinstance(kwargs.get("p"), str) else "default",
)

_MATRIX_NORM = ExtOpInfo(
    "linalg.matrix_norm",
    traits=Traits("general", options={"ord": "nuc"}, tall=True, wide=True),
    ref=_matrix_norm,
    cases=[
        *rectangular_cases(general, ord="nuc"),
        Case(general(3, 2), ord=2).small(),
        Case(general(2, 0, 3), ord=2),
        Case(general(19, 3, 4), ord=-2, keepdim=True),
        Case(normal(3, 19, 4), ord=2, dim=(2, 0), keepdim=True),
    ],
    errors=[*_wrong_matrices(ord=2), Wrong(Case(ones(0, 3), ord=-2), "least", IndexError)],
    overload=lambda kwargs: "str_ord" if isinstance(kwargs["ord"], str) else "default",
)

_COND_EX = ex_form(_COND, ["result"])
_COND_EX.errors = [*_COND_EX.errors, _non_finite(p=1, check_errors=True)]

ENTRIES = [
    _MATRIX_RANK,
    ex_form(_MATRIX_RANK, ["rank"], supports_autograd=False),
    _COND,
    _COND_EX,
    _MATRIX_NORM,
    ex_form(_MATRIX_NORM, ["result"]),
    ExtOpInfo(
        "linalg.norm",
        traits=Traits("general", options={"ord": 2, "dim": (-2, -1)}, tall=True, wide=True),
        ref=_norm,
        cases=[
            Case(general(2, 3, 2), ord=2, dim=(-2, -1)).small(),
            Case(general(17, 4, 3).strided(), ord="nuc", dim=(1, 2), keepdim=True),
            Case(general(3, 4), ord=-2),
            Case(general(0, 3, 3), ord="nuc", dim=(1, 2)),
            Case(general(35, 33), ord=2),
        ],
        errors=_wrong_matrices(ord=2, dim=(-2, -1)),
        overload=lambda kwargs: "ord_str" if isinstance(kwargs["ord"], str) else "default",
    ),
]
