"""cholesky_with_jitter for the shapes that go to ATen."""

import torch
from torch import Tensor

from .._dispatch.kernel import Tensors
from .._formulas.algebra import diagonal


def climb(A: Tensor, first: float, growth: float, rungs: int) -> Tensors:
    """L, the jitter and `info`. Only the matrices that failed are factored again."""
    L, info = torch.linalg.cholesky_ex(A)
    mean = (diagonal(A).real / A.shape[-1]).sum(-1)
    jitter = torch.zeros_like(mean)
    for rung in range(rungs):
        again = (info != 0) & (mean > 0)
        if not again.any():
            break
        jitter[again] = mean[again] * (first * growth**rung)
        shifted = A[again]
        diagonal(shifted).add_(jitter[again].unsqueeze(-1))
        L[again], info[again] = torch.linalg.cholesky_ex(shifted)
    return L, jitter, info
