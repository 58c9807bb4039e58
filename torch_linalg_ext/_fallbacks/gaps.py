"""The gaps between values, and how large rounding can make one. _formulas/ties.py builds on these."""

from typing import Any

import torch
from torch import Tensor

NOISE_ULPS = 4  # of `size_of_terms`: a bound on the rounding of V^H g
CLOSE_ULPS = 64


def gaps(values: Tensor) -> Tensor:
    """values[j] - values[i] at [i, j]."""
    return values.unsqueeze(-2) - values.unsqueeze(-1)


def off_diagonal(pairs: Tensor) -> Tensor:
    index = torch.arange(pairs.shape[-1], device=pairs.device)
    return pairs & (index != index.unsqueeze(-1))


def largest_of(moduli: Tensor) -> Tensor:
    return moduli.amax(-1, keepdim=True) if moduli.shape[-1] > 0 else moduli.sum(-1, keepdim=True)


def tie_ratio(values: Tensor) -> Any:
    """The share of the largest modulus beyond which no gap is rounding."""
    return 8 * torch.finfo(values.dtype).eps * values.shape[-1] ** 0.5


def tie_tolerance(values: Tensor) -> Tensor:
    """That gap, with shape (..., 1)."""
    return largest_of(values.detach().abs()) * tie_ratio(values)
