"""The polar decomposition and the nearest rotation."""

import numpy as np
import torch

from .entry import (
    REAL_DTYPES,
    Case,
    ExtOpInfo,
    Wrong,
    ex_form,
    matrix_errors,
    non_finite_errors,
    square_cases,
    square_errors,
)
from .operands import Array, adjoint, general, literal, ones
from .traits import Traits


def _polar(A: Array) -> tuple[Array, Array]:
    U, S, Vh = np.linalg.svd(A, full_matrices=False)
    return U @ Vh, adjoint(Vh) * S[..., None, :] @ Vh


def _nearest_rotation(A: Array) -> Array:
    U, _, Vh = np.linalg.svd(A)
    U[..., -1:] *= np.sign(np.linalg.det(U @ Vh))[..., None, None]
    return np.asarray(U @ Vh)


def _polar_by_hand(A: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    U, S, Vh = torch.linalg.svd(A, full_matrices=False)
    return U @ Vh, Vh.mH * S[..., None, :] @ Vh


def _rotation_by_hand(A: torch.Tensor) -> torch.Tensor:
    U, _, Vh = torch.linalg.svd(A)
    last = torch.arange(A.shape[-1], device=A.device) == A.shape[-1] - 1
    reflects = torch.linalg.det(U @ Vh) < 0
    return torch.where(reflects[..., None, None] & last, -U, U).matmul(Vh)


_EQUAL_SINGULAR_VALUES = literal([[0, 2, 0], [0, 0, 2], [2, 0, 0]])

_PLAIN = [
    ExtOpInfo(
        "linalg.polar",
        traits=Traits("general", tall=True, in_torch=_polar_by_hand),
        ref=_polar,
        cases=[
            *square_cases(general),
            Case(general(4, 2)).small(),
            Case(_EQUAL_SINGULAR_VALUES).small(),
            *(Case(general(*shape)) for shape in [(4, 1), (19, 5, 3), (100, 3), (5, 0), (35, 33)]),
        ],
        errors=[*matrix_errors(), Wrong(Case(ones(2, 3)), r"\bA\b"), *non_finite_errors()],
        fields=("U", "H"),
    ),
    ExtOpInfo(
        "linalg.nearest_rotation",
        traits=Traits("general", in_torch=_rotation_by_hand),
        ref=_nearest_rotation,
        cases=[
            *square_cases(general),
            Case(_EQUAL_SINGULAR_VALUES).small(),
            Case(literal([[2, 1, 0], [1, -1, 0], [0, 1, 0]])).small(),  # from a planar point set
            Case(literal([[0, 2, 0], [2, 0, 0], [0, 0, 1]])).small(),  # a negative determinant
        ],
        errors=[
            *square_errors(),
            Wrong(Case(ones(3, 3).to(torch.complex64)), r"\bA\b"),
            *non_finite_errors(),
        ],
        dtypes=REAL_DTYPES,
    ),
]

ENTRIES = [*_PLAIN, *(ex_form(op, op.fields or ["result"], dtypes=op.dtypes) for op in _PLAIN)]
