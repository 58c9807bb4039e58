"""Runs a region: brings its tensors to one batch dimension, and gives its results eager mode's strides."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch import private
from .._fuse import operator, stages
from .._fuse.program import Program
from .axes import Axis, Layout, item_size, merged
from .item import Region
from .steps import Value
from .symbols import memory_order


class _Layout(NamedTuple):
    """A tensor as a row of factors. An item's is a size, and the batch's i-th axis is ~i."""

    dims: tuple[tuple[int, ...], ...]
    factors: tuple[int, ...]
    order: tuple[int, ...]  # of the factors: the batch's as the region has them, then the item's
    packed: tuple[int, ...]  # the shape of an item in the program
    is_in_order: bool  # whether it starts with the whole batch
    is_packed: bool  # whether that is moreover just its first dimension

    @staticmethod
    def of(dims: Sequence[Layout], batch: Sequence[Axis], packed: tuple[int, ...]) -> "_Layout":
        def coded(layout: Layout) -> tuple[int, ...]:
            return tuple(~batch.index(x) if isinstance(x, Axis) else x for x in layout)

        factors, whole = coded(merged(x for dim in dims for x in dim)), coded(tuple(batch))
        order = sorted(range(len(factors)), key=lambda i: ~factors[i] if factors[i] < 0 else len(batch))
        is_packed = bool(dims and batch) and coded(dims[0]) == whole
        return _Layout(
            tuple(map(coded, dims)), factors, tuple(order), packed, factors[: len(whole)] == whole, is_packed
        )


def _sized(factors: Sequence[int], batch: Sequence[Any]) -> list[Any]:
    return [batch[~factor] if factor < 0 else factor for factor in factors]


def _flattened(x: Tensor, layout: _Layout, batch: Sequence[Any], count: Any) -> Tensor:
    if not layout.is_in_order:
        own = [size if ~i in layout.factors else 1 for i, size in enumerate(batch)]
        x = x.reshape(_sized(layout.factors, batch)).permute(layout.order)
        x = x.reshape(*own, *layout.packed).expand(*batch, *layout.packed)
    return x.reshape(count, *layout.packed)


def _restored(y: Tensor, layout: _Layout, batch: Sequence[Any]) -> Tensor:
    if not layout.is_in_order:
        y = y.view(_sized([layout.factors[i] for i in layout.order], batch))
        y = y.permute(_inverse(layout.order)).contiguous()
    return private.view_of_its_own(y, [math.prod(_sized(dim, batch)) for dim in layout.dims])


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


class _Output(NamedTuple):
    layout: _Layout  # in memory
    back: list[int] | None  # from there to its own order of dimensions
    is_sum: bool
    is_mean: bool


class RegionCall:
    """It takes the sizes of the batch's axes, and then the region's inputs. AOTAutograd can trace it."""

    def __init__(self, region: Region, program: Program, copied: Sequence[bool]) -> None:
        """`copied` marks the inputs that may be edited before the backward pass, which reads them all
        where eager mode's might read none."""
        self.__name__ = self.__qualname__ = program.name
        self.program, self.device = program, region.device
        axes, batch = region.axes, region.batch
        shared = [is_whole or not axes.batch(x) for x, is_whole in region.inputs]
        smallest = min(range(len(shared)), key=lambda i: math.prod(program.inputs[i].shape))
        self._lent = smallest if all(shared) else None  # it is given the batch, as one input must have it
        self.shared = tuple(is_shared and i != self._lent for i, is_shared in enumerate(shared))
        self._numbers = [i for i, (x, _) in enumerate(region.inputs) if x.is_number]
        self._copied = [i for i, is_copied in enumerate(copied) if is_copied]
        layouts = {
            i: _Layout.of(axes.layout(x), batch, program.inputs[i].shape)
            for i, (x, _) in enumerate(region.inputs)
            if not shared[i]
        }
        self._flattened = [(i, layout) for i, layout in layouts.items() if not layout.is_packed]
        self._outputs = [self._output(region, y) for y in region.outputs]
        self.summed = tuple(i for i, y in enumerate(self._outputs) if y.is_sum)

    @staticmethod
    def _output(region: Region, y: Value) -> _Output:
        order, dims, is_sum = memory_order(y.example), region.axes.layout(y), region.is_sum(y)
        packed = tuple(item_size(dims[dim]) for dim in order)
        return _Output(
            _Layout.of([dims[dim] for dim in order], [] if is_sum else region.batch, packed),
            None if order == sorted(order) else _inverse(order),
            is_sum,
            is_sum and y.step.ops[-1].name == "mean",
        )

    def split(self) -> stages.Split | None:
        return stages.split(self.program, self.shared, self.summed, self.device)

    @private.never_compiled
    def __call__(self, batch: Sequence[Any], *given: Any) -> list[Tensor]:
        operands, count = list(given), math.prod(batch)
        for i in self._numbers:
            operands[i] = torch.scalar_tensor(operands[i], dtype=torch.float64, device=self.device)
        if self._copied and torch.is_grad_enabled() and private.any_requires_grad(*operands):
            for i in self._copied:
                operands[i] = operands[i].clone()
        for i, layout in self._flattened:
            operands[i] = _flattened(operands[i], layout, batch, count)
        if self._lent is not None:
            operands[self._lent] = operands[self._lent].expand(count, *operands[self._lent].shape)
        results = []
        for y, output in zip(self._run(operands, count), self._outputs, strict=True):
            if output.is_mean:
                y = y / count
            if not (output.is_sum or output.layout.is_packed):
                y = _restored(y, output.layout, batch)
            if output.back:
                y = y.permute(output.back)
                y = private.view_of_its_own(y, y.shape)
            results.append(y)
        return results

    def _run(self, operands: list[Tensor], count: Any) -> Sequence[Tensor]:
        if not operator.is_direct(operands):
            outputs = operator.call(self.program, operands, self.summed, None)
            if not torch.compiler.is_compiling():
                return outputs
            # The op takes an output to need a gradient if any operand that it depends on could.
            pairs = zip(outputs, self.program.graph.sources, strict=True)
            return [y if any(operands[i].requires_grad for i in some) else y.detach() for y, some in pairs]
        if (split := self.split()) is None:
            return operator.directly(self.program, operands, self.summed, count)
        with private.disable_autocast():
            outputs = split.run(operator.call, self.program, operands, self.summed, (count,))
        return [y.contiguous() for y in outputs]
