"""A region as a program of one item: the same ops, on tensors in which each axis of the batch has size 1."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._dispatch import private
from .._formulas.taps import TAPPED
from .._fuse.graph import Slot, encode
from .._fuse.program import Program
from . import rules
from .axes import Axes, Axis, item_size
from .independence import fill_value
from .partition import Group, Partition
from .rules import reads
from .steps import Op, Step, Value
from .symbols import memory_order, size_of

_VIEW = "aten.view.default"


class Input(NamedTuple):
    value: Value
    is_whole: bool  # a table, none of whose axes count as the batch


class Region:
    def __init__(self, group: Group, partition: Partition, axes: Axes) -> None:
        self.group, self.axes, self.proofs = group, axes, partition.proofs
        self.device: Any = group.steps[0].device
        steps, stack = set(group.steps), list(group.steps)
        inputs: dict[Input, None] = {}
        while stack:
            step = stack.pop()
            for op in step.ops:
                for x in reads(op):
                    if self.proofs[step].tables.get(op) is x:
                        inputs[Input(x, True)] = None
                    elif x.step in partition.floating and x.step not in steps:
                        steps.add(x.step)
                        stack.append(x.step)
                    elif x.step not in steps:
                        inputs[Input(x, False)] = None
        self.steps = sorted(steps, key=lambda step: step.index)
        self.inputs = sorted(inputs, key=lambda x: x.value.step.index)
        self.outputs: list[Value] = []

    @functools.cached_property
    def batch(self) -> list[Axis]:
        """In the order in which a tensor holds the axes, so that it need not be copied."""
        for x in (*(x for x, is_whole in self.inputs if x.ndim and not is_whole), *self._made()):
            layout = self.axes.layout(x)
            found = [
                factor
                for dim in memory_order(x.example)
                for factor in layout[dim]
                if isinstance(factor, Axis)
            ]
            if set(found) == self.group.batch:
                return found
        raise AssertionError("no tensor of a region has its batch")

    def _made(self) -> list[Value]:
        return [y for step in self.steps for op in step.ops for y in op.outputs]

    def is_sum(self, y: Value) -> bool:
        return self.proofs[y.step].is_sum

    def packed_shape(self, x: Value, order: Sequence[int]) -> tuple[int, ...]:
        """Of an item, without the dimensions that are the batch's alone."""
        layout = self.axes.layout(x)
        return tuple(item_size(layout[dim]) for dim in order if item_size(layout[dim]) > 1 or not layout[dim])

    def program(self, name: str) -> tuple[Program, list[Step | None]]:
        """And the step behind each of its nodes."""
        writer = _Writer(self)
        for step in self.steps:
            writer.add_step(step)
        stored = writer.stored()
        places = [step.place if step else "" for step in writer.origins]
        return Program.of(name, False, stored, places), writer.origins


def _records_grad(op: Op) -> bool:
    """A program takes its outputs to need gradients wherever a path of such ops leads to them."""
    return op.records_grad and any(Slot((), y.dtype).is_differentiable for y in op.outputs)


class _Writer:
    def __init__(self, region: Region) -> None:
        self._region, self._shape = region, region.axes.item_shape
        self._nodes: list[Any] = []
        self.origins: list[Step | None] = []
        self._step: Step | None = None
        self._count = len(region.inputs)
        self._edited = {memory for step in region.steps for memory in step.edited}
        self._slots, self._numbers = list[Slot](), dict[Input, int]()
        for number, given in enumerate(region.inputs):
            x, is_whole = given
            self._slots.append(Slot(x.shape if is_whole else region.packed_shape(x, range(x.ndim)), x.dtype))
            self._numbers[given] = number if is_whole else self._viewed(number, self._slots[-1].shape, x)

    def _add(self, name: str, args: Any, kwargs: Any = None, grad: bool = True, count: int = 1) -> int:
        """Returns the number of the first output."""
        self._nodes.append([name, args, kwargs or {}, grad, count])
        self.origins.append(self._step)
        self._count += count
        return self._count - count

    def _viewed(self, number: int, shape: Sequence[int], like: Value | Sequence[int]) -> int:
        wanted = self._shape(like) if isinstance(like, Value) else like
        return (
            number if tuple(shape) == tuple(wanted) else self._add(_VIEW, [{"value": number}, list(wanted)])
        )

    def _encoded(self, x: Any, table: Value | None = None) -> Any:
        if isinstance(x, Value):
            return {"value": self._numbers[Input(x, x is table)]}
        if isinstance(x, (list, tuple)):
            return [self._encoded(y, table) for y in x]
        return encode(size_of(x) if isinstance(x, torch.SymInt) else x)

    def add_step(self, step: Step) -> None:
        self._step = step
        for op in step.ops:
            numbers = self._add_op(op, self._region.proofs[step].tables.get(op))
            for y, number in zip(op.outputs, numbers, strict=True) if not op.edits else ():
                if _records_grad(op) and not Slot((), y.dtype).is_differentiable:
                    number = self._add("aten.detach.default", [{"value": number}])
                self._numbers[Input(y, False)] = number
        given = {x.memory for x in step.given}
        for y in step.results:
            if y.memory in self._edited - given:
                contiguous = {"memory_format": encode(torch.contiguous_format)}
                self._numbers[Input(y, False)] = self._add(
                    "aten.clone.default", [self._encoded(y)], contiguous
                )

    def _add_op(self, op: Op, table: Value | None) -> Sequence[int]:
        kind, y = op.flow.kind, op.outputs[0]
        name, shape, kwargs = str(op.target), list(self._shape(y)), dict[str, Any]()
        if kind == rules.KERNEL:
            return self._add_kernel(op)
        if kind == rules.CONSTANT:
            name, args = "tensor", [private.entries(y.constant), shape, y.dtype]
        elif kind == rules.FILL:
            name, args = "aten.full.default", [shape, fill_value(op)]
            kwargs = {"dtype": y.dtype, "device": y.example.device}
        elif kind == rules.REPEAT:
            own = [1] * (y.ndim - op.args[0].ndim) + list(self._shape(op.args[0]))
            args = [op.args[0], [size // part for size, part in zip(shape, own, strict=True)]]
        elif kind in (rules.RESHAPE, rules.ALIAS, rules.EXPAND):
            name, args = name if kind == rules.EXPAND else _VIEW, [op.args[0], shape]
        else:
            args, kwargs = list(op.args), op.kwargs
            if any(x.is_number for x in op.operands):
                name = f"{name.rpartition('.')[0]}.Tensor"
        named = {key: self._encoded(x) for key, x in kwargs.items()}
        first = self._add(name, self._encoded(args, table), named, _records_grad(op), len(op.outputs))
        return range(first, self._count)

    def _add_kernel(self, op: Op) -> Sequence[int]:
        """On single matrices where it can be, so that an error names the item alone."""
        args, ranks = self._encoded(op.args), rules.ranks_of(op)
        if op.target is TAPPED.op:
            args[1] = self._encoded(self._tap_for(op.operands[1]))
        shapes = list(map(self._shape, op.operands))
        batches = [shape[: len(shape) - rank] for shape, rank in zip(shapes, ranks, strict=True)]
        depth = max(map(len, batches)) * all(math.prod(batch) == 1 for batch in batches)
        for place, (shape, batch) in enumerate(zip(shapes, batches, strict=True)):
            args[place] = {"value": self._viewed(args[place]["value"], shape, shape[depth and len(batch) :])}
        named = {key: self._encoded(x) for key, x in op.kwargs.items()}
        first = self._add(str(op.target), args, named, op.records_grad, len(op.outputs))
        return [self._viewed(first + i, self._shape(y)[depth:], y) for i, y in enumerate(op.outputs)]

    def _tap_for(self, detached: Value) -> Value:
        """The tap of these eigenvectors, if they are made in this region."""
        tap = next((op.operands[0].tap for op in detached.step.ops if detached in op.outputs), None)
        return tap if tap and Input(tap, False) in self._numbers else detached

    def stored(self) -> dict[str, Any]:
        """Each output is laid out as its tensor is in memory."""
        self._step, outputs = None, []
        for y in self._region.outputs:
            number, order, shape = self._numbers[Input(y, False)], memory_order(y.example), self._shape(y)
            if order != sorted(order):
                number = self._add("aten.permute.default", [{"value": number}, order])
            packed = self._region.packed_shape(y, order)
            number = self._viewed(number, [shape[dim] for dim in order], packed)
            outputs.append([number, *encode(Slot(packed, y.dtype))])
        return {"inputs": encode(self._slots), "nodes": self._nodes, "outputs": outputs}
