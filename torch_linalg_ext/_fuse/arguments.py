"""A call's arguments and results, under torch.vmap's rules for `in_dims` and `out_dims`."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch import private
from .closure import is_setting
from .graph import Slot


class Arguments(NamedTuple):
    tensors: list[Tensor]  # those that are mapped have that dimension first
    count: Any  # of the items
    leaves: tuple[Any, ...]  # for a tensor, its item's shape and dtype and whether all share it; else None
    structure: Any  # None if the leaves are the positional arguments
    others: list[Any]  # the leaves that are not tensors

    def signature(self) -> Any:
        """What decides which trace serves the call."""
        return self.leaves, self.structure, torch.get_default_dtype(), *map(_identity, self.others)

    def slots(self) -> list[Slot]:
        return [Slot(*leaf[:2]) for leaf in self.leaves if leaf]

    def shared(self) -> tuple[bool, ...]:
        return tuple(leaf[2] for leaf in self.leaves if leaf)

    def rebuilt(self, tensors: Sequence[Tensor]) -> Any:
        """The positional and keyword arguments, with other tensors."""
        sources = iter(tensors), iter(self.others)
        given = [next(sources[leaf is None]) for leaf in self.leaves]
        return (given, {}) if self.structure is None else private.tree_unflatten(given, self.structure)


def _identity(x: Any) -> tuple[Any, ...]:
    """repr tells 1 from 1.0 and True, and 0.0 from -0.0, and finds NaN equal to itself."""
    return (type(x), repr(x)) if is_setting(x) else (id(x),)


def flatten(args: tuple[Any, ...], kwargs: dict[str, Any], in_dims: Any) -> Arguments | None:
    """None if torch.vmap would refuse the arguments."""
    given: Sequence[Any] = args
    dims, structure = (in_dims,) * len(args) if isinstance(in_dims, int) else in_dims, None
    is_flat = not kwargs and isinstance(dims, tuple) and len(dims) == len(args)
    for x in args:
        is_flat = is_flat and isinstance(x, Tensor)
    if not is_flat:
        given, structure = private.tree_flatten((args, kwargs))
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
    return None if count is None else Arguments(tensors, count, tuple(leaves), structure, others)


def output_dims(out_dims: Any, structure: Any, slots: Sequence[Slot]) -> list[int] | None:
    """Where each output's batch goes. None unless every one is an int that is in range."""
    if structure.is_leaf() and isinstance(out_dims, tuple) and len(out_dims) == 1:
        (out_dims,) = out_dims
    dims = private.broadcast_to_structure(out_dims, structure)
    fits = dims is not None and all(
        isinstance(dim, int) and -len(shape) - 1 <= dim <= len(shape)
        for dim, (shape, _) in zip(dims, slots, strict=True)
    )
    return dims if fits else None
