"""Functions of a Hermitian matrix, applied to its eigenvalues."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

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
from .operands import Array, adjoint, definite, indefinite, literal, ones, tolerance
from .traits import Traits


def _apply_spectral(A: Array, fn: Callable[[Array], Array]) -> Array:
    L, V = np.linalg.eigh(from_triangle(A))
    return np.asarray(V * fn(L)[..., None, :] @ adjoint(V))


def _by_hand(A: torch.Tensor, fn: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    L, V = torch.linalg.eigh(A)
    return V * fn(L)[..., None, :] @ V.mH


def _bump(x: Any) -> Any:
    """Only arithmetic, so that it takes tensors and arrays alike."""
    return (1 + x) / (1 + x * x)


def _cubic(x: Any) -> Any:
    """With no constant operand, which torch.export needs to keep the batch dynamic."""
    return x * x * x + x


_TIED = literal([[3, 1, 1], [1, 3, 1], [1, 1, 3]])  # eigenvalues 2, 2 and 5
_SEMIDEFINITE = literal([[4, 0], [0, 0]])
_entry = partial(ExtOpInfo, gradcheck_wrapper=hermitian_input)

_PLAIN = [
    _entry(
        "linalg.matrix_sqrth",
        traits=Traits("definite", in_torch=partial(_by_hand, fn=torch.sqrt)),
        ref=partial(_apply_spectral, fn=np.sqrt),
        cases=[*square_cases(definite), Case(_TIED).small(), Case(_SEMIDEFINITE).not_smooth()],
        errors=[*square_errors(), value_error(-1, "eigenvalue"), *non_finite_errors()],
    ),
    _entry(
        "linalg.matrix_logh",
        traits=Traits("definite", in_torch=partial(_by_hand, fn=torch.log)),
        ref=partial(_apply_spectral, fn=np.log),
        cases=[*square_cases(definite), Case(_TIED).small()],
        errors=[*square_errors(), *(value_error(x, "eigenvalue") for x in (0, -1)), *non_finite_errors()],
    ),
    _entry(
        "linalg.matrix_exph",
        traits=Traits("hermitian", in_torch=partial(_by_hand, fn=torch.exp)),
        ref=partial(_apply_spectral, fn=np.exp),
        cases=[*square_cases(indefinite), Case(_TIED).small()],
        errors=[*square_errors(), *non_finite_errors()],
    ),
    _entry(
        "linalg.matrix_powh",
        traits=Traits("definite", lambda A: (A, 0.3), in_torch=lambda A, p: _by_hand(A, lambda L: L**p)),
        ref=lambda A, p: _apply_spectral(A, lambda L: L ** np.asarray(p)[..., None]),
        overload=lambda kwargs: "Tensor" if "p" in kwargs else "default",
        cases=[
            *square_cases(definite, -0.5),
            *(Case(definite(3, 3), p) for p in (0.0, 0.3, 1.0, 2.0, -1.0)),
            Case(_TIED, 1.5).small(),
            Case(_SEMIDEFINITE, 1.5).not_smooth(),
            Case(definite(2, 3, 3), p=tolerance([0.25, -1.5])).small(),
            Case(_TIED, p=tolerance(0.5)),
            Case(definite(2, 3, 4, 4), p=tolerance([[2.0], [0.25]])),
            Case(definite(2, 33, 33), p=tolerance([0.25, -1.5])),
        ],
        errors=[
            *square_errors(0.5),
            value_error(0, "eigenvalue", -0.5),
            value_error(-1, "eigenvalue", 0.5),
            *non_finite_errors(0.5),
            Wrong(Case(ones(2, 3, 3), p=tolerance([1, 2, 3])), r"\bp\b"),
            Wrong(Case(ones(3, 3), p=ones().to(torch.complex64)), r"\bp\b.*real"),
        ],
    ),
    _entry(
        "linalg.apply_spectral",
        traits=Traits("hermitian", lambda A: (A, torch.tanh), in_torch=_by_hand),
        raw_name="",
        supports_out=False,
        ref=_apply_spectral,
        cases=[
            *square_cases(indefinite, _cubic),
            Case(indefinite(2, 3, 3), _bump),
            Case(_TIED, _bump).small(),
        ],
        errors=[*square_errors(_bump), *non_finite_errors(_bump)],
    ),
]

ENTRIES = [
    *_PLAIN,
    *(ex_form(op, ["result"], raw_name=op.raw_name and None, supports_out=op.supports_out) for op in _PLAIN),
]
