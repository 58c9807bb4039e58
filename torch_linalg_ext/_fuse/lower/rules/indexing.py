"""Gathers and scatters: loads, stores and additions at addresses that may depend on the item."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...._dispatch import private
from ...._dispatch.shapes import broadcast_shapes
from ...form.nodes import INT, POSITION
from ...graph import HALVES, word_dtype
from ...limits import Unsupported
from ...sizes import axis_of, without
from ..arrays import Array, offsets, row_major
from ..contents import Stored, Summed, Term, choices, pairs
from ..memory import Memory, stand_in
from ..numbers import Real
from .table import RULES, Call, rule

_MOST_CHOICES = 16  # to this many places, a write at a computed address is a choice in each of them


class _Pick(NamedTuple):
    """Which entries of a tensor an op reads or writes, as a tensor of some shape."""

    shape: tuple[int, ...]
    dims: Sequence[int | None]  # for each dimension of that shape, the tensor's that it runs along
    indices: Sequence[tuple[int, Tensor]]  # for the tensor's other dimensions; they broadcast to the shape
    wraps: bool = False  # whether a negative index counts from the end

    def addresses(
        self, memory: Memory, sizes: Sequence[int], strides: Sequence[int]
    ) -> Iterator[tuple[int, list[Term]]]:
        """For each entry, or each POSITION along the shape's long dimension. Eager mode raises for an index
        that is out of range."""
        b, axis = memory.b, axis_of(self.shape)
        b.length = 0 if axis is None else self.shape[axis]
        steps = tuple(0 if dim is None else strides[dim] for dim in self.dims)
        along = [] if axis is None or not steps[axis] else [Term(POSITION, steps[axis], b.length)]
        columns = [memory.read(index.expand(self.shape), axis).to(INT).numbers() for _, index in self.indices]
        for start, *numbers in zip(offsets(without(self.shape, axis), steps), *columns, strict=True):
            terms = list(along)
            for (dim, _), number in zip(self.indices, numbers, strict=True):
                number = (number < 0).choose(number + sizes[dim], number) if self.wraps else number
                b.guard(((number < 0) | (number >= sizes[dim])).scalar)
                if number.value is None:
                    terms.append(Term(number.scalar, strides[dim], sizes[dim]))
                elif 0 <= number.value < sizes[dim]:
                    start += number.value * strides[dim]
            yield start, terms


def _read(call: Call, x: Tensor, pick: _Pick) -> None:
    memory, (y,), axis = call.memory, call.results, axis_of(pick.shape)
    x = x.reshape(x.shape or (1,))
    found = pick.addresses(memory, x.shape, x.stride())
    words = [word for start, terms in found for word in memory.entry(x, x.storage_offset() + start, terms)]  # type: ignore[arg-type]
    memory.write(y, Array(memory.b, without(y.shape, axis), x.dtype, words), axis)


def _write(call: Call, x: Tensor, pick: _Pick, values: Any, accumulate: bool) -> None:
    memory, b, (y,), axis = call.memory, call.memory.b, call.results, axis_of(pick.shape)
    sizes, parts, dtype = x.shape or (1,), 1 + y.is_complex(), word_dtype(y.dtype)
    values = memory.read(values.expand(pick.shape), axis) if isinstance(values, Tensor) else values
    words = call.step(None).array(values).expand(without(pick.shape, axis)).words
    writes = [
        (start * parts + part, [term._replace(stride=term.stride * parts) for term in terms])
        for start, terms in pick.addresses(memory, sizes, row_major(sizes))
        for part in range(parts)
    ]
    most = max((math.prod(term.size for term in terms) for _, terms in writes), default=1)
    is_short = axis is None and axis_of(sizes) is None
    if is_short and (most <= _MOST_CHOICES or y.dtype in HALVES):
        every = memory.read(x).words
        for (start, terms), word in zip(writes, words, strict=True):
            for place, condition in choices(b, start, terms):
                new = b.apply("add", every[place], word) if accumulate else word
                every[place] = b.apply("select", condition, new, every[place])
        return memory.write(y, Array(b, tuple(y.shape), y.dtype, every))

    # Integers of any size are added in int64, which wraps as they do once it is cut to their size.
    own = INT if accumulate and not dtype.is_floating_point else dtype
    buffer = b.buffer("scratch", own, y.numel() * parts, accumulates=accumulate)
    result, length = stand_in(y.shape, y.dtype), 0 if axis is None else pick.shape[axis]
    if accumulate:
        memory.assign(result, x)
        result, earlier = memory.split_sum(result)
    else:
        memory.store(buffer, x)
    after = list(buffer.writes)
    for (start, terms), word in zip(writes, words, strict=True):
        b.write(buffer, start, pairs(terms), b.convert(word, own), length, after=after)
        after = after if accumulate or length else buffer.writes[-1:]
    memory.set(
        result, Summed(memory.content(result), [*earlier, buffer]) if accumulate else Stored(b, buffer)
    )
    if y.dtype in HALVES:
        return memory.write(y, memory.read(result, axis_of(y.shape)), axis_of(y.shape))
    return memory.assign(y, result)


def _by_entries(x: Tensor, dim: int, index: Tensor) -> _Pick:
    """As `gather` and `scatter` pick."""
    shape = tuple(index.shape) or (1,)
    dim %= len(shape)
    return _Pick(shape, [None if d == dim else d for d in range(len(shape))], [(dim, index)])


def _by_slices(x: Tensor, dim: int, index: Tensor, wraps: bool = False) -> _Pick:
    """As `index_select` picks, with an index of any shape in the place of the dimension."""
    sizes = tuple(x.shape) or (1,)
    dim %= len(sizes)
    after = range(dim + 1, len(sizes))
    dims = [*range(dim), *[None] * index.ndim, *after]
    shape = (*sizes[:dim], *index.shape, *sizes[dim + 1 :])
    return _Pick(shape, dims, [(dim, index[(..., *[None] * len(after))])], wraps)


def _advanced(memory: Memory, x: Tensor, indices: Sequence[Tensor | None]) -> _Pick:
    """As x[indices] picks."""
    given: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            given.append(index)
        elif memory.is_constant(index):
            given += [column.clone() for column in memory.values(index).nonzero().T]
        else:
            raise Unsupported("a mask that depends on the item has no fixed shape", "use torch.where")
    picked = {dim: index for dim, index in enumerate(given) if index is not None}
    others = [dim for dim in range(x.ndim) if dim not in picked]
    block = broadcast_shapes(*(index.shape for index in picked.values()))
    place = min(picked) if max(picked) - min(picked) < len(picked) else 0  # first, unless they are adjacent
    before, after = others[:place], others[place:]
    shape = (*(x.shape[dim] for dim in before), *block, *(x.shape[dim] for dim in after))
    spread = [(dim, index[(..., *[None] * len(after))]) for dim, index in picked.items()]
    return _Pick(shape, [*before, *[None] * len(block), *after], spread, True)


@rule("gather")
def _gather(call: Call, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> None:
    _read(call, x, _by_entries(x, dim, index) if index.numel() else _Pick((0,), [None], []))


@rule("index_select")
def _index_select(call: Call, x: Tensor, dim: int, index: Tensor) -> None:
    _read(call, x, _by_slices(x, dim, index.view(-1)))


@rule("embedding")
def _embedding(
    call: Call, table: Tensor, index: Tensor, padding: int = -1, scale: bool = False, sparse: bool = False
) -> None:
    if scale or sparse:
        raise Unsupported("scale_grad_by_freq and sparse are not supported", "leave them off")
    _read(call, table, _by_slices(table, 0, index))


@rule("embedding_dense_backward")
def _embedding_backward(call: Call, g: Tensor, index: Tensor, rows: int, padding: int, scale: bool) -> None:
    memory, (y,), axis = call.memory, call.results, axis_of(g.shape)
    is_padding = (i.equals(padding) for i in memory.read(index.unsqueeze(-1).expand(g.shape), axis).numbers())
    terms = [
        Real.choose(skips, 0, x) for skips, x in zip(is_padding, memory.read(g, axis).numbers(), strict=True)
    ]
    g = memory.tensor(Array.of(memory.b, without(g.shape, axis), g.dtype, terms), g.shape, axis)
    _write(call, torch.zeros_like(y), _by_slices(y, 0, index), g, True)


@rule("index.Tensor _unsafe_index")
def _index(call: Call, x: Tensor, indices: Sequence[Tensor | None]) -> None:
    _read(call, x, _advanced(call.memory, x, indices))


@rule("scatter.src scatter.value scatter_add")
def _scatter(call: Call, x: Tensor, dim: int, index: Tensor, source: Any) -> None:
    if not index.numel():
        return call.memory.assign(call.results[0], x)
    if isinstance(source, Tensor) and source.ndim:
        source = source[tuple(slice(size) for size in index.shape or (1,))]
    return _write(call, x, _by_entries(x, dim, index), source, private.op_name(call.op)[0] == "scatter_add")


@rule("index_add index_copy index_fill")
def _by_index(call: Call, x: Tensor, dim: int, index: Tensor, source: Any, alpha: Any = 1) -> None:
    name = private.op_name(call.op)[0]
    if alpha != 1:
        source, given = stand_in(source.shape, source.dtype), source
        RULES["mul"](call._replace(results=[source]), given, alpha)
    _write(call, x, _by_slices(x, dim, index.view(-1), name == "index_fill"), source, name == "index_add")


@rule("index_put _unsafe_index_put _index_put_impl")
def _index_put(
    call: Call,
    x: Tensor,
    indices: Sequence[Any],
    values: Tensor,
    accumulate: bool = False,
    unsafe: bool = False,
) -> None:
    pick = _advanced(call.memory, x, indices)
    _write(call, x, pick, values[(0,) * max(values.ndim - len(pick.shape), 0)], accumulate)
