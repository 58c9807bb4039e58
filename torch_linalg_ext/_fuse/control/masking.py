"""Loops and branches under torch.vmap, where some items have finished while others go on.

A finished item must still run the body, and on its own values that could fail or put a NaN into a shared
gradient. So it borrows those of an item that is active, and its results are dropped.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._dispatch import private
from ..._dispatch.primitive import LIBRARY, define
from ..graph import map_tensors, tensors_in

_OF_FIRST = define("_of_first_item(Tensor x, Tensor active) -> Tensor")


def _of_first(x: Tensor, active: Tensor) -> Tensor:
    """x has as many batch dimensions as `active`, and they broadcast."""
    index = active.nonzero()[0].tolist()
    return x[tuple(i % size for i, size in zip(index, x.shape, strict=False))].clone()


def _batched(_: Any, dims: Sequence[int | None], *operands: Tensor) -> tuple[Tensor, None]:
    return _OF_FIRST(
        *(x[None] if dim is None else x.movedim(dim, 0) for x, dim in zip(operands, dims, strict=True))
    ), None


LIBRARY.impl(_OF_FIRST, _of_first, "CompositeExplicitAutograd")
LIBRARY.impl(_OF_FIRST, torch.library.fallthrough_kernel, "Autograd")
torch.library.register_vmap(_OF_FIRST, _batched, lib=LIBRARY)


def is_mapped(x: Tensor) -> bool:
    while private.transform_level(x) != -1:
        if private.is_batched(x):
            return True
        x = private.unwrapped_once(x)
    return False


def count_of(active: Tensor) -> tuple[bool, bool]:
    """Whether any item is active, and whether all are."""
    every = torch.func.debug_unwrap(active)
    count = int(every.sum())
    return count > 0, count == every.numel()


def borrowed(x: Tensor, active: Tensor) -> Tensor:
    return torch.where(active, x, _OF_FIRST(x.detach(), active)) if is_mapped(x) else x


class _Borrowing(TorchFunctionMode):
    """Borrows the tensors that a function closes over, as it comes to them."""

    def __init__(self, active: Tensor, given: Sequence[Tensor]) -> None:
        super().__init__()
        self._active, self._level = active, private.current_level()
        self._seen = {id(x): (x, x) for x in given}

    def own(self, x: Tensor) -> Tensor:
        if id(x) not in self._seen:
            self._seen[id(x)] = (
                x,
                x if private.transform_level(x) > self._level else borrowed(x, self._active),
            )
        return self._seen[id(x)][1]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tensors(self.own, (args, kwargs or {}))
        result = function(*args, **kwargs)
        self._seen.update((id(y), (y, y)) for y in tensors_in(result))
        return result


def for_active(function: Callable[..., Any], given: Sequence[Tensor], active: Tensor) -> Any:
    """function(given), where only some items are active."""
    given = [borrowed(x, active) for x in given]
    with _Borrowing(active, given):
        return function(given)


def merged(active: Tensor, new: Sequence[Tensor], old: Sequence[Tensor]) -> list[Tensor]:
    return [torch.where(active, *pair) for pair in zip(new, old, strict=True)]
