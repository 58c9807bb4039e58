"""Batch shapes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import private

LONG_BATCH = 4096  # what a plan assumes of a size that it cannot know


def broadcast_shapes(*shapes: Sequence[int]) -> torch.Size:
    """torch.broadcast_shapes, at a tenth of its cost where the sizes are not symbolic."""
    if any(type(size) is not int for shape in shapes for size in shape):
        return torch.Size(torch.broadcast_shapes(*map(tuple, shapes)))
    result = [1] * max(map(len, shapes))
    for shape in shapes:
        for position, size in enumerate(shape, len(result) - len(shape)):
            if result[position] == 1:
                result[position] = size
            elif size not in (1, result[position]):
                raise RuntimeError(f"the shapes {shapes} do not broadcast")
    return torch.Size(result)


def likely_shape(x: Tensor) -> tuple[int, ...]:
    """The shape, for a choice that is right either way: a symbolic size gives its example, and no guard."""
    if type(x) is Tensor and not private.is_subclass_like(x):
        return x.shape
    return tuple(private.example_size(size, LONG_BATCH) for size in x.shape)


def per_matrix(flags: Tensor, rank: int) -> Tensor:
    """One flag for each matrix, shaped to broadcast against a batch of the given rank."""
    for _ in range(rank):
        flags = flags.unsqueeze(-1)
    return flags


def with_mapped_first(
    operands: Sequence[Tensor], dims: Sequence[int | None], ranks: Sequence[int]
) -> tuple[list[Tensor], int]:
    """The operands that have ranks, with vmap's dimension as the outermost one of their batch; and how many
    dimensions that batch has besides."""
    triples = list(zip(operands, dims, ranks, strict=False))
    depth = max(x.ndim - rank - (dim is not None) for x, dim, rank in triples)
    moved = []
    for x, dim, rank in triples:
        if dim is not None:
            x = x.movedim(dim, 0)
            while x.ndim < 1 + depth + rank:
                x = x.unsqueeze(1)
        moved.append(x)
    return moved, depth
