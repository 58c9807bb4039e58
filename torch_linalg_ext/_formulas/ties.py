"""Which gaps between eigenvalues or singular values are only rounding. csrc/algorithms/ties.h is the same.

A value is computed to some ulps of its *level*: the size of the matrix where its vector lies. For a dense
matrix that is about the mean modulus, and in the small part of a graded one it is far less. The constants
below are what our kernels and LAPACK were measured to leave of true ties, at sizes from 3 to 256;
test/test_tie_rule.py holds them to that.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

from .._dispatch.inspection import is_capturing
from .._dispatch.kernel import Spec, Tensors
from .._dispatch.primitive import Primitive
from .algebra import mm


class TieWarning(UserWarning):
    """A derivative of `eigh`, `svd` or `eig` met tied values, where it may be inexact.

    The rotation among their vectors is held fixed. That loses part of the derivative of a function
    assembled from both values and vectors, and part of any second derivative.
    """

    __module__ = "torch_linalg_ext"


_HERMITIAN = "matrix_sqrth, matrix_logh, matrix_exph, matrix_powh or apply_spectral"
_ADVICE = {
    "eigh": f"For V f(L) V^H, or its trace, use {_HERMITIAN}",
    "svd": "For U @ Vh or V S Vh use polar or nearest_rotation, and for another function of S use "
    "apply_spectral on A^H A",
    "eig": f"For V f(L) V^-1 use matrix_exp or matrix_power, or on a Hermitian matrix {_HERMITIAN}",
}
_VALUES = {"eigh": "eigvalsh", "svd": "svdvals", "eig": "eigvals"}


def is_worth_reading(x: Tensor) -> bool:
    """Whether to look for ties to warn of. On a GPU that would wait for it."""
    return x.is_cpu or (torch.is_anomaly_enabled() and not is_capturing(x))


class _WarnIfTied(Primitive):
    """An op, so that it sees the values beneath any transform. Compiled graphs drop it as unused."""

    schema = "_linalg_warn_if_tied(Tensor tied, str message) -> Tensor"
    ranks = (0,)
    differentiable = False

    def specs(self, tied: Tensor, _: str) -> list[Spec]:
        return [((), tied.dtype)]

    def compute(self, tied: Tensor, message: str) -> Tensors:
        if is_worth_reading(tied) and tied.any():
            warnings.warn(message, TieWarning, stacklevel=1)
        return (tied.clone(),)


WARN_IF_TIED = _WarnIfTied()


def _message(op: str, derivative: str) -> str:
    return (
        f"linalg.{op}: some values are tied to within rounding, so {derivative} may be inexact. "
        f"{_ADVICE[op]}: those are exact at ties. For a first derivative of values alone use {_VALUES[op]}."
    )


BACKWARD = {
    op: _message(op, "a second derivative, or the gradient of a loss of both values and vectors,")
    for op in _ADVICE
}
FORWARD = {
    op: _message(op, "a second derivative, or the forward derivative of the vectors,") for op in _ADVICE
}


def involving(values: Tensor, x: Tensor) -> Tensor:
    """x, as a function of the values. A derivative of values alone is written with the vectors alone; with
    this, its own backward has cotangents for both, and so warns at a tie."""
    return torch.where(values.new_zeros((), dtype=torch.bool), values, x)


def reciprocal_unless(dropped: Tensor, x: Tensor) -> Tensor:
    """1 / x, and zero where `dropped`, with derivatives that are zero there too."""
    if x.is_complex():
        return torch.where(dropped, 0, torch.where(dropped, 1, x).reciprocal())
    return torch.where(dropped, torch.inf, x).reciprocal()


def gaps(values: Tensor) -> Tensor:
    """values[j] - values[i] at [i, j]."""
    return values.unsqueeze(-2) - values.unsqueeze(-1)


def sums(values: Tensor) -> Tensor:
    return values.unsqueeze(-2) + values.unsqueeze(-1)


def _largest(moduli: Tensor) -> Tensor:
    return moduli.amax(-1, keepdim=True) if moduli.shape[-1] > 0 else moduli.sum(-1, keepdim=True)


def tie_ratio(values: Tensor) -> Any:
    """The share of the largest modulus beyond which no gap is rounding."""
    return 8 * torch.finfo(values.dtype).eps * values.shape[-1] ** 0.5


def tie_tolerance(values: Tensor) -> Tensor:
    """That gap, with shape (..., 1)."""
    return _largest(values.detach().abs()) * tie_ratio(values)


def shares_of(V: Tensor) -> Tensor:
    """For orthonormal vectors, the part of each that lies in each coordinate."""
    return V.detach().abs().square()


def size_of(g: Tensor) -> Tensor:
    """The moduli of a cotangent's entries, as constants. A batched gradient cannot be detached."""
    return (g.detach() if g.requires_grad else g).abs()


def size_of_terms(V: Tensor, g: Tensor | None) -> Any:
    """|V|^T |g|, to which the rounding of V^H g is proportional, with more margin for a sparse vector: it
    meets few entries of g, which may be small by cancellation."""
    if g is None:
        return None
    sizes = V.detach().abs()
    return mm((sizes * (1 + 8 / sizes.sum(-2, keepdim=True))).mT, size_of(g))


class Ties:
    """The rounding in a decomposition's values, given the shares of its vectors (both sides', for an SVD).

    The methods take a matrix of gaps, or of sums of singular values, which are gaps to their negatives.
    """

    def __init__(self, values: Tensor, *shares: Tensor) -> None:
        values = values.detach()
        moduli, self._ulp = values.abs(), torch.finfo(values.dtype).eps
        level = largest = _largest(moduli)
        for share in shares:
            weights = (share * moduli.unsqueeze(-2)).sum(-1, keepdim=True)
            level = torch.minimum(level, (share * weights).sum(-2))
        level = torch.maximum(level, moduli)
        # A cluster spreads as the square root of its size.
        near = gaps(values).abs() <= (level * tie_ratio(values)).unsqueeze(-1)
        tolerance = level * (near.to(level.dtype).sum(-1).sqrt() * (6 * self._ulp))
        self._tolerance = torch.maximum(tolerance.unsqueeze(-1), tolerance.unsqueeze(-2))
        self._bound = (largest * tie_ratio(values)).unsqueeze(-1)
        self._shares = shares[0]

    def widen(self, noise: Tensor) -> None:
        """Allows for more rounding in each value, from a source other than the decomposition."""
        pairs = torch.maximum(noise.unsqueeze(-1), noise.unsqueeze(-2))
        self._tolerance = torch.maximum(self._tolerance, pairs)
        self._bound = torch.maximum(self._bound, 2 * _largest(noise).unsqueeze(-1))

    def tied(self, gaps: Tensor) -> Tensor:
        return gaps.detach().abs() <= self._tolerance

    def doubtful(self, gaps: Tensor) -> Tensor:
        """Where a gap may be rounding: beside a dominant value, a few of a cluster stray much further."""
        return gaps.detach().abs() <= torch.minimum(self._bound, self._tolerance * gaps.shape[-1])

    def dropped(self, gaps: Tensor, torque: Tensor, terms: Tensor) -> Tensor:
        """Where a backward pass drops torque / gap, the torque being how much the loss changes as two vectors
        turn into each other, and `terms` the size of what was summed to it.

        Between the tolerance and the bound, the values cannot tell a stray from a real gap, but the loss can.
        If the torque is rounding too, the quotient is noise in either case; if it is not, it is wanted.
        """
        is_noise = size_of(torque) < terms * (4 * self._ulp)
        return self.tied(gaps) | (is_noise & (gaps.detach().abs() <= self._bound))

    def warn(self, message: str, pairs: Tensor, with_zero: Tensor | None = None) -> None:
        """Warns if `pairs` marks an entry off the diagonal, or `with_zero` a singular value."""
        index = torch.arange(pairs.shape[-1], device=pairs.device)
        found = (pairs & (index != index.unsqueeze(-1))).any(-1)
        if with_zero is not None:
            found = found | with_zero
        # The vectors of a failed matrix have been cleared.
        WARN_IF_TIED((found & (self._shares.sum(-2) > 0)).any(-1), message)
