"""A call's arguments and results, under torch.vmap's rules for `in_dims` and `out_dims`."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch import private

SUM = "sum"  # as an `out_dims`


class Arguments(NamedTuple):
    tensors: list[Tensor]  # those that are mapped have that dimension first
    count: Any  # of the items
    leaves: tuple[Any, ...]  # for a tensor, its item's shape and dtype and whether all share it; else None
    structure: Any  # None if the leaves are the positional arguments
    others: list[Any]  # the leaves that are not tensors
    is_as_passed: bool = False  # whether `tensors` are the positional arguments themselves

    def shared(self) -> tuple[bool, ...]:
        return tuple(leaf[2] for leaf in self.leaves if leaf)

    def rebuilt(self, tensors: Sequence[Tensor], others: Sequence[Any]) -> Any:
        """The positional and keyword arguments, with other leaves."""
        sources = iter(tensors), iter(others)
        given = [next(sources[leaf is None]) for leaf in self.leaves]
        return (given, {}) if self.structure is None else private.tree_unflatten(given, self.structure)


def flatten(args: tuple[Any, ...], kwargs: dict[str, Any], in_dims: Any) -> Arguments | None:
    """None if torch.vmap would refuse the arguments."""
    given: Sequence[Any] = args
    dims, structure = (in_dims,) * len(args) if isinstance(in_dims, int) else in_dims, None
    is_flat = not kwargs and isinstance(dims, tuple) and len(dims) == len(args)
    for x in args:
        is_flat = is_flat and isinstance(x, Tensor)
    if not is_flat:
        # Like torch.vmap, it hands on a keyword's container itself, which the function may change.
        whole = {} if torch.compiler.is_dynamo_compiling() else kwargs
        given, structure = private.tree_flatten((args, {**kwargs, **dict.fromkeys(whole, 0)}))
        given = [*given[: len(given) - len(whole)], *whole.values()]
        dims = private.broadcast_to_structure((in_dims, None), structure)
        if dims is None or not isinstance(in_dims, (int, tuple)):
            return None

    leaves: list[Any] = []
    tensors, others, count = [], [], None
    for x, dim in zip(given, dims, strict=True):
        if not isinstance(x, Tensor):
            if dim is not None:
                return None
            leaves.append(None)
            others.append(x)
            continue
        if dim is None:
            shape = x.shape
        else:
            if not isinstance(dim, int) or not -x.ndim <= dim < x.ndim:
                return None
            x = x.movedim(dim, 0) if dim else x
            shape = x.shape
            if count is not None and shape[0] != count:
                return None
            count, shape = shape[0], shape[1:]
        tensors.append(x)
        leaves.append((tuple(map(operator.index, shape)), x.dtype, dim is None))
    if count is None:
        return None
    return Arguments(tensors, count, tuple(leaves), structure, others, is_flat and not any(dims))


def output_dims(out_dims: Any, structure: Any) -> list[Any] | None:
    """For each output, where its batch goes; None unless they fit."""
    if structure.is_leaf() and isinstance(out_dims, tuple) and len(out_dims) == 1:
        (out_dims,) = out_dims
    return private.broadcast_to_structure(out_dims, structure)
