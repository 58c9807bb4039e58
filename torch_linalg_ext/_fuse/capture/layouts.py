"""Whether a function's result depends on the strides of its tensors, which a trace does not know.

It does if Python reads them, or if an op such as `reshape`, which gives a view or a copy as the strides
allow, is followed by an edit on one side and a read on the other. The trace then holds only if those strides
follow from contiguous inputs, by ops whose results are laid out alike under torch.vmap.
"""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._dispatch import private
from ..._dispatch.inspection import PLAIN_TYPES
from ..graph import Graph, is_view
from ..limits import DependsOnStrides

VIEW_OR_COPY = ("view", "_reshape_alias", "alias", "clone", "_to_copy")  # what `reshape` and its like call
_KEEP_ORDER = ("clone", "_to_copy", "empty_like", "zeros_like", "ones_like", "full_like")
_KEEP_ROW_MAJOR = ("cat", "stack", "mm", "bmm")
_CONTIGUOUS = ("new_empty", "new_zeros", "new_ones", "new_full")


class Layout(NamedTuple):
    """Of a value, in the trace."""

    shape: Sequence[int]
    strides: Sequence[int]

    def is_row_major(self) -> bool:
        moving = [stride for size, stride in zip(*self, strict=True) if size > 1 and stride]
        return moving == sorted(moving, reverse=True)

    def is_contiguous(self) -> bool:
        dense = itertools.accumulate(reversed(self.shape), operator.mul, initial=1)
        return all(
            size < 2 or stride == wanted
            for size, stride, wanted in zip(self.shape[::-1], self.strides[::-1], dense, strict=False)
        )


def merges_dimensions(before: Sequence[int], after: Sequence[int]) -> bool:
    """If not, any strides allow a view."""
    old, new = (set(itertools.accumulate(shape, operator.mul, initial=1)) for shape in (before, after))
    return not old <= new


def _felt(graph: Graph, forks: Sequence[int], read_at: Sequence[tuple[int, int]]) -> Iterator[int]:
    """Those of some nodes for which it matters whether the result shares its operand's memory."""
    bits = {index: 1 << place for place, index in enumerate(forks)}
    roots, beyond = list(range(len(graph.owners))), [0] * len(graph.owners)  # the forks that lead to a value
    # For each root: its forks, those before which it has been edited, and those beyond which it has been.
    trees: dict[int, list[int]] = {}
    felt, extra = 0, dict[int, list[int]]()
    for value, end in read_at:
        extra.setdefault(end, []).append(value)

    def missed(values: Sequence[int]) -> int:
        found = 0
        for value in values:
            if tree := trees.get(roots[value]):
                found |= (tree[1] & beyond[value]) | (tree[2] & ~beyond[value])
        return found

    for index, (op, reads, makes) in enumerate(graph.nodes):
        felt |= missed([*(() if op and is_view(op) else reads), *extra.get(index, ())])
        if op is None or not (index in bits or is_view(op) or private.mutates(op)):
            continue
        root, own = roots[reads[0]], beyond[reads[0]]
        for value in makes:
            roots[value], beyond[value] = root, own | bits.get(index, 0)
        if index in bits:
            trees.setdefault(root, [0, 0, 0])[0] |= bits[index]
        elif private.mutates(op) and torch.Tag.inplace_view not in op.tags and (tree := trees.get(root)):
            tree[1] |= tree[0] & ~own
            tree[2] |= own
    felt |= missed([*graph.returned, *range(len(graph.inputs)), *extra.get(len(graph.nodes), ())])
    return (index for index in forks if felt & bits[index])


def _deciding_inputs(graph: Graph, layouts: Sequence[Layout], value: int) -> set[int] | None:
    """Whose being contiguous gives a value the strides that it has in the trace; None if nothing does."""
    makers = {made: index for index, node in enumerate(graph.nodes) for made in node.makes}
    seen, todo = {value}, [value]
    while todo:
        if (index := makers.get(todo.pop())) is None:
            continue
        (op, reads, _), kwargs = graph.nodes[index], graph.stored["nodes"][index][2]
        name = private.op_name(op)[0] if op else ""
        if not reads or name in _CONTIGUOUS or kwargs.get("memory_format") == {"torch": "contiguous_format"}:
            continue
        if is_view(op) or private.mutates(op) or name in _KEEP_ORDER:
            reads = reads[:1]
        elif not (torch.Tag.pointwise in op.tags or name in _KEEP_ROW_MAJOR) or not (
            all(layouts[x].is_row_major() for x in reads) or (len(reads) == 1 and name not in _KEEP_ROW_MAJOR)
        ):
            return None
        todo += set(reads) - seen
        seen.update(reads)
    inputs = seen - makers.keys()
    return inputs if all(layouts[i].is_contiguous() for i in inputs) else None


def contiguous_inputs(
    graph: Graph,
    layouts: Sequence[Layout],
    forks: dict[int, bool],
    asked: Sequence[tuple[int, str]],
    read_at: Sequence[tuple[int, int]],
) -> dict[int, str]:
    """The inputs that must be contiguous, each with the line that needs it. Raises if that is not enough.

    `forks` has the nodes that strides could turn from a view into a copy or back, each with whether torch
    would do that rather than raise. Python has `asked` for the strides of some values, and has read others
    after so many nodes."""
    asked = list(asked)
    for index in _felt(graph, list(forks), read_at) if graph.edits and forks else ():
        (op, (source, *_), _), place = graph.nodes[index], graph.places[index]
        if is_view(op) and not layouts[graph.owners[source]].is_contiguous():  # as Graph.run will make it
            raise DependsOnStrides(place)
        if forks[index]:
            asked.append((source, place))
    found: dict[int, str] = {}
    for value, place in dict(asked).items():
        if (inputs := _deciding_inputs(graph, layouts, value)) is None:
            raise DependsOnStrides(place)
        found = dict.fromkeys(inputs, place) | found
    return found


def has_contiguous_items(x: Tensor, is_shared: bool) -> bool:
    while private.transform_level(x) != -1 and not private.is_batched(x):
        x = private.unwrapped_once(x)
    if type(x) not in PLAIN_TYPES or private.is_batched(x) or x.is_conj() or x.is_neg():
        return False
    if is_shared:
        return x.is_contiguous()
    item = Layout(x.shape[1:], x.stride()[1:])
    return item.is_contiguous() and not 0 < x.stride(0) < x.shape[1:].numel()
