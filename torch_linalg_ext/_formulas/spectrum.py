"""The phase of the vectors of eigh, svd and eig."""

import torch
from torch import Tensor

from .._dispatch.inspection import is_capturing
from .._dispatch.private import is_subclass_like
from .._fallbacks.signs import pivot_rows
from .algebra import conj
from .ties import reciprocal_unless


def _at_pivots(V: Tensor) -> Tensor:
    """The matrix that is 1 / v[k] at each column's pivot k, and zero elsewhere."""
    elsewhere = torch.arange(V.shape[-2], device=V.device).unsqueeze(-1) != pivot_rows(V)
    return reciprocal_unless(elsewhere, V)


def has_phase(V: Tensor) -> bool:
    return V.is_complex() and V.shape[-2] > 0


def phase_drift(V: Tensor, dV: Tensor) -> Tensor:
    """i Im(dv[k] / v[k]) for each column. Subtracting v times this from dv keeps the pivot k real."""
    return 1j * (_at_pivots(V) * dV).imag.sum(-2, keepdim=True)


def phase_sensitivity(V: Tensor, gV: Tensor) -> Tensor:
    """Im(v^H g) for each column: how fast the loss changes as v is turned."""
    return (conj(V) * gV).imag.sum(-2, keepdim=True)


def pivot_cotangent(V: Tensor, sensitivity: Tensor) -> Tensor:
    """What a cotangent of V gains from the rule that pivots stay real: the adjoint of `phase_drift`."""
    return (-1j * sensitivity) * conj(_at_pivots(V))


def check_phase(op: str, sensitivity: Tensor, *cotangents: Tensor | None) -> None:
    """Raises if the loss depends on a vector's phase. Reads values, so it skips tensors that hide them."""
    if is_subclass_like(sensitivity) or is_capturing(sensitivity):
        return
    size = sensitivity.detach().abs()
    suspect = size > 1e-2
    if not suspect.any():
        return
    present = [g.detach() for g in cotangents if g is not None]
    norms = torch.stack([torch.linalg.matrix_norm(g, keepdim=True) for g in present]).norm(dim=0)
    if (suspect & (size > 1e-3 * norms) & size.isfinite()).any():
        raise phase_error(op)


def phase_error(op: str) -> RuntimeError:
    return RuntimeError(
        f"{op}: complex vectors are defined only up to a factor e^(i phi), but the loss depends on this "
        "phase, so its gradient is ill-defined. Use a loss that does not, such as one of v v^H or of |v|."
    )
