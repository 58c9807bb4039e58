"""solve, inv, det and slogdet."""

import numpy as np
import torch

from .. import accuracy
from .entry import Case, ExtOpInfo, Wrong, ex_form, square_cases, square_errors, value_error
from .operands import Array, general, literal, normal, ones
from .traits import Traits, with_column


def _solve(A: Array, B: Array, left: bool = True) -> Array:
    if B.ndim == 1 or B.shape == A.shape[:-1]:
        return np.linalg.solve(A, B[..., None])[..., 0]
    return np.linalg.solve(A, B) if left else np.linalg.solve(A.mT, B.mT).mT


_SOLVE = ExtOpInfo(
    "linalg.solve",
    traits=Traits("general", with_column, ratio=accuracy.solve_ratio),
    ref=_solve,
    cases=[
        Case(general(2, 3, 3), normal(2, 3, 4)).small(),
        Case(general(3, 3), normal(3)).small(),
        Case(general(2, 1, 3, 3), normal(2, 2, 3), left=False).small(),
        Case(general(1, 1), normal(1)),
        Case(general(3, 3), normal(3, 3)),
        Case(general(3, 3, 3), normal(3, 3)),  # three vectors, not one matrix
        Case(general(2, 3, 3), normal(3, 3)),  # one matrix, not three vectors
        Case(general(2, 3, 3), normal(3)),
        Case(general(3, 3), normal(19, 3, 2)),
        Case(general(2, 1, 5, 5), normal(3, 5, 2)),
        Case(general(19, 3, 3), normal(19, 3)),
        Case(general(35, 4, 4), normal(35, 2, 4), left=False),
        Case(general(17, 3, 3).strided(), normal(17, 3, 2).strided()),
        Case(general(2, 2), normal(2, 600)),
        Case(general(32, 32), normal(32, 3)),
        Case(general(0, 0), normal(0)),
        Case(general(2, 0, 0), normal(2, 0, 3)),
        Case(general(0, 3, 3), normal(3, 2)),
        Case(general(2, 3, 3), normal(2, 3, 0)),
        Case(general(3, 3), normal(0, 3, 2)),
        Case(general(2, 33, 33), normal(33, 2)),
        Case(general(33, 33), normal(2, 2, 33), left=False),
    ],
    errors=[
        *square_errors(ones(3)),
        Wrong(Case(ones(3, 3), ones()), r"\bB\b"),
        Wrong(Case(ones(3, 3), ones(2, 4)), r"\bB\b"),
        Wrong(Case(ones(3, 3), ones(3, 2), left=False), r"\bB\b"),
        Wrong(Case(ones(3, 3), ones(3), left=False), r"\bB\b"),
        Wrong(Case(ones(2, 3, 3), ones(4, 3, 1)), r"\bB\b"),
        Wrong(Case(ones(3, 3), ones(3).to(torch.float64)), r"\bB\b"),
        value_error(0, "singular", ones(2, 1)),
        value_error(0, "singular", ones(2, 0)),
    ],
)

_INV = ExtOpInfo(
    "linalg.inv",
    traits=Traits("general", ratio=accuracy.inv_ratio),
    ref=np.linalg.inv,
    cases=square_cases(general),
    errors=[*square_errors(), value_error(0, "singular")],
)

ENTRIES = [
    _SOLVE,
    ex_form(_SOLVE, ["result"]),
    _INV,
    ex_form(_INV, ["inverse"]),
    ExtOpInfo(
        "linalg.det",
        traits=Traits("general"),
        ref=np.linalg.det,
        cases=[
            *square_cases(general),
            # One short of full rank, where the gradient is not zero, and two short, where it is.
            Case(literal([[[1, 2, 3], [2, 4, 6], [0, 1, 1]], [[1, 2, 3], [2, 4, 6], [0, 0, 0]]])),
        ],
        errors=square_errors(),
    ),
    ExtOpInfo(
        "linalg.slogdet",
        traits=Traits("general", ratio=accuracy.slogdet_ratio),
        ref=np.linalg.slogdet,
        cases=[*square_cases(general), Case(literal([[1, 2], [2, 4]])).not_smooth()],
        errors=square_errors(),
        fields=("sign", "logabsdet"),
    ),
]
