"""Ops that move entries. Views need no rule: they share their base's scalars."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..arrays import Array, offsets, row_major
from ..limits import Unsupported
from ..numbers import Number, Real
from ..scalars import ONE, ZERO
from .table import Step, rule


@rule(
    "cat stack flip roll repeat tril triu diag_embed block_diag select_backward slice_backward "
    "diagonal_backward select_scatter slice_scatter diagonal_scatter"
)
def _moved(step: Step, *args: Any, **kwargs: Any) -> Array:
    """Torch's own op moves the entries' numbers in a list, in which entry 0 is zero."""
    pool = step.array(0)

    def numbered(x: Any) -> Any:
        nonlocal pool
        if isinstance(x, Array):
            first = len(pool.words) // (1 + step.dtype.is_complex)
            pool.words.extend(step.array(x).words)
            return torch.arange(first, first + math.prod(x.shape)).view(x.shape)
        return list(map(numbered, x)) if isinstance(x, list) else x

    return pool.take(step.shape, step.op(*map(numbered, args), **kwargs).flatten().tolist())


@rule("constant_pad_nd")
def _padded(step: Step, x: Array, pad: Sequence[int], value: Any = 0) -> Array:
    places = step.op(torch.arange(1, 1 + math.prod(x.shape)).view(x.shape), pad)
    return x._replace(words=step.array(value).words + x.words).take(step.shape, places.flatten().tolist())


class _Index(NamedTuple):
    number: Real
    size: int
    stride: int


class _Place(NamedTuple):
    """Where an entry lies: at `start`, plus each index times its stride. Indices may depend on the item."""

    start: int
    indices: Sequence[_Index]
    wraps: bool = False  # whether negative indices count from the end

    def candidates(self, step: Step) -> Iterator[tuple[int, Real]]:
        """Each place that it may be, and the condition for that. Eager mode raises for one out of range."""
        choices = []
        for number, size, stride in self.indices:
            if number.value is not None and -size * self.wraps <= number.value < size:
                choices.append([(int(number.value) % size * stride, Real(step.scalars, ONE))])
                continue
            number = (number < 0).choose(number + size, number) if self.wraps else number
            step.scalars.guard(((number < 0) | (number >= size)).scalar)
            choices.append([(i * stride, number.equals(i)) for i in range(size)])
        for choice in itertools.product(*choices):
            condition = Real(step.scalars, ONE)
            for _, holds in choice:
                condition = condition & holds
            step.scalars.spend(1)
            yield self.start + sum(offset for offset, _ in choice), condition


def _read(step: Step, x: Array, places: Sequence[_Place]) -> Array:
    numbers, result = x.numbers(), []
    for place in places:
        found: Number = Real(step.scalars, ZERO)
        for offset, condition in place.candidates(step):
            found = condition.choose(numbers[offset], found)
        result.append(found)
    return step.result(result)


def _written(step: Step, x: Array, places: Sequence[_Place], values: Array, accumulate: bool) -> Array:
    numbers = x.numbers()
    for place, value in zip(places, values.numbers(), strict=True):
        for offset, condition in place.candidates(step):
            old = numbers[offset]
            numbers[offset] = old + condition.choose(value, 0) if accumulate else condition.choose(value, old)
    if step.dtype == torch.bool:
        numbers = [y.differs(0) for y in numbers]
    return step.result(numbers).checked() if accumulate else step.result(numbers)


def _along(x: Array, dim: int, index: Array) -> list[_Place]:
    """The places of `gather` and `scatter`."""
    if not index.words:
        return []
    shape = x.shape or (1,)
    dim, strides = dim % len(shape), row_major(shape)
    starts = offsets(index.shape or (1,), tuple(0 if d == dim else s for d, s in enumerate(strides)))
    return [
        _Place(start, [_Index(number, shape[dim], strides[dim])])
        for start, number in zip(starts, index.numbers(), strict=True)
    ]


def _spread(index: Array, dim: int, shape: tuple[int, ...]) -> Array:
    """The vector of `index_select` as the index of `gather`."""
    ones = (1,) * (len(shape) - 1 - dim % len(shape)) if shape else ()
    return index._replace(shape=(len(index.words), *ones)).expand(shape or (1,))


@rule("gather")
def _gather(step: Step, x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    return _read(step, x, _along(x, dim, index))


@rule("index_select")
def _index_select(step: Step, x: Array, dim: int, index: Array) -> Array:
    return _gather(step, x, dim, _spread(index, dim, step.shape))


@rule("scatter.src scatter.value scatter_add")
def _scatter(step: Step, x: Array, dim: int, index: Array, source: Any) -> Array:
    values = step.array(source)
    if not index.words:
        return x
    if values.shape:
        values = values.take(index.shape, offsets(index.shape or (1,), row_major(values.shape)))
    accumulate = step.op is torch.ops.aten.scatter_add.default
    return _written(step, x, _along(x, dim, index), values.expand(index.shape), accumulate)


def _advanced(x: Array, indices: Sequence[Array | None]) -> tuple[tuple[int, ...], list[_Place]]:
    """The shape and places of x[indices]. Torch's own indexing says where each index's entries go."""
    given: list[Array | None] = []
    for index in indices:
        if index is not None and index.dtype in (torch.bool, torch.uint8):
            if not index.is_constant():
                raise Unsupported("a mask that depends on the item has no fixed shape; use torch.where")
            columns = index.values().nonzero().T.tolist()
            given += [Array.of_values(x.scalars, (len(c),), torch.int64, c) for c in columns]
        else:
            given.append(index)
    strides = row_major(x.shape)
    zeros = [None if index is None else torch.zeros(index.shape, dtype=torch.int64) for index in given]
    starts = torch.ops.aten.index(torch.arange(math.prod(x.shape)).view(x.shape), zeros)
    columns = []
    for dim, index in enumerate(given):
        if index is not None:
            count, numbers = len(index.words), index.numbers()
            probe = torch.arange(count).view(count, *[1] * (len(x.shape) - 1 - dim))
            probe = probe.expand(*x.shape[:dim], count, *x.shape[dim + 1 :])
            own = [torch.arange(count).view(index.shape) if d == dim else z for d, z in enumerate(zeros)]
            entries = torch.ops.aten.index(probe, own).flatten().tolist()
            columns.append([_Index(numbers[entry], x.shape[dim], strides[dim]) for entry in entries])
    rows = zip(starts.flatten().tolist(), *columns, strict=True)
    return tuple(starts.shape), [_Place(start, rest, True) for start, *rest in rows]


@rule("index.Tensor _unsafe_index")
def _index(step: Step, x: Array, indices: Sequence[Array | None]) -> Array:
    return _read(step, x, _advanced(x, indices)[1])


@rule("index_put _unsafe_index_put _index_put_impl")
def _index_put(
    step: Step,
    x: Array,
    indices: Sequence[Any],
    values: Array,
    accumulate: bool = False,
    unsafe: bool = False,
) -> Array:
    shape, places = _advanced(x, indices)
    return _written(step, x, places, step.array(values).expand(shape), accumulate)
