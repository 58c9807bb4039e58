"""qr."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.random import Generator

from .. import accuracy
from .entry import Case, ExtOpInfo, Wrong, matrix_errors, projector, rectangular_cases
from .operands import Array, Shape, draw_general, draw_normal, family, ones
from .traits import Traits


def _draw_independent_columns(rng: Generator, shape: Shape, dtype: torch.dtype) -> Array:
    """Q is as sensitive as the first min(m, n) columns are ill conditioned, whatever the others hold."""
    *batch, m, n = shape
    k = min(m, n)
    blocks = draw_general(rng, (*batch, m, k), dtype), draw_normal(rng, (*batch, m, n - k), dtype)
    return np.concatenate(blocks, axis=-1)


_matrix = family(_draw_independent_columns)


def _qr(A: Array, mode: str = "reduced") -> tuple[Array, Array]:
    Q, R = np.linalg.qr(A, "complete" if mode == "complete" else "reduced")
    return np.empty(0, A.dtype) if mode == "r" else Q, R


def _differentiable_part(
    op: Callable[..., tuple[torch.Tensor, torch.Tensor]], A: torch.Tensor, mode: str = "reduced"
) -> tuple[torch.Tensor, ...]:
    """A determines only the span of the columns that complete Q."""
    Q, R = op(A, mode=mode)
    m, n = A.shape[-2:]
    if mode == "complete" and m > n:
        return Q[..., :n], projector(Q[..., n:]), R
    return (R,) if mode == "r" else (Q, R)


ENTRIES = [
    ExtOpInfo(
        "linalg.qr",
        traits=Traits("general", tall=True, wide=True, ratio=accuracy.qr_ratio),
        ref=_qr,
        cases=[
            *rectangular_cases(_matrix),
            *(Case(_matrix(4, 2), mode=mode).small() for mode in ("complete", "r")),
            *(
                Case(_matrix(*shape), mode=mode)
                for mode in ("complete", "r")
                for shape in [(3, 3), (2, 4), (19, 5, 3), (0, 3), (3, 0), (0, 3, 2), (40, 3), (35, 33)]
            ),
        ],
        errors=[*matrix_errors(), Wrong(Case(ones(3, 3), mode="full"), "mode")],
        fields=("Q", "R"),
        gradcheck_wrapper=_differentiable_part,
    )
]
