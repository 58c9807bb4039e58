"""Equal values are parted by rounding when a backward pass may follow. csrc/algorithms/parting.h is the same.

A function that vanishes at a tie, as the logarithm does at 1, would give the tied vectors no cotangent, and
so leave nothing to infer its gradient from. It cannot vanish at two neighbouring numbers.
"""

import torch
from torch import Tensor


def parted(L: Tensor, *, ascending: bool = True) -> Tensor:
    """Sorted real values. Of equal ones, all but the outermost take the next number towards zero, unless
    that is 1."""
    ulp, edge = torch.finfo(L.dtype).eps, torch.zeros_like(L[..., :1], dtype=torch.bool)
    equal = L[..., 1:] == L[..., :-1]
    moves = torch.where((L > 0) == ascending, torch.cat([equal, edge], -1), torch.cat([edge, equal], -1))
    return torch.where(moves & (L != 1 + ulp), L * (1 - ulp / 2), L)


def parted_in_the_plane(L: Tensor) -> Tensor:
    """Complex values. `eig` sees a function only by differences, so the steps are longer."""
    later = (L.unsqueeze(-1) == L.unsqueeze(-2)).triu(1).sum(-1)
    return L * (1 - (later % 3).to(L.dtype.to_real()) * (2 * torch.finfo(L.dtype).eps))
