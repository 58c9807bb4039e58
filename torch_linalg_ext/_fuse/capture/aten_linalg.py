"""ATen's linear algebra as ours, for calls that no function mode sees, such as TorchScript's.

Each entry takes the ATen op's arguments and returns its outputs. UNKNOWN stands for one that only torch's own
derivative formulas read; a function that comes to need it is refused.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._dispatch.failure import INFO_NON_FINITE
from ..._ops.det import det, slogdet
from ..._ops.eigh import eigh, eigvalsh
from ..._ops.solve import solve_ex
from ..._ops.svd import svd, svdvals
from ..._routing.table import ROUTES
from ..signals import RAISE_WHERE

UNKNOWN = object()


def _check_errors(info: Tensor, caller: str, is_matrix: bool = False) -> None:
    RAISE_WHERE(info % INFO_NON_FINITE != 0, caller, "the input matrix is singular or not positive definite")


def _solve(A: Tensor, B: Tensor, left: bool = True, check_errors: bool = False) -> Any:
    X, info = solve_ex(A, B, left=left, check_errors=check_errors)
    return X, UNKNOWN, UNKNOWN, info


def _eigh(A: Tensor, UPLO: str = "L", compute_v: bool = True) -> Any:
    return eigh(A, UPLO) if compute_v else (eigvalsh(A, UPLO), UNKNOWN)


def _svd(A: Tensor, full_matrices: bool = False, compute_uv: bool = True, driver: Any = None) -> Any:
    return svd(A, full_matrices) if compute_uv else (UNKNOWN, svdvals(A), UNKNOWN)


def _along(route: Any) -> Callable[..., Any]:
    return lambda *given, **keywords: route.per_item(route.complete(given, keywords))


# Torch builds some of its functions from these private ops, which have no route.
_PRIVATE: dict[str, Callable[..., Any]] = {
    "_linalg_check_errors": _check_errors,
    "_linalg_solve_ex": _solve,
    "_linalg_det": lambda A: (det(A), UNKNOWN, UNKNOWN),
    "_linalg_slogdet": lambda A: (*slogdet(A), UNKNOWN, UNKNOWN),
    "_linalg_eigh": _eigh,
    "_linalg_svd": _svd,
}
AS_OURS: dict[Any, Callable[..., Any]] = {
    **{
        route.aten: _along(route)
        for route in ROUTES
        if route.level == "above autograd" and not route.compares
    },
    **{getattr(torch.ops.aten, name).default: function for name, function in _PRIVATE.items()},
}
