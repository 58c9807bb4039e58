"""lstsq."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .. import accuracy
from .entry import Case, ExtOpInfo, Wrong, ex_form, matrix_errors
from .operands import Array, adjoint, general, normal, ones, spoiled
from .traits import Traits, with_column


def _lstsq(A: Array, B: Array, rcond: float = 1e-6, driver: str = "gelsy") -> tuple[Array, ...]:
    vectors = B.ndim == 1 or B.shape == A.shape[:-1]
    B = B[..., None] if vectors else B
    U, S, Vh = np.linalg.svd(A, full_matrices=False)
    kept = S > rcond * S[..., :1]
    X = adjoint(Vh) @ ((kept / S)[..., None] * (adjoint(U) @ B))
    has_residuals = driver != "gelsy" and A.shape[-2] > A.shape[-1]
    return (
        X[..., 0] if vectors else X,
        (np.abs(A @ X - B) ** 2).sum(-2) if has_residuals else np.zeros(0),
        np.zeros(0, np.int64) if driver == "gels" else kept.sum(-1),
        S if driver in ("gelsd", "gelss") else np.zeros(0),
    )


def _differentiable(op: Callable[..., Any], A: torch.Tensor, *args: object, **kwargs: object) -> Any:
    """The solution, and the residuals where there are any."""
    has_residuals = "driver" in kwargs and A.shape[-2] > A.shape[-1]
    return op(A, *args, **kwargs)[: 1 + has_residuals]


_LSTSQ = ExtOpInfo(
    "linalg.lstsq",
    traits=Traits(
        "general", with_column, tall=True, wide=True, ratio=lambda A, B, X, *_: accuracy.lstsq_ratio(A, B, X)
    ),
    ref=_lstsq,
    cases=[
        Case(general(2, 5, 3), normal(2, 5, 2)).small(),
        Case(general(2, 4), normal(2)).small(),
        Case(general(4, 2), normal(4, 1), driver="gels").small(),
        Case(general(1, 1), normal(1)),
        Case(general(3, 3, 3), normal(3, 3)),  # three vectors, not one matrix
        Case(general(1, 4, 3), normal(19, 4, 2), driver="gelsd"),
        Case(general(2, 1, 3, 5), normal(1, 3, 3, 2), driver="gelss"),
        Case(general(19, 3, 3), normal(19, 3, 3)),
        Case(general(35, 6, 3), normal(35, 6)),
        Case(general(17, 4, 3).strided(), normal(17, 4, 2).strided()),
        Case(general(3, 2), normal(3, 70)),
        Case(general(32, 32), normal(32, 3)),
        Case(general(100, 3), normal(100, 1)),
        *(Case(general(*shape), normal(*shape[:-1], 2)) for shape in [(0, 0), (0, 5), (5, 0), (0, 3, 2)]),
        Case(general(2, 4, 3), normal(2, 4, 0)),
        *(Case(general(*shape), normal(*shape[:-1], 2)) for shape in [(2, 35, 33), (33, 35)]),
        # The singular values are 1/2, 1 and 2, times one factor, and the least is dropped.
        *(
            Case(general(19, *shape), normal(19, shape[0], 2), 0.35).not_smooth()
            for shape in [(7, 3), (3, 4)]
        ),
    ],
    errors=[
        *matrix_errors(ones(3)),
        *(
            Wrong(Case(ones(2, 3, 2), B), r"\bB\b")
            for B in (ones(), ones(2, 4, 1), ones(4, 3, 1), ones(2, 3).to(torch.float64))
        ),
        Wrong(Case(ones(3, 2), ones(3), driver="other"), "driver"),
    ],
    fields=("solution", "residuals", "rank", "singular_values"),
    gradcheck_wrapper=_differentiable,
)

_LSTSQ_EX = ex_form(_LSTSQ)
_LSTSQ_EX.errors = [
    *_LSTSQ_EX.errors,
    Wrong(
        Case(spoiled(np.inf), ones(2), check_errors=True), r"element 1\b.*finite", torch.linalg.LinAlgError
    ),
]

ENTRIES = [_LSTSQ, _LSTSQ_EX]
