"""Our signs and phases, for ATen's vectors."""

from torch import Tensor

from .._dispatch.inspection import is_free_to_read
from .._dispatch.kernel import Kernel

_PIVOT_RATIO = 1 - 2.0**-8
_ORIENT = Kernel("orient_columns")


def _squared_modulus(x: Tensor) -> Tensor:
    x = x.resolve_conj()
    return x.real.square() + x.imag.square() if x.is_complex() else x.square()


def pivot_rows(V: Tensor) -> Tensor:
    """The row of each column's pivot: its first component within _PIVOT_RATIO of the largest."""
    sizes = _squared_modulus(V.detach())
    large = sizes >= sizes.amax(-2, keepdim=True) * _PIVOT_RATIO**2
    return large.max(-2, keepdim=True).indices


def orient(V: Tensor) -> tuple[Tensor, Tensor]:
    """Makes the pivots of V's columns real and positive. Returns that V, and the factors that did it."""
    if V.numel() == 0:
        return V, V.new_ones((*V.shape[:-2], 1, V.shape[-1]))
    if is_free_to_read(V) and (outputs := _ORIENT(0, V)):
        return outputs[0], outputs[1].unsqueeze(-2)
    rows = pivot_rows(V)
    pivots = V.gather(-2, rows)
    factors = pivots.sgn().conj()
    V = V * factors
    return V.scatter_(-2, rows, pivots.abs().to(V.dtype)) if V.is_complex() else V, factors
