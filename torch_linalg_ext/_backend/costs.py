"""Whether fusing is faster, by a rough model of one CPU thread. All times are in nanoseconds.

Eager mode pays for each op, and for each entry that an op moves. A program pays once for a call and for its
inputs and outputs, but its arithmetic is slower than a large product's, and its backward pass repeats it.
"""

import math

from .._dispatch import private
from .._fuse.graph import is_view
from . import rules
from .axes import Axes
from .item import Region
from .rules import reads
from .steps import Op, Step, Value
from .symbols import Symbols

_MOST_TERMS = 1024  # of the products of one item
_MOST_WEIGHTS = 150  # of a matrix that all items multiply, which torch does as one large product
_LONG_BATCH = 4096  # what a size that may change is expected to reach

_OP, _VIEW, _ROW, _KERNEL, _CALL, _OPERAND = 2500, 800, 5, 15000, 16000, 1000
# For each entry, or each term of a product.
_STREAMED, _STRIDED, _SMALL_TERM, _LARGE_TERM, _ELEMENTARY = 0.25, 1.5, 0.3, 0.04, 1.0
_PACKED, _SCALAR, _TERM = 0.6, 0.12, 0.08
_ELEMENTARY_OPS = ("exp", "log", "sin", "cos", "tan", "erf", "gelu", "silu", "elu", "sigmoid", "soft", "pow")

ALWAYS = False  # the tests' switch: it fuses all that can be


def _entries(x: Value, axes: Axes) -> int:
    return math.prod(axes.item_shape(x))


def _step(x: Value) -> int:
    return private.example_size(x.example.stride(-1), 0)


def _terms(op: Op, axes: Axes) -> int:
    return _entries(op.outputs[0], axes) * axes.item_shape(op.operands[-2])[-1]


def is_large_product(step: Step, axes: Axes) -> bool:
    for op in step.ops:
        if op.flow.kind == rules.PRODUCT:
            weights = [_entries(x, axes) for x in op.operands[-2:] if not axes.batch(x)]
            if _terms(op, axes) > _MOST_TERMS or max(weights, default=0) > _MOST_WEIGHTS:
                return True
    return False


def _per_item(op: Op, axes: Axes, has_backward: bool) -> tuple[float, float]:
    """In eager mode, and fused. What a kernel computes costs both the same, until it is repeated."""
    own = [x for x in reads(op) if axes.batch(x)]
    made, read = (sum(_entries(x, axes) for x in some) for some in (op.outputs, own))
    kind, y = op.flow.kind, op.outputs[0]
    if kind == rules.KERNEL:
        return _PACKED * (made + read), has_backward * _TERM * _entries(op.operands[0], axes) ** 1.5
    if kind == rules.PRODUCT:
        term = _SMALL_TERM if y.ndim == 3 else _LARGE_TERM
        return _STREAMED * (made + read) + term * _terms(op, axes), _TERM * _terms(op, axes)
    if op.flow.table:
        return _STRIDED * 2 * made, _STRIDED * made
    is_streamed = kind in (rules.POINTWISE, rules.FILL) and all(
        not x.ndim or (x.shape == y.shape and _step(x) == _step(y)) for x in reads(op)
    )
    entries = max(made, read if kind != rules.POINTWISE else 0)
    is_elementary = any(word in op.name for word in _ELEMENTARY_OPS)
    row = (axes.item_shape(y) or (1,))[-1]  # the entries that eager mode takes at a time
    theirs = _STREAMED if is_streamed else min(_STRIDED, _STREAMED + _ROW / row)
    return (
        entries * (theirs + _ELEMENTARY * is_elementary),
        entries * (_SCALAR + 2 * _ELEMENTARY * is_elementary),
    )


def is_faster(region: Region, symbols: Symbols) -> bool:
    axes, sizes = region.axes, [axis.size for axis in region.batch]
    count = math.prod(map(symbols.hint, sizes))
    count = count if all(type(size) is int for size in sizes) else max(count, _LONG_BATCH)
    tensors = [x for x, is_whole in region.inputs if not is_whole] + region.outputs
    moved = sum(
        _entries(x, axes) * (1 if axes.batch(x) == region.batch else 2) for x in tensors if axes.batch(x)
    )
    has_backward = any(y.example.requires_grad for y in region.outputs)
    eager, fused = 0.0, _CALL + _OPERAND * len(tensors) + count * _PACKED * moved
    for step in region.steps:
        for op in step.ops:
            if is_view(op.target):
                eager += _VIEW
            else:
                theirs, ours = _per_item(op, axes, has_backward)
                items = count if any(map(axes.batch, (*reads(op), *op.outputs))) else 1
                eager += (_KERNEL if op.flow.kind == rules.KERNEL else _OP) + items * theirs
                fused += items * ours
    return fused < 0.8 * eager
