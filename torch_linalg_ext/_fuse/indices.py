"""Indexing by tensors whose values Python cannot read: `x[i]` for a 0-d i, and `y[mask] = value`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .limits import Unsupported


def _is_scalar(index: Any) -> bool:
    return isinstance(index, Tensor) and index.ndim == 0 and index.dtype not in (torch.bool, torch.uint8)


def is_mask(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype == torch.bool


def has_mask(indices: Any, is_unknown: Callable[[Tensor], bool]) -> bool:
    return any(
        is_mask(index) and is_unknown(index) for index in (indices if type(indices) is tuple else (indices,))
    )


def has_scalar_index(indices: Any, is_unknown: Callable[[Tensor], bool]) -> bool:
    return any(
        _is_scalar(index) and is_unknown(index)
        for index in (indices if type(indices) is tuple else (indices,))
    )


def _dims_taken(index: Any) -> int:
    if index is None or index is ... or isinstance(index, bool):
        return 0
    index = (
        torch.as_tensor(index)
        if isinstance(index, list) and not any(isinstance(i, Tensor) for i in index)
        else index
    )
    return index.ndim if isinstance(index, Tensor) and index.dtype in (torch.bool, torch.uint8) else 1


def with_tensor_indices(function: Any, x: Tensor, indices: Any, *value: Any) -> Any:
    """Torch would read each such index and take a view. Here they pick one copy together, the other indices
    apply to that, and an assignment writes it back."""
    indices = indices if type(indices) is tuple else (indices,)
    spare, dim, picked = x.ndim - sum(map(_dims_taken, indices)), 0, list[Tensor | None]()
    for index in indices:
        if _is_scalar(index):
            picked += [*[None] * (dim - len(picked)), index.long()]
        dim += spare if index is ... else _dims_taken(index)
    part = torch.ops.aten.index(x, [i if i is None else i[None] for i in picked])
    dims = [dim for dim, index in enumerate(picked) if index is not None]
    place = dims[0] if dims[-1] - dims[0] < len(dims) else 0
    result = function(
        part.select(place, 0), tuple(index for index in indices if not _is_scalar(index)), *value
    )
    if value:
        torch.ops.aten.index_put_(x, [i if i is None else i[None] for i in picked], part)
    return result


def put_where(x: Tensor, indices: Sequence[Tensor | None], value: Tensor, accumulate: bool = False) -> Tensor:
    """`index_put` with one mask, and one value for all the entries that it picks."""
    (dim, mask), *others = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    rest = x.ndim - dim - mask.ndim
    if others or (value.ndim > rest and value.shape[-rest - 1] != 1):
        raise Unsupported("a mask that depends on the item has no fixed shape", "use torch.where")
    if mask.shape != x.shape[dim : dim + mask.ndim]:
        raise IndexError(
            f"The shape of the mask {list(mask.shape)} does not match that of the tensor {list(x.shape)}"
        )
    if value.ndim > rest:
        value = value.reshape(*value.shape[: -rest - 1], *[1] * mask.ndim, *value.shape[value.ndim - rest :])
        value = value[(0,) * max(value.ndim - x.ndim, 0)]
    value = value.to(x.dtype).expand(x.shape)
    return torch.where(mask[(..., *[None] * rest)], x + value if accumulate else value, x)


def assign_where(x: Tensor, indices: Any, value: Any) -> None:
    """x[indices] = value, where one of the indices is a mask and the others make a view."""
    indices = indices if type(indices) is tuple else (indices,)
    place = next(i for i, index in enumerate(indices) if is_mask(index))
    before, mask, after = indices[:place], indices[place], indices[place + 1 :]
    if any(isinstance(index, (Tensor, list)) for index in (*before, *after)):
        raise Unsupported("a mask that depends on the item has no fixed shape", "use torch.where")
    spare = x.ndim - sum(map(_dims_taken, indices))
    dim = sum(spare if index is ... else not isinstance(index, int) for index in before)
    view, value = (
        x[(*before, *[slice(None)] * mask.ndim, *after)],
        torch.as_tensor(value, dtype=x.dtype, device=x.device),
    )
    view.copy_(put_where(view, [*[None] * dim, mask], value))
