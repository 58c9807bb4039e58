"""Inside a fused function, torch's linear algebra is ours, whatever the batch size."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import linalg


def _cholesky(input: Tensor, upper: bool = False) -> Tensor:
    return linalg.cholesky(input, upper=upper)


def _pinverse(input: Tensor, rcond: float = 1e-15) -> Tensor:
    return linalg.pinv(input, rcond)


def _logdet(A: Tensor) -> Any:
    sign, logabsdet = linalg.slogdet(A)
    return sign.log() + logabsdet if A.is_complex() else torch.where(sign < 0, torch.nan, logabsdet)


def _older_names() -> dict[str, Callable[..., Any]]:
    """Of functions in `torch` that are also methods of Tensor."""
    same = ("cholesky_inverse", "cholesky_solve", "det", "matrix_exp", "matrix_power")
    others: dict[str, Callable[..., Any]] = {
        "cholesky": _cholesky,
        "inverse": lambda input: linalg.inv(input),
        "logdet": _logdet,
        "pinverse": _pinverse,
        "slogdet": lambda input: linalg.slogdet(input),
    }
    return {name: getattr(linalg, name) for name in same} | others


def _routes() -> dict[Any, Callable[..., Any]]:
    found = {getattr(torch.linalg, name, None): getattr(linalg, name) for name in linalg.__all__}
    for name, function in _older_names().items():
        found |= {getattr(owner, name, None): function for owner in (torch, Tensor)}
    return {theirs: ours for theirs, ours in found.items() if theirs is not None}


_ROUTES = _routes()


class WithOurOps(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _ROUTES.get(function, function)(*args, **(kwargs or {}))
