"""Serves a batch of cotangents one at a time, under either of torch's vmaps, with autograd's graph kept."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..._dispatch import private

PullBack = Callable[[Sequence[Tensor]], Sequence[Any]]  # it may return None for a gradient


def by_rows(function: PullBack, given: Sequence[Tensor]) -> Sequence[Any]:
    """function(given), which sees no batch and no transform."""
    if any(map(private.is_batched, given)):
        return _ByRows.apply(function, *given)
    if any(map(private.is_legacy_batched, given)):
        inner, dims, wrapped = private.without_legacy_batch(list(given))
        return [y if y is None else wrapped(y) for y in _stacked(function, inner, dims)]
    with private.cleared_transforms():
        return function(given)


def _stacked(function: PullBack, given: Sequence[Tensor], dims: Sequence[int | None]) -> list[Any]:
    count = next(x.shape[dim] for x, dim in zip(given, dims, strict=True) if dim is not None)
    columns = [[x] * count if dim is None else x.unbind(dim) for x, dim in zip(given, dims, strict=True)]
    rows = map(functools.partial(by_rows, function), zip(*columns, strict=True))
    return [None if column[0] is None else torch.stack(column) for column in zip(*rows, strict=True)]


class _ByRows(torch.autograd.Function):
    """Only its rule for torch.vmap runs, since an argument always has a batch."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Any, function: PullBack, *given: Tensor) -> Any:
        found = _stacked(function, given, in_dims[1:])
        return tuple(found), tuple(None if y is None else 0 for y in found)
