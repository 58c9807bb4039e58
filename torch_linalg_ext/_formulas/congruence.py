"""The last step of a function of a Hermitian matrix: V diag(values) V^H, and its failures."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._dispatch.failure import INFO_OUTSIDE_DOMAIN, first_failure
from .._dispatch.inspection import is_capturing
from .._dispatch.kernel import Kernel, Tensors
from .._dispatch.shapes import per_matrix
from .algebra import H, hermitian_part, mm

CONGRUENCE = Kernel("congruence")


def congruence(V: Tensor, values: Tensor) -> Any:
    """Exactly Hermitian. For plain tensors."""
    if outputs := CONGRUENCE(0, V, values):
        return outputs[0]
    return hermitian_part(mm(V * values.unsqueeze(-2), H(V)))


def checked_congruence(V: Tensor, values: Tensor, status: Tensor, outside: Tensor) -> Tensors:
    """With `info`, given that of the decomposition and the eigenvalues that are outside the domain."""
    info = torch.where(status != 0, status, outside.any(-1).int() * INFO_OUTSIDE_DOMAIN)
    return congruence(V, torch.where(per_matrix(info != 0, 1), torch.nan, values)), info


def raise_outside(
    caller: str, info: Tensor, L: Tensor, outside: Callable[[], Tensor], domain: Callable[..., str]
) -> None:
    """Raises if an eigenvalue is outside the domain, which domain(*the matrix's index) describes."""
    failed = info == INFO_OUTSIDE_DOMAIN
    if is_capturing(info) or not failed.any():
        return
    prefix, index = first_failure(caller, failed)
    shape = (*info.shape, L.shape[-1])
    eigenvalue = L.expand(shape)[index][outside().expand(shape)[index].int().argmax()]
    raise torch.linalg.LinAlgError(f"{prefix} {domain(*index)}, but it has the eigenvalue {eigenvalue:.6g}")
