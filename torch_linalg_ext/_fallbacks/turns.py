"""The rules of _formulas/turns.py for the shapes that go to ATen.

Few values are near another, so only their rows of each matrix are gathered and judged.
"""

import torch
from torch import Tensor

from .._dispatch.kernel import Tensors
from .gaps import gaps, largest_of, off_diagonal
from .general_turns import GeneralPairs
from .hermitian_turns import HermitianPairs
from .parts import diagonal


def turns_by_aten(
    X: Tensor, terms: Tensor, L: Tensor, g: Tensor, tolerance: Tensor, *tap: Tensor, with_values: bool
) -> Tensors:
    """The operands have one batch dimension. A general matrix has a tap, and a Hermitian one none."""
    gap, root = gaps(L), torch.finfo(X.dtype).eps ** 0.5
    torque = X if tap else (X - X.mH) * 0.5
    M = torch.where(torque == 0, 0, torque / gap.conj())
    diagonal(M).copy_(g)
    reach = torch.maximum(root * largest_of(L.abs()), 2 * largest_of(tolerance))
    near = off_diagonal(gap.abs() <= reach.unsqueeze(-1))
    due = X.new_zeros(len(X), dtype=torch.int32)
    if near.any():
        pairs = (GeneralPairs if tap else HermitianPairs)(near, X, terms, L, g, tolerance, *tap)
        quotient = M[pairs.rows]
        if with_values:
            result, unknown = pairs.settled(quotient, tolerance)
            due[pairs.rows[0][(unknown & pairs.near).any(-1)]] = 1
        else:
            result = torch.where(pairs.held(), 0, quotient)
        M[pairs.rows] = torch.where(pairs.near, result, quotient)
    return M, due
