"""eigh and eigvalsh."""

from collections.abc import Callable
from typing import Any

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
    pivot_phase,
    square_cases,
    square_errors,
    without_phase,
)
from .operands import Array, indefinite, ones
from .traits import Traits


def _eigh(A: Array, UPLO: str = "L") -> tuple[Array, Array]:
    L, V = np.linalg.eigh(from_triangle(A, upper=UPLO.upper() == "U"))
    return L, V / pivot_phase(V)


def _phase_free(op: Callable[..., Any], A: torch.Tensor, **kwargs: object) -> tuple[torch.Tensor, ...]:
    L, V = hermitian_input(op, A, **kwargs)
    return L, without_phase(V)


_CASES = [
    *square_cases(indefinite),
    Case(indefinite(3, 3), UPLO="U").small(),
    *(Case(indefinite(*shape), UPLO="U") for shape in [(19, 4, 4), (9, 9), (0, 0), (33, 33)]),
    *(Case(indefinite(2, 2), UPLO=letter) for letter in "Llu"),
]

_ERRORS = [*square_errors(), Wrong(Case(ones(3, 3), UPLO="X"), "UPLO"), *non_finite_errors()]

_EIGH = ExtOpInfo(
    "linalg.eigh",
    traits=Traits(
        "hermitian", ratio=accuracy.eigh_ratio, limit=accuracy.LIMITS["eigh"], phase_free=((1, -2),)
    ),
    ref=_eigh,
    cases=_CASES,
    errors=_ERRORS,
    fields=("eigenvalues", "eigenvectors"),
    gradcheck_wrapper=_phase_free,
)

_EIGVALSH = ExtOpInfo(
    "linalg.eigvalsh",
    traits=Traits("hermitian"),
    ref=lambda A, UPLO="L": _eigh(A, UPLO)[0],
    cases=_CASES,
    errors=_ERRORS,
    gradcheck_wrapper=hermitian_input,
)

ENTRIES = [
    _EIGH,
    # With no phase check in the way, the derivatives are checked on the vectors as returned.
    ex_form(_EIGH, gradcheck_wrapper=hermitian_input),
    _EIGVALSH,
    ex_form(_EIGVALSH, ["eigenvalues"]),
]
