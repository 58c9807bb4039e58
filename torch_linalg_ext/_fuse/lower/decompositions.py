"""Ops that are lowered as other ops, where torch has no decomposition or one that will not do."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._fallbacks.isclose import isclose_by_aten


def _lu_unpack(LU: Tensor, pivots: Tensor, data: bool = True, permutation: bool = True) -> Any:
    (m, n), P, L, U = LU.shape[-2:], *(LU.new_empty(0) for _ in range(3))
    if data:
        L = torch.where(torch.eye(m, min(m, n), dtype=torch.bool), 1, LU[..., : min(m, n)].tril(-1))
        U = LU[..., : min(m, n), :].triu()
    if permutation:
        torch.ops.aten._assert_async(((pivots >= 1) & (pivots <= m)).all())
        rows = torch.arange(m)
        places = rows.expand(*pivots.shape[:-1], m)  # where each row of A has got to
        for i, other in enumerate((pivots - 1).unsqueeze(-1).unbind(-2)):
            places = torch.where(places == i, other, torch.where(places == other, i, places))
        P = (places.unsqueeze(-1) == rows).to(LU.dtype)
    return P, L, U


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "_isclose": isclose_by_aten,
    "_allclose": lambda *args: isclose_by_aten(*args).all(),
    "lu_unpack": _lu_unpack,
}
