"""Which gaps between eigenvalues or singular values are only rounding. csrc/algorithms/ties.h is the same.

A value is computed to some ulps of its *level*: the size of the matrix where its vector lies. For a dense
matrix that is about the mean modulus, and in the small part of a graded one it is far less. The constants
below are what our kernels and LAPACK were measured to leave of true ties, at sizes from 3 to 256;
test/formulas/test_tie_rule.py holds them to that.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

from .._dispatch.inspection import is_capturing
from .._dispatch.kernel import Spec, Tensors
from .._dispatch.primitive import Primitive
from .._fallbacks.gaps import CLOSE_ULPS, NOISE_ULPS, gaps, largest_of, off_diagonal, tie_ratio, tie_tolerance
from .algebra import mm

_STRAY_ULPS = 32  # of `_dominant`


class TieWarning(UserWarning):
    """A derivative of `eigh`, `svd`, `eig` or `generalized_eigh` cannot be determined at tied values.

    That part of it is NaN. The message names a function whose derivative is exact there.
    """

    __module__ = "torch_linalg_ext"


_HERMITIAN = "matrix_sqrth, matrix_logh, matrix_exph, matrix_powh or apply_spectral"
_ADVICE = {
    "eigh": f"For V f(L) V^H, or its trace, use {_HERMITIAN}; for values alone, eigvalsh",
    "svd": "For U @ Vh or V S Vh use polar or nearest_rotation; for another function of S, apply_spectral on "
    "A^H A; for values alone, svdvals",
    "eig": "For one V f(L) V^-1, pass V as it is returned to torch_linalg_ext's inv or solve. Or use "
    "matrix_exp, matrix_log, matrix_sqrt or matrix_power, or on a Hermitian matrix apply_spectral; "
    "for values alone, eigvals",
    "generalized_eigh": "For V f(L) V^H, whiten A with B's Cholesky factor and use apply_spectral",
}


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


def _messages(outcome: str) -> dict[str, str]:
    return {
        op: f"linalg.{op}: some values are tied to within rounding, so {outcome}. {advice}."
        for op, advice in _ADVICE.items()
    }


BACKWARD = _messages("the cotangents do not determine the gradient, or the second derivative, and it is NaN")
FORWARD = _messages("the forward derivatives of their vectors are NaN, as is any second derivative of those")
HIGHER = _messages("a second derivative of the decomposition is NaN")


def reciprocal_unless(dropped: Tensor, x: Tensor) -> Tensor:
    """1 / x, and zero where `dropped`, with derivatives that are zero there too."""
    if x.is_complex():
        return torch.where(dropped, 0, torch.where(dropped, 1, x).reciprocal())
    return torch.where(dropped, torch.inf, x).reciprocal()


def sums(values: Tensor) -> Tensor:
    return values.unsqueeze(-2) + values.unsqueeze(-1)


def larger_of_pairs(x: Tensor) -> Tensor:
    return torch.maximum(x.unsqueeze(-1), x.unsqueeze(-2))


def shares_of(V: Tensor) -> Tensor:
    """For orthonormal vectors, the part of each that lies in each coordinate."""
    return V.detach().abs().square()


def size_of(g: Tensor) -> Tensor:
    """The moduli of a cotangent's entries, as constants. A batched gradient cannot be detached."""
    return (g.detach() if g.requires_grad else g).abs()


def size_of_terms(V: Tensor, g: Tensor | None, lengths: Tensor | float = 1) -> Any:
    """|V|^T |g|, to which the rounding of V^H g is proportional, with more margin for a sparse vector: it
    meets few entries of g, which may be small by cancellation."""
    if g is None:
        return None
    sizes = V.detach().abs()
    return mm((sizes * (1 + 8 * lengths / sizes.sum(-2, keepdim=True))).mT, size_of(g))


def too_close(values: Tensor) -> Tensor:
    """The pairs of values whose difference has lost all but two digits to their own last place."""
    values = values.detach()
    return gaps(values).abs() <= larger_of_pairs(values.abs() * (CLOSE_ULPS * torch.finfo(values.dtype).eps))


def _dominant(moduli: Tensor, shares: Tensor) -> Tensor:
    """For each value, the largest modulus among those whose vectors lie where its own does."""
    presence = (shares / shares.square().sum(-2, keepdim=True)).clamp(max=1).nan_to_num()
    return (shares * largest_of(presence * moduli.unsqueeze(-2))).sum(-2)


def unresolved(values: Tensor, tolerance: Tensor, *shares: Tensor) -> Tensor:
    """The pairs of values whose gap is no divisor, if no loss can be consulted. Beside a dominant value, a
    few of a cluster stray beyond the tolerance. The vectors' shares, if given, tell which are beside none."""
    values, ulp = values.detach(), torch.finfo(values.dtype).eps
    reach = torch.minimum(tie_tolerance(values), tolerance * values.shape[-1])
    if shares and tie_ratio(values) > _STRAY_ULPS * ulp:
        dominant = torch.stack([_dominant(values.abs(), share) for share in shares]).amax(0)
        reach = reach.minimum(dominant * (_STRAY_ULPS * ulp))
    reach = reach.maximum(tolerance).maximum(values.abs() * (CLOSE_ULPS * ulp))
    return off_diagonal(gaps(values).abs() <= larger_of_pairs(reach))


def levels_of(moduli: Tensor, *shares: Tensor) -> Tensor:
    """For each value, the size of the matrix where its vector lies."""
    level = largest_of(moduli)
    for share in shares:
        weights = (share * moduli.unsqueeze(-2)).sum(-1, keepdim=True)
        level = torch.minimum(level, (share * weights).sum(-2))
    return torch.maximum(level, moduli)


class Ties:
    """The rounding in a decomposition's values, given the shares of its vectors (both sides', for an SVD).

    The methods take a matrix of gaps, or of sums of singular values, which are gaps to their negatives.
    """

    def __init__(self, values: Tensor, *shares: Tensor) -> None:
        values = values.detach()
        moduli, self._ulp = values.abs(), torch.finfo(values.dtype).eps
        level, largest = levels_of(moduli, *shares), largest_of(moduli)
        # A cluster spreads as the square root of its size.
        near = gaps(values).abs() <= (level * tie_ratio(values)).unsqueeze(-1)
        self.tolerance = level * (near.to(level.dtype).sum(-1).sqrt() * (6 * self._ulp))
        self._bound = (largest * tie_ratio(values)).unsqueeze(-1)
        self.shares = shares[0]

    def tied(self, gaps: Tensor) -> Tensor:
        return gaps.detach().abs() <= larger_of_pairs(self.tolerance)

    def doubtful(self, gaps: Tensor) -> Tensor:
        """Where a gap may be rounding: beside a dominant value, a few of a cluster stray much further."""
        reach = larger_of_pairs(self.tolerance * gaps.shape[-1])
        return gaps.detach().abs() <= torch.minimum(self._bound, reach)

    def is_noise(self, torque: Tensor, terms: Tensor) -> Tensor:
        return size_of(torque) < terms * (NOISE_ULPS * self._ulp)

    def dropped(self, gaps: Tensor, torque: Tensor, terms: Tensor) -> Tensor:
        """Where a backward pass drops torque / gap, the torque being how much the loss changes as two vectors
        turn into each other, and `terms` the size of what was summed to it.

        Between the tolerance and the bound, the values cannot tell a stray from a real gap, but the loss can.
        If the torque is rounding too, the quotient is noise in either case; if it is not, it is wanted.
        """
        return self.tied(gaps) | (self.is_noise(torque, terms) & (gaps.detach().abs() <= self._bound))

    def warn(self, message: str, due: Tensor) -> None:
        """Warns if it is `due` for a matrix, unless that has failed and its vectors have been cleared."""
        WARN_IF_TIED(due & (self.shares > 0).any(-1).any(-1), message)
