"""Parts of matrices, which the formulas use too."""

import torch
from torch import Tensor


def diagonal(A: Tensor) -> Tensor:
    return A.diagonal(0, -2, -1)


def eye(like: Tensor, n: int) -> Tensor:
    return torch.eye(n, dtype=like.dtype, device=like.device)
