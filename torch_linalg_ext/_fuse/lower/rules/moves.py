"""Ops that move entries to places that do not depend on the item. Views need no rule: they share their
base's scalars."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...._dispatch import private
from ...graph import map_tensors, tensors_in
from ...sizes import axis_of
from ..arrays import Array
from ..memory import entry_numbers
from .table import Call, rule


def _move(call: Call, args: Any, kwargs: dict[str, Any], fill: Any) -> None:
    """Torch's own op moves the entries' numbers, of which 0 stands for `fill`."""
    memory, (y,) = call.memory, call.results
    step, sources, count = call.step(None), list[Tensor](), 1
    pool = step.array(fill)

    def in_pool(x: Tensor) -> Tensor:
        first = len(pool.words) // (1 + y.is_complex())
        pool.words.extend(step.array(memory.read(x)).words)
        return torch.arange(first, first + math.prod(x.shape)).view(x.shape)

    def in_storage(x: Tensor) -> Tensor:
        nonlocal count
        sources.append(torch.zeros(x.shape, dtype=x.dtype) if private.is_zero_tensor(x) else x)
        numbers = entry_numbers(sources[-1], count)
        count += sources[-1].untyped_storage().nbytes() // x.element_size()
        return numbers

    if any(axis_of(x.shape) is not None for x in tensors_in((y, args))):
        memory.rearrange(y, call.op(*map_tensors(in_storage, args), **kwargs), sources, pool)
    else:
        numbers = call.op(*map_tensors(in_pool, args), **kwargs)
        memory.write(y, Array.take(pool, y.shape, numbers.flatten().tolist()))


@rule(
    "cat stack flip roll repeat tril triu diag_embed block_diag select_backward slice_backward "
    "diagonal_backward select_scatter slice_scatter diagonal_scatter"
)
def _moved(call: Call, *args: Any, **kwargs: Any) -> None:
    _move(call, args, kwargs, 0)


@rule("constant_pad_nd")
def _padded(call: Call, x: Tensor, pad: Sequence[int], value: Any = 0) -> None:
    _move(call, (x, pad), {}, value)
