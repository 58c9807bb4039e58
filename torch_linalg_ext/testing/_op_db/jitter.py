"""cholesky_with_jitter."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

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
from .operands import Array, adjoint, definite, family, ones
from .traits import Traits


def _with_jitter(
    A: Array, upper: bool = False, smallest: float = 1e-6, largest: float = 0.01, growth: float = 10.0
) -> tuple[Array, Array]:
    """Reads the rung off the least eigenvalue."""
    A, n = from_triangle(A, upper), A.shape[-1]
    least = np.linalg.eigvalsh(A).min(-1, initial=np.inf)
    mean, jitter = np.trace(A.real, axis1=-2, axis2=-1) / max(n, 1), np.zeros(A.shape[:-2])
    while smallest <= largest:
        jitter, smallest = np.where(least + jitter > 0, jitter, smallest * mean), smallest * growth
    L = np.linalg.cholesky(A + jitter[..., None, None] * np.eye(n))
    return adjoint(L) if upper else L, jitter


def _by_hand(A: Tensor) -> Any:
    """The loop of Gaussian-process libraries."""
    L, info = torch.linalg.cholesky_ex(A)
    jitter = torch.zeros_like(A.real[..., 0, 0])
    for exponent in range(-6, -1):
        if not info.any():
            break
        jitter = torch.where(info > 0, 10.0**exponent * A.diagonal(0, -2, -1).real.mean(-1), jitter)
        L, info = torch.linalg.cholesky_ex(A + jitter[..., None, None] * _identity(A))
    return L, jitter


def _identity(A: Tensor) -> Tensor:
    return torch.eye(A.shape[-1], device=A.device)


def _draw_mixed(rng: np.random.Generator, shape: tuple[int, ...], dtype: torch.dtype) -> Array:
    """Every second matrix has an eigenvalue near -0.2, which only the last rung of _COARSE repairs."""
    shifts = 0.7 * (np.arange(np.prod(shape[:-2])).reshape(*shape[:-2], 1, 1) % 2 == 0)
    return np.asarray(definite(*shape).draw(rng, shape, dtype) - shifts * np.eye(shape[-1]))


_mixed = family(_draw_mixed)
_COARSE = {"smallest": 2.0**-9, "largest": 2.0, "growth": 32.0}

_WITH_JITTER = ExtOpInfo(
    "linalg.cholesky_with_jitter",
    traits=Traits(
        "definite",
        in_torch=_by_hand,
        ratio=lambda A, L, jitter: accuracy.cholesky_ratio(A + jitter[..., None, None] * _identity(A), L),
    ),
    ref=_with_jitter,
    cases=[
        Case(_mixed(2, 3, 3), **_COARSE).small(),
        *square_cases(definite),
        Case(_mixed(2, 3, 3), upper=True, **_COARSE).small(),
        *(Case(_mixed(*shape), **_COARSE) for shape in [(3, 3), (19, 4, 4), (3, 9, 9), (2, 33, 33)]),
        Case(_mixed(33, 33), upper=True, **_COARSE),
    ],
    errors=[
        *square_errors(),
        Wrong(Case(ones(3, 3), smallest=0.0), "smallest"),
        Wrong(Case(ones(3, 3), smallest=1.0, largest=0.5), "largest"),
        *(Wrong(Case(ones(3, 3), growth=growth), "growth") for growth in (1.0, 1.01)),
        value_error(-0.5, "positive.definite"),
        *non_finite_errors(),
    ],
    fields=("L", "jitter"),
    gradcheck_wrapper=hermitian_input,
)

ENTRIES = [_WITH_JITTER, ex_form(_WITH_JITTER)]
