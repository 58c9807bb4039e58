"""Exact Jacobians and Hessians, without the terms that are zero.

Forward mode along the axes multiplies every term of a model by the zeros of the identity, which costs a
factor of the number of unknowns, and spreads NaN from one infinite derivative over its row. Here each unknown
is a leaf of its own, so that autograd visits only the terms that it enters. Column j of the Jacobian J is
then the gradient of (J^T v)_j with respect to v.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._dispatch import private

Function = Callable[[Tensor], Tensor]
_EDITS = ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__")


class _Entries(TorchFunctionMode):
    """Indexing or unpacking a vector that `stacked` has made gives the very tensors that went into it."""

    def __init__(self) -> None:
        super().__init__()
        self._made: dict[int, tuple[Tensor, Sequence[Tensor]]] = {}
        self._is_stale = False

    def stacked(self, entries: Sequence[Tensor]) -> Tensor:
        x = torch.stack(list(entries))
        self._made[id(x)] = x, entries
        return x

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in _EDITS or (name.endswith("_") and not name.endswith("__")):
            if args and any(args[0] is y for x, entries in self._made.values() for y in (x, *entries)):
                raise RuntimeError("optimize: fn must not edit x in place; let it clone x first")
            self._is_stale = True  # it may have edited a view of x
        if args and id(args[0]) in self._made and not (kwargs or self._is_stale):
            x, entries = self._made[id(args[0])]
            index = args[-1]
            if name == "unbind" and args[1:] in ((), (0,), (-1,)):
                return tuple(entries)
            if name == "__getitem__" and type(index) is int and -len(x) <= index < len(x):
                return entries[index]
            if name == "__getitem__" and _is_plain_slice(index) and entries[index]:
                return self.stacked(entries[index])
        return function(*args, **(kwargs or {}))


def _is_plain_slice(index: Any) -> bool:
    return (
        type(index) is slice
        and index.step is None
        and {type(index.start), type(index.stop)} <= {int, type(None)}
    )


def _applied(function: Function, leaves: Sequence[Tensor]) -> Tensor:
    entries = _Entries()
    x = entries.stacked(leaves)
    with entries:
        return function(x)


def _rows(level: private.GradLevel, scalars: Sequence[Tensor], wrt: Sequence[Tensor]) -> list[list[Tensor]]:
    return [level.gradients(y, torch.ones_like(y), wrt) for y in scalars]


def with_jacobian(function: Function, x: Tensor) -> tuple[Tensor, Tensor]:
    """function(x), and the transpose of its Jacobian. Both are constants."""
    with private.grad_level() as level:
        leaves = [level.leaf(entry) for entry in x.unbind()]
        y = _applied(function, leaves)
        v = level.leaf(torch.zeros(y.shape, dtype=y.dtype, device=y.device))
        J = torch.stack([column for (column,) in _rows(level, level.gradients(y, v, leaves), [v])])
        return level.value(y.detach()), level.value(J.detach())


def pulled_back(function: Function, x: Tensor, weights: Callable[[Tensor], Tensor]) -> Tensor:
    """J^T weights(function(x)), which can be differentiated further."""
    with private.grad_level() as level:
        leaves = [level.leaf(entry) for entry in x.unbind()]
        y = _applied(function, leaves)
        return level.value(torch.stack(level.gradients(y, weights(y), leaves)))


def weighted_hessian(function: Function, x: Tensor, weights: Tensor) -> Tensor:
    """Of weights . function(x), as a constant."""
    with private.grad_level() as level:
        leaves = [level.leaf(entry) for entry in x.unbind()]
        rows = _rows(level, level.gradients(_applied(function, leaves), weights, leaves), leaves)
        return level.value(torch.stack([torch.stack(row) for row in rows]).detach())
