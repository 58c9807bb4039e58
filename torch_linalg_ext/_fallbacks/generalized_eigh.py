"""generalized_eigh for the shapes that go to ATen."""

from collections.abc import Callable

import torch
from torch import Tensor

from .._dispatch.failure import INFO_NON_FINITE
from .._dispatch.kernel import Tensors
from .._dispatch.shapes import per_matrix
from .handover import by_aten, lower_hermitian
from .parts import eye
from .precision import exact_quotient
from .signs import orient


def by_reduction(A: Tensor, B: Tensor, eigh: Callable[[Tensor], Tensors]) -> Tensors:
    """The method and the codes of csrc/kernels/generalized_eigh.h, given an `eigh` that returns `info`."""
    n = A.shape[-1]
    factor, minor = by_aten(torch.linalg.cholesky_ex, B, lower_hermitian)
    factor = torch.where(per_matrix(minor == 0, 2), factor, eye(B, n))
    half = exact_quotient(factor, lower_hermitian(A) + A.tril(-1).mH, upper=False)
    L, V, info = eigh(exact_quotient(factor.mH, half, upper=True, left=False))
    V = exact_quotient(factor.mH, V, upper=True)
    if V.numel() > 0:  # the pivot is found from squares
        sizes = V.abs().amax(-2, keepdim=True)
        V = orient((V / sizes).nan_to_num())[0] * sizes
    info = torch.maximum(info, torch.where(minor == 0, 0, (minor + n).clamp(max=INFO_NON_FINITE)))
    poison = torch.where(info != 0, torch.nan, L.new_ones(()))
    return L * per_matrix(poison, 1), V * per_matrix(poison, 2), info
