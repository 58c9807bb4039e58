"""cholesky_with_jitter for the shapes that go to ATen."""

import math

import torch
from torch import Tensor

from .._dispatch.kernel import Tensors
from .parts import diagonal

MOST_RUNGS = 100  # kMostRungs of csrc/kernels/cholesky_with_jitter.h


def climb(A: Tensor, first: float, growth: float, rungs: int) -> Tensors:
    """L, the jitter and `info`. Only the matrices that failed are factored again."""
    L, info = torch.linalg.cholesky_ex(A)
    mean = (diagonal(A).real / A.shape[-1]).sum(-1)
    jitter = torch.zeros_like(mean)
    if not info.any():
        return L, jitter, info
    entries = diagonal(A).real
    least = torch.where(entries > 0, entries, torch.inf).amin(-1)
    lowest = math.log(first) - math.log(torch.finfo(A.dtype).tiny)
    below = ((mean.log() - least.log()).clamp(max=lowest) / math.log(growth)).floor().clamp(0, MOST_RUNGS)
    for climbed in range(rungs + MOST_RUNGS):
        again = (info != 0) & (mean > 0) & (climbed - below < rungs)
        if not again.any():
            break
        jitter[again] = mean[again] * (first * growth ** (climbed - below[again].double())).to(mean.dtype)
        shifted = A[again]
        diagonal(shifted).add_(jitter[again].unsqueeze(-1))
        L[again], info[again] = torch.linalg.cholesky_ex(shifted)
    return L, jitter, info
