"""Checks that a step treats the items of the batch apart, whatever axes were taken for the batch.

An item of a tensor is what is left when each axis of the batch is held at one position. A step passes if no
tensor has such an axis twice, and each op has them only in dimensions that its rule labels, laid out alike.
Then an item of an op's output is that op of the same item of its operands; and so, by induction, for any
graph of such steps.
"""

import itertools
import math
from dataclasses import dataclass, field
from typing import Any

import torch

from .._fuse.graph import is_view
from . import rules
from .axes import Axes, Axis, merged
from .rules import reads
from .steps import Op, Step, Value
from .symbols import SYMBOLIC, is_dense, size_of

MOST_ENTRIES = 1024  # of an item of one tensor

_MIXES = "it mixes items, or works along a long dimension"
_SUMMED = (torch.float32, torch.float64, torch.complex64, torch.complex128)
# These take a symbolic float as a tensor, and give the same result.
_WITH_NUMBERS = ("add", "sub", "rsub", "mul", "div", "lt", "le", "gt", "ge")


class _Refusal(Exception):
    pass


@dataclass
class Proof:
    batch: frozenset[Axis]
    is_sum: bool = False  # whether its result is a sum over that batch
    tables: dict[Op, Value] = field(default_factory=dict)  # that every item sees whole


def fill_value(op: Op) -> Any:
    name = op.name.removeprefix("new_").removesuffix("_like")
    return op.args[0] if name == "scalar_tensor" else op.named.get("fill_value", rules.FILLS[name])


def _has_symbol(x: Any) -> bool:
    if isinstance(x, (list, tuple)):
        return any(map(_has_symbol, x))
    return isinstance(x, SYMBOLIC) and not (isinstance(x, torch.SymInt) and type(size_of(x)) is int)


def _check_arguments(op: Op) -> None:
    kind = op.flow.kind
    kept = [fill_value(op)] if kind == rules.FILL else [*op.args, *op.kwargs.values()]
    if kind not in (rules.RESHAPE, rules.EXPAND, rules.REPEAT, rules.ALIAS) and _has_symbol(kept):
        raise _Refusal("it reads a size or a number that may change")
    if any(x.is_number for x in op.operands):
        x, *rest = op.args
        is_float = isinstance(x, Value) and x.ndim and x.dtype in _SUMMED[:2]
        if op.name not in _WITH_NUMBERS or not is_float or op.operands != [x, *rest] or op.kwargs:
            raise _Refusal("it reads a size or a number that may change")
    if op.named.get("pin_memory"):
        raise _Refusal("it has no rule")


def _check_op(op: Op, axes: Axes, proof: Proof, is_last: bool) -> None:
    flow, tensors = op.flow, [*reads(op), *op.outputs]
    _check_arguments(op)
    mixed = [(x, dim) for x, dim in flow.own if any(isinstance(f, Axis) for f in axes.layout(x)[dim])]
    if mixed:
        x = mixed[0][0]
        own = [factor for y, dim in mixed for factor in axes.layout(y)[dim] if isinstance(factor, Axis)]
        if any(y is not x for y, _ in mixed) or own != axes.batch(x):
            raise _Refusal(_MIXES)
        if flow.kind == rules.SUM and is_last and x is op.args[0] and op.outputs[0].dtype in _SUMMED:
            proof.is_sum = True
        elif x is flow.table and all(type(size) is int for size in x.shape):
            proof.tables[op] = tensors.pop(0)
        else:
            raise _Refusal(_MIXES)
    for x in tensors:
        if len(batch := axes.batch(x)) != len(set(batch)):
            raise _Refusal(_MIXES)
        if math.prod(axes.item_shape(x)) > MOST_ENTRIES:
            raise _Refusal(f"an item has more than {MOST_ENTRIES:,} entries")
        proof.batch |= set(batch)
    if flow.kind == rules.RESHAPE:
        before, after = (merged(itertools.chain(*axes.layout(x))) for x in (op.args[0], op.outputs[0]))
        if before != after:
            raise _Refusal(_MIXES)
    if any(len({axes.layout(x)[dim] for x, dim in link}) > 1 for link in flow.links):
        raise _Refusal(_MIXES)


def _check_results(step: Step, axes: Axes, proof: Proof) -> None:
    """A region returns tensors of their own, with the whole batch."""
    given = {x.memory for x in step.given}
    new = [y for y in step.results if y.memory not in given]
    tables = proof.tables.values()
    if any(x.step is step or x.memory in step.edited for x in tables):
        raise _Refusal(_MIXES)
    if proof.is_sum and (
        step.results != step.ops[-1].outputs
        or step.edited
        or set(axes.batch(step.ops[-1].args[0])) != proof.batch
    ):
        raise _Refusal(_MIXES)
    if new and (len({y.memory for y in new}) != len(step.results) or step.edited):
        raise _Refusal("its results share memory")
    if any(op.edits and op.args[0].memory not in given for op in step.ops) and any(
        op.name == "view" for op in step.ops
    ):
        raise _Refusal("it edits a temporary, which it may have reshaped")
    if step.edited and not set(step.results) <= set(step.given):
        raise _Refusal("its results share memory")
    if not (new or step.edited) and not all(is_view(op.target) for op in step.ops):
        raise _Refusal("its results share memory")
    if not new and any(y.is_watched and y.step is step and len(y.holder.users) > 1 for y in step.results):  # type: ignore[union-attr]
        raise _Refusal("it is a view that is both returned and used")
    for y in new:
        if not is_dense(y.example) or y.example.is_conj() or y.example.is_neg():
            raise _Refusal("its result is a view of a temporary")
        if not proof.is_sum and set(axes.batch(y)) != proof.batch:
            raise _Refusal("its results have different batches")


def prove(step: Step, axes: Axes) -> Proof | None:
    """None if the step is refused."""
    proof = Proof(frozenset())
    try:
        for op in step.ops:
            _check_op(op, axes, proof, op is step.ops[-1])
        _check_results(step, axes, proof)
    except _Refusal as refusal:
        step.refuse(str(refusal))
        return None
    return proof
