"""What a rule is, and how each kind of op follows a long dimension."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ...._dispatch import private
from ...form.builder import Builder
from ...form.nodes import DOUBLE
from ...graph import HALVES, map_tensors
from ...sizes import axis_of, without
from ..arrays import Array
from ..memory import Memory
from ..numbers import Complex, Number, Real


class Call(NamedTuple):
    """Of an op, with torch's own outputs, for their shapes, dtypes and strides."""

    op: Any
    memory: Memory
    results: list[Tensor]
    operands: tuple[Any, ...]

    def step(self, axis: int | None, length: int = 0) -> "Step":
        y = self.results[0]
        self.memory.b.length = length if axis is None else y.shape[axis]
        return Step(self.op, self.memory.b, without(y.shape, axis), y.dtype, self.operands, length)

    def deliver(self, made: Any, axis: int | None) -> None:
        for y, array in zip(self.results, [made] if isinstance(made, Array) else made, strict=True):
            self.memory.write(y, array.expand(without(y.shape, axis)), axis)


class Step(NamedTuple):
    """A call on arrays, with the shape and dtype of its first output."""

    op: Any
    b: Builder
    shape: tuple[int, ...]
    dtype: torch.dtype
    operands: tuple[Any, ...]  # the arguments as tensors, whose values mean nothing
    length: int = 0  # of a long dimension that the op reduces

    def result(self, numbers: Sequence[Number], dtype: torch.dtype | None = None) -> Array:
        return Array.of(self.b, self.shape, dtype or self.dtype, numbers)

    def array(self, x: Any, dtype: torch.dtype | None = None) -> Array:
        """An argument, which may be a Python number, in the output's dtype or another."""
        dtype = dtype or self.dtype
        return x.to(dtype) if isinstance(x, Array) else Array.of_values(self.b, (), dtype, [x]).rounded()

    def unrounded(self, x: Any, dtype: torch.dtype) -> Array:
        """`array`, but a number beside 16-bit floats keeps float32's digits, as in torch's products."""
        return self.array(x, torch.float32 if dtype in HALVES else dtype)

    def folded(self, name: str, line: Sequence[Real]) -> Real:
        """A whole line of a reduction, combined by an elementwise op."""
        scalar = self.b.tree(name, [x.scalar for x in line])
        return Real(self.b, self.b.reduce(name, scalar, self.length) if self.length else scalar)

    def total(self, line: Sequence[Number], dtype: torch.dtype) -> Number:
        """Given the dtype of its words."""
        if line and type(line[0]) is Complex:
            return Complex(self.total([x.re for x in line], dtype), self.total([x.im for x in line], dtype))
        return self.over_length(Real(self.b, self.b.total([x.scalar for x in line], dtype)))

    def over_length(self, x: Real) -> Real:
        """The error does not grow with the length: floats are summed in double, and doubles get back what
        rounding has lost, unless that is NaN because the sum is not finite."""
        if not self.length:
            return x
        total = self.folded("add", [x.to(DOUBLE) if x.dtype.is_floating_point else x]).to(x.dtype)
        if x.dtype is not DOUBLE:
            return total
        lost = self.folded("lost", [x])
        return total + Real(
            self.b, self.b.apply("select", lost.equals(lost).scalar, lost.scalar, self.b.constant(0, DOUBLE))
        )

    def count(self, line: Sequence[Number]) -> int:
        return len(line) * (self.length or 1)


# rule(call, *arguments) gives contents to the call's results. The arguments are torch's own.
RULES: dict[str, Callable[..., None]] = {}

_Rule = TypeVar("_Rule", bound=Callable[..., Any])


def rule(names: str, kind: Callable[..., None] | None = None) -> Callable[[_Rule], _Rule]:
    """Names are ATen's. One without an overload stands for all overloads.

    With a kind, the rule takes a Step and an Array for each tensor, and returns an Array for each output."""

    def register(function: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(names.split(), functools.partial(kind, function) if kind else function))
        return function

    return register


def aligned(axis: int | None, dims: int, shape: Sequence[int]) -> int | None:
    """The dimension of a shape that broadcasts to an axis of `dims` dimensions, unless it has size 1."""
    own = -1 if axis is None else axis - dims + len(shape)
    return own if own >= 0 and shape[own] > 1 else None


def pointwise(function: Callable[..., Any], call: Call, *args: Any, **kwargs: Any) -> None:
    y = call.results[0]
    axis = axis_of(y.shape)
    arrays, named = map_tensors(lambda x: call.memory.read(x, aligned(axis, y.ndim, x.shape)), (args, kwargs))
    call.deliver(function(call.step(axis), *arrays, **named), axis)


def _dims_of(call: Call, x: Tensor, args: Any, kwargs: dict[str, Any]) -> Sequence[int]:
    """Those that the op works along. None stands for all, as does an empty list but for `any` and `all`."""
    names = (argument.name for argument in private.schema_arguments(call.op))
    dims = (dict(zip(names, (x, *args), strict=False)) | kwargs).get("dim")
    if dims is None or (dims == [] and private.op_name(call.op)[0] not in ("any", "all")):
        return range(x.ndim)
    return [dim % max(x.ndim, 1) for dim in ([dims] if isinstance(dims, int) else dims)]


def reducing(function: Callable[..., Any], call: Call, x: Tensor, *args: Any, **kwargs: Any) -> None:
    dims, own = _dims_of(call, x, args, kwargs), axis_of(x.shape)
    axis = None if own is None or own in dims else own
    if axis is not None and call.results[0].ndim < x.ndim:
        axis -= sum(dim < axis for dim in dims)
    step = call.step(axis, x.shape[own] if own is not None and axis is None else 0)
    call.deliver(function(step, call.memory.read(x, own), *args, **kwargs), axis)


def by_lines(function: Callable[..., Any], call: Call, x: Tensor, dim: int, *args: Any) -> None:
    """For an op that maps each line along a dimension to another."""
    axis = axis_of(without(x.shape, dim % x.ndim)) if x.ndim else None
    call.deliver(function(call.step(axis), call.memory.read(x, axis), dim, *args), axis)
