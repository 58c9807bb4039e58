"""A matrix whose cotangents are all zero gets a zero gradient, even if it is singular."""

import functools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from .inspection import is_finite, is_free_to_read, is_plain
from .shapes import per_matrix


def _any_nonzero(x: Tensor, rank: int) -> Tensor:
    flags = x != 0
    for _ in range(rank):
        flags = flags.any(-1)
    return flags


def spare_unused(
    gradient: Tensor | None, rank: int, cotangents: Sequence[tuple[Tensor, int]]
) -> Tensor | None:
    """Clears the gradient's non-finite entries where the cotangents, each given with its rank, are all zero.

    Finite entries are left alone: their derivative with respect to the cotangent is not zero.
    """
    if gradient is None or (is_free_to_read(gradient) and is_finite(gradient)):
        return gradient
    used = functools.reduce(operator.or_, [_any_nonzero(*cotangent) for cotangent in cotangents])
    if is_plain(gradient) and used.numel() > (batch := gradient.shape[: gradient.ndim - rank]).numel():
        used = used.sum_to_size(batch) > 0  # the gradient of a shared operand, already summed
    return torch.where(per_matrix(used, rank) | gradient.isfinite(), gradient, 0)
