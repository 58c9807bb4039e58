"""A user's function with its batch of arguments, and the checks that all the solvers share."""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._dispatch import private
from .._dispatch.checks import check_dense
from .._fuse.function import fuse
from .._fuse.suspension import current
from .jacobian import Function

_MOST_EVALUATIONS = 2**31 - 1


class Problem:
    def __init__(
        self, op: str, fn: Callable[..., Tensor], x0: Tensor, args: Sequence[Any], in_dims: Any
    ) -> None:
        if not callable(fn):
            raise TypeError(f"{op}: fn must be callable, but got {type(fn).__name__}")
        if not isinstance(x0, Tensor):
            raise TypeError(f"{op}: x0 must be a tensor, but got {type(x0).__name__}")
        check_dense(op, "x0", x0)
        if x0.dtype not in (torch.float32, torch.float64):
            raise TypeError(f"{op}: x0 must be float32 or float64, but got {x0.dtype}")
        if x0.ndim == 0 or 0 in x0.shape[1:]:
            raise ValueError(
                f"{op}: x0 must have the batch first, then any unknowns, but has shape {tuple(x0.shape)}"
            )
        if not isinstance(args, (tuple, list)):
            raise TypeError(f"{op}: args must be a tuple, but got {type(args).__name__}")
        self.op, self.fn, self.args, self.shape = op, fn, tuple(args), x0.shape
        self.x0 = x0.detach().reshape(len(x0), math.prod(x0.shape[1:]))
        self.in_dims = self._checked_dims(tuple(in_dims) if isinstance(in_dims, list) else in_dims)

    def _checked_dims(self, in_dims: Any) -> Any:
        leaves, structure = private.tree_flatten(self.args)
        dims = private.broadcast_to_structure(in_dims, structure)
        if dims is None or not all(dim is None or isinstance(dim, int) for dim in dims):
            raise ValueError(
                f"{self.op}: in_dims must be an int, None, or a tuple with one for each of the "
                f"{len(self.args)} args, but it is {in_dims!r}"
            )
        for x, dim in zip(leaves, dims, strict=True):
            if dim is not None and not isinstance(x, Tensor) and getattr(x, "ndim", 0) > 0:
                raise TypeError(f"{self.op}: a batched argument must be a tensor, but got {type(x).__name__}")
        dims = [dim if isinstance(x, Tensor) else None for x, dim in zip(leaves, dims, strict=True)]
        for x, dim in zip(leaves, dims, strict=True):
            if dim is not None and not (-x.ndim <= dim < x.ndim and x.shape[dim] == self.shape[0]):
                raise ValueError(
                    f"{self.op}: x0 has a batch of {self.shape[0]}, but dimension {dim} of an argument "
                    f"of shape {tuple(x.shape)} does not; give in_dims None for one that all items share"
                )
        return private.tree_unflatten(dims, structure)

    def pair(self, name: str, pair: Any) -> tuple[Tensor, Tensor]:
        """Two numbers or tensors, each broadcast to be like x0."""
        shape = (len(pair),) if isinstance(pair, (tuple, list)) else getattr(pair, "shape", ())
        if tuple(shape[:1]) != (2,):
            raise TypeError(f"{self.op}: {name} must be a pair (lower, upper)")
        ends = []
        for end in pair:
            end = self._tensor(name, end)
            sizes = zip(reversed(end.shape), reversed(self.shape), strict=False)
            if end.ndim > len(self.shape) or any(own not in (1, size) for own, size in sizes):
                raise ValueError(
                    f"{self.op}: {name} of shape {tuple(end.shape)} cannot broadcast to {tuple(self.shape)}"
                )
            ends.append(end.expand(self.shape).reshape(self.x0.shape))
        return ends[0], ends[1]

    def _tensor(self, name: str, data: Any) -> Tensor:
        if data is None:
            raise TypeError(f"{self.op}: {name} must hold numbers or tensors, not None; no limit is inf")
        if isinstance(data, (tuple, list)) and not all(isinstance(x, numbers.Real) for x in data):
            # as_tensor would cut the tensors in a list off from autograd.
            return torch.stack([self._tensor(name, x) for x in data])
        return torch.as_tensor(data, dtype=self.x0.dtype, device=self.x0.device)

    def tolerance(self, name: str, value: Any) -> float:
        if value is not None and not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
            raise ValueError(
                f"{self.op}: {name} must be None or a number that is not negative, but it is {value!r}"
            )
        return float(value or 0)

    def limit(self, max_nfev: Any) -> int:
        if max_nfev is not None and not (
            isinstance(max_nfev, numbers.Integral) and 0 < int(max_nfev) <= _MOST_EVALUATIONS
        ):
            raise ValueError(
                f"{self.op}: max_nfev must be None or a positive integer, but it is {max_nfev!r}"
            )
        return int(max_nfev or 200 * (self.x0.shape[1] + 1))

    def for_each(self, solver: Callable[..., Any], *operands: Tensor, **options: Any) -> Any:
        """solver(function, *operands, **options) for each item, whose function maps a vector to a vector."""
        op, fn, shape = self.op, self.fn, tuple(self.shape[1:])

        def item(args: tuple[Any, ...], *operands: Tensor) -> Any:
            return solver(lambda x: _flat(op, fn(_shaped(x, shape), *args), x), *operands, **options)

        # fuse keeps one history of traces for each name.
        code = getattr(fn, "__code__", None)
        name = f"{code.co_name}, line {code.co_firstlineno}" if code else type(fn).__name__
        item.__name__ = f"{op}({name}).{solver.__name__.lstrip('_')}"
        with torch.autocast("cuda" if self.x0.is_cuda else "cpu", enabled=False):  # it needs all its digits
            return fuse(item, (self.in_dims, *[0] * len(operands)))(self.args, *operands)

    def constants(self, solver: Callable[..., Any], *operands: Tensor, **options: Any) -> tuple[Any, bool]:
        """`for_each` without derivatives, and whether autograd may be following anything that it has read."""

        def witnessed(function: Function, x: Tensor, *rest: Tensor, **options: Any) -> Any:
            with torch.no_grad():
                results = solver(function, x, *rest, **options)
            return results, function(x)[:0].sum()  # which costs nothing

        witnessed.__name__ = solver.__name__
        with private.set_forward_grad_enabled(False):
            results, witness = self.for_each(witnessed, *(x.detach() for x in operands), **options)
        leaves, structure = private.tree_flatten(results)
        detached = private.tree_unflatten([y.detach() for y in leaves], structure)
        return detached, _may_be_differentiated(witness, *operands)


def _shaped(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return x if len(shape) == 1 else x.reshape(shape) if shape else x[0]


def _flat(op: str, y: Any, x: Tensor) -> Tensor:
    if not isinstance(y, Tensor) or not y.is_floating_point() or y.numel() == 0:
        found = f"a {y.dtype} tensor of shape {tuple(y.shape)}" if isinstance(y, Tensor) else type(y).__name__
        raise TypeError(f"{op}: fn must return a tensor of real residuals, but it returns {found}")
    if y.dtype.itemsize < x.dtype.itemsize:
        raise TypeError(f"{op}: x0 is {x.dtype}, but fn returns {y.dtype}; give its data x0's dtype")
    return y.flatten().to(x.dtype)


def _may_be_differentiated(*tensors: Tensor) -> bool:
    if current.recorder is not None or private.in_dual_level():
        return True
    return torch.is_grad_enabled() and any(map(private.levels_with_grad, tensors))
