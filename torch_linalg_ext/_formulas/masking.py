"""What an op computes from a fallible primitive's output must fail as that primitive does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._dispatch.failure import INFO_NON_FINITE, MASKED, Fallible, Policy
from .._dispatch.kernel import Spec, Tensors
from .._dispatch.shapes import per_matrix
from .._fallbacks.handover import nan_of


class _CheckFinite(Fallible):
    """The `info` of an op that can fail on nothing but a non-finite matrix."""

    schema = "_linalg_check_finite(Tensor A, str caller, int mode) -> Tensor"
    ranks = (2,)
    differentiable = False

    def specs(self, *args: Any) -> list[Spec]:
        return [((), torch.int32)]

    def planned(self, flags: int, args: tuple[Any, ...]) -> Tensors:
        return (torch.where(args[0].isfinite().all(-1).all(-1), 0, INFO_NON_FINITE).int(),)


CHECK_FINITE = _CheckFinite()


def unless_failed(policy: Policy, info: Tensor, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """function(x). In an `_ex` form it is NaN for a failed matrix, with derivatives of zero."""
    if policy[1] != MASKED:
        return function(x)
    failed = info != 0
    y = function(torch.where(per_matrix(failed, x.ndim - info.ndim), 1, x))
    return torch.where(per_matrix(failed, y.ndim - info.ndim), nan_of(y), y)
