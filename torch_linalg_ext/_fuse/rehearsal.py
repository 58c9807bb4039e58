"""Torch's own outputs for an op whose operands have no values: shapes, dtypes and strides, or its error."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._dispatch import private
from .._dispatch.primitive import NAMESPACE
from .graph import map_tensors, tensors_in
from .limits import MOST_ENTRIES

METADATA = ("is_same_size", "_has_same_storage_numel", "_assert_tensor_metadata")
UNFILLED = ("empty", "empty_strided", "empty_permuted", "empty_like", "new_empty", "new_empty_strided")
_LIKE = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")
FACTORIES = (*UNFILLED, *_LIKE, "_new_zeros_with_same_feature_meta")  # which read no values
_INDEXING = ("index", "gather", "scatter", "embedding", "take", "put", "nll_loss")


def is_about_shapes(args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the call is on meta tensors, with which autograd works out shapes."""
    return any([x.is_meta for x in tensors_in(args)]) or (
        "device" in kwargs and str(kwargs["device"]) == "meta"
    )


def is_anomaly_check(op: Any) -> bool:
    """In a backward pass: whether this is autograd asking if a gradient has a NaN."""
    return op is torch.ops.aten._is_any_true.default and torch.is_anomaly_enabled()


@functools.cache
def _filler(op: Any) -> int:
    """A valid index, or else a valid divisor."""
    return int(not any(word in private.op_name(op)[0] for word in _INDEXING))


def rehearsed(op: Any, args: Any, kwargs: dict[str, Any], known: Callable[[Tensor], Tensor | None]) -> Any:
    """On the CPU. `known` gives the values of the operands that have any."""

    def harmless(x: Tensor) -> Tensor:
        if (values := known(x)) is not None:
            return values
        reach = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        entries = torch.empty(int(x.storage_offset()) + reach if x.numel() else 0, dtype=x.dtype)
        if len(entries) <= MOST_ENTRIES or not (x.is_floating_point() or x.is_complex()):
            entries.fill_(_filler(op))
        y = entries.as_strided(x.shape, x.stride(), x.storage_offset())
        private.set_view_bits(y, x.is_conj(), x.is_neg())
        return y

    if op.namespace == NAMESPACE:
        args = map_tensors(lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta"), args)
        return map_tensors(lambda y: torch.empty(y.shape, dtype=y.dtype), op(*args, **kwargs))
    if kwargs.get("device") is not None:
        kwargs = kwargs | {"device": torch.device("cpu")}
    args, kwargs = map_tensors(harmless, (args, kwargs))
    return op(*args, **kwargs)
