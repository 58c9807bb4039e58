"""Which dimension of a tensor becomes a loop, and which tensors are too large."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .._dispatch import private
from .graph import is_view, tensors_in
from .limits import LONG, MOST_ENTRIES, MOST_LONG_ENTRIES, Unsupported

_SMALLER = "give each item less of the work, or loop over it with torch_linalg_ext.scan"


def axis_of(shape: Sequence[int]) -> int | None:
    """The longest dimension, if it is long."""
    return shape.index(longest) if shape and (longest := max(shape)) > LONG and 0 not in shape else None


def without(shape: Sequence[int], axis: int | None) -> tuple[int, ...]:
    """The shape of what stands for every position along an axis."""
    return tuple(shape) if axis is None else (*shape[:axis], 1, *shape[axis + 1 :])


def check_size(shape: Sequence[int], axis: int | None) -> None:
    if math.prod(without(shape, axis)) > MOST_ENTRIES:
        besides = "" if axis is None else " besides its longest dimension"
        raise Unsupported(
            f"a tensor of shape {tuple(shape)} has more than {MOST_ENTRIES:,} entries{besides}", _SMALLER
        )


def _broadcast_entries(tensors: Sequence[torch.Tensor]) -> int:
    shapes = [x.shape[::-1] for x in tensors]
    dims = range(max(map(len, shapes), default=0))
    return math.prod(max(shape[d] for shape in shapes if d < len(shape)) for d in dims)


def _entries(op: Any, args: Any, kwargs: dict[str, Any]) -> float:
    """Of the result, for the ops whose results can be much larger than their operands."""
    name, tensors = private.op_name(op)[0], tensors_in(args)
    if torch.Tag.pointwise in op.tags:
        return _broadcast_entries(tensors)
    if name in ("mm", "bmm", "addmm", "baddbmm", "_linalg_matmul"):
        A, B = tensors[-2:]
        return math.prod(max(A.shape[:-2], B.shape[:-2], key=math.prod)) * A.shape[-2] * B.shape[-1]
    if name in ("index", "index_select", "embedding"):
        picked = (
            [size for size, index in zip(args[0].shape, args[1], strict=False) if index is not None]
            if name == "index"
            else args[0].shape[args[1] if name == "index_select" else 0 :][:1]
        )
        return args[0].numel() / max(math.prod(picked), 1) * _broadcast_entries(tensors[1:])
    if name == "arange":
        start, end, step = (0, args[0], 1) if len(args) == 1 else (*args, 1)[:3]
        return float((end - start) / (step or 1))
    if name in ("eye", "diag_embed"):
        return int(args[0] * args[-1] if name == "eye" else args[0].numel() * args[0].shape[-1])
    named = {x.name: value for x, value in zip(private.schema_arguments(op), args, strict=False)} | kwargs
    if name == "repeat":
        return int(args[0].numel() * math.prod(args[1]))
    size = named.get("size", named.get("steps", ()))
    return math.prod(size) if isinstance(size, (list, tuple)) else size or 0


def check_growth(op: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Refuses an op before it allocates an oversized result."""
    entries = 0 if is_view(op) else _entries(op, args, kwargs)
    if entries > MOST_LONG_ENTRIES and entries > max((x.numel() for x in tensors_in(args)), default=0):
        raise Unsupported(f"it makes a tensor of more than {MOST_LONG_ENTRIES:,} entries", _SMALLER)
