"""generalized_eigh."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from .. import accuracy
from .entry import (
    Case,
    ExtOpInfo,
    Wrong,
    conjugate,
    ex_form,
    from_triangle,
    non_finite_errors,
    pivot_phase,
    square_errors,
    without_phase,
)
from .operands import Array, Operand, Shape, adjoint, definite, indefinite, literal, ones, spoiled
from .traits import Traits


def _generalized_eigh(A: Array, B: Array) -> tuple[Array, Array]:
    whitening = np.linalg.inv(np.linalg.cholesky(from_triangle(B)))
    L, V = np.linalg.eigh(whitening @ from_triangle(A) @ adjoint(whitening))
    V = adjoint(whitening) @ V
    return L, V / pivot_phase(V)


def _by_hand(A: Tensor, B: Tensor) -> Any:
    factor = torch.linalg.cholesky(B)
    half = torch.linalg.solve_triangular(factor, A, upper=False)
    L, V = torch.linalg.eigh(torch.linalg.solve_triangular(factor.mH, half, upper=True, left=False))
    return L, torch.linalg.solve_triangular(factor.mH, V, upper=True)


def _with_metric(A: Tensor) -> tuple[Tensor, Tensor]:
    other = (A / (1 + A.detach().abs().amax((-2, -1), keepdim=True) / 4) if A.numel() else A).roll(1, -1)
    B = other @ other.mH / max(A.shape[-1], 1) + torch.eye(A.shape[-1], device=A.device)
    return A, (B + B.mH) / 2


def _pencil(*shape: int) -> tuple[Operand, Operand]:
    """A and B with well separated eigenvalues. The triangles of each disagree."""

    def draw_first(rng: Generator, shape: Shape, dtype: torch.dtype) -> Array:
        factor = np.linalg.cholesky(from_triangle(definite(*shape).draw(rng, shape, dtype)))
        return np.asarray(factor @ indefinite(*shape).draw(rng, shape, dtype) @ adjoint(factor))

    return Operand(draw_first, shape).on_stream(0), definite(*shape).on_stream(0)


def _hermitian_inputs(op: Callable[..., Any], A: Tensor, B: Tensor, **kwargs: object) -> Any:
    return op((A + conjugate(A).mT) / 2, (B + conjugate(B).mT) / 2, **kwargs)


def _phase_free(op: Callable[..., Any], A: Tensor, B: Tensor) -> tuple[Tensor, Tensor]:
    L, V = _hermitian_inputs(op, A, B)
    return L, without_phase(V)


_SHAPES = [
    *[(1, 1), (2, 2), (3, 3), (2, 3, 5, 5), (9, 9), (32, 32), (19, 3, 3), (35, 4, 4), (2, 33, 33)],
    *[(0, 0), (2, 0, 0), (0, 3, 3)],
]
_IDENTITIES = literal([np.eye(2)] * 3)

_GENERALIZED_EIGH = ExtOpInfo(
    "linalg.generalized_eigh",
    traits=Traits(
        "hermitian",
        _with_metric,
        in_torch=_by_hand,
        ratio=accuracy.generalized_eigh_ratio,
        limit=accuracy.LIMITS["eigh"],
        phase_free=((1, -2),),
    ),
    ref=_generalized_eigh,
    cases=[
        Case(*_pencil(2, 3, 3)).small(),
        Case(*(x.strided() for x in _pencil(17, 3, 3))),
        Case(indefinite(2, 2, 2), definite(2, 2)).small(),
        *(Case(*_pencil(*shape)) for shape in _SHAPES),
    ],
    errors=[
        *square_errors(ones(3, 3)),
        *(
            Wrong(Case(ones(2, 3, 3), B), r"\bB\b")
            for B in (ones(3), ones(3, 2), ones(2, 2), ones(4, 3, 3), ones(3, 3).to(torch.float64))
        ),
        Wrong(
            Case(_IDENTITIES, spoiled(-1)),
            r"Batch element 1\b.*B is not positive.definite",
            torch.linalg.LinAlgError,
        ),
        *non_finite_errors(_IDENTITIES),
    ],
    fields=("eigenvalues", "eigenvectors"),
    gradcheck_wrapper=_phase_free,
)

ENTRIES = [_GENERALIZED_EIGH, ex_form(_GENERALIZED_EIGH, gradcheck_wrapper=_hermitian_inputs)]
