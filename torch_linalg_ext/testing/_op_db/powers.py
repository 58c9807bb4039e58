"""matrix_exp and matrix_power."""

import numpy as np

from .entry import Case, ExtOpInfo, Wrong, ex_form, square_cases, square_errors, value_error
from .operands import Array, general, ones
from .traits import Traits


def _matrix_exp(A: Array) -> Array:
    """The power series, which the samples' norms of about 2 allow."""
    term = total = np.broadcast_to(np.eye(A.shape[-1], dtype=A.dtype), A.shape)
    for k in range(1, 40):
        term = term @ A / k
        total = total + term
    return np.asarray(total)


_MATRIX_POWER = ExtOpInfo(
    "linalg.matrix_power",
    traits=Traits("general", lambda A: (A, 3)),
    ref=np.linalg.matrix_power,
    cases=[
        *square_cases(general, 3),
        Case(general(3, 3), -2).small(),
        *(Case(general(19, 3, 3), n) for n in (0, 1, 2, 4, -1, -3)),
        Case(general(2, 0, 0), -1),
    ],
    errors=[
        Wrong(Case(ones(3), 2), r"\bA\b"),
        Wrong(Case(ones(2, 3), 2), "square"),
        value_error(0, "singular", -2),
    ],
)

ENTRIES = [
    ExtOpInfo(
        "linalg.matrix_exp",
        traits=Traits("general"),
        ref=_matrix_exp,
        cases=square_cases(general),
        errors=square_errors(),
    ),
    _MATRIX_POWER,
    ex_form(_MATRIX_POWER, ["result"]),
]
