"""LAPACK's test ratios: the error of a result, in units of what a backward-stable algorithm would commit.

Each function takes a batch of inputs and the results computed from them, on any device, and returns one
float64 ratio per matrix, on the CPU. A result passes when its ratio is below the op's entry in `LIMITS`.

Norms are 1-norms, ulp is `torch.finfo(A.dtype).eps` and eps is half of it. Ratios are evaluated in double
precision after scaling by powers of two, so they hold near underflow and overflow. A result that holds a NaN
gets an infinite ratio, so that no way of writing the comparison lets it pass.
"""

import math
from collections.abc import Mapping
from functools import reduce
from types import MappingProxyType

import torch
from torch import Tensor

__all__ = [
    "LIMITS",
    "cholesky_ratio",
    "det_ratio",
    "discrete_lyapunov_ratio",
    "eig_ratio",
    "eigh_ratio",
    "eigvals_ratio",
    "generalized_eigh_ratio",
    "inv_ratio",
    "lstsq_ratio",
    "lu_ratio",
    "orthonormality_ratio",
    "penrose_ratios",
    "pinv_ratio",
    "qr_ratio",
    "slogdet_ratio",
    "solve_ratio",
    "sqrt_ratio",
    "svd_ratio",
    "sylvester_ratio",
    "values_ratio",
]

# The thresholds of Reference LAPACK's test suite. It has no test of det or pinv, which take the limits of the
# factorizations that they rest on.
LIMITS: Mapping[str, float] = MappingProxyType(
    {
        "solve": 30.0,
        "inv": 30.0,
        "det": 30.0,
        "lu": 30.0,
        "lstsq": 30.0,
        "cholesky": 30.0,
        "qr": 30.0,
        "eigh": 60.0,
        "svd": 50.0,
        "pinv": 50.0,
        "eig": 20.0,
    }
)


def solve_ratio(A: Tensor, B: Tensor, X: Tensor) -> Tensor:
    """The worst column of ‖b - Ax‖ / (‖A‖ ‖x‖ eps), for A X = B. Pass a vector as a matrix of one column."""
    a, scale = _normalized(A)
    x, column_scale = _normalized(X, dims=(-2,))
    residual = _divide(_divide(_wide(B), scale), column_scale) - a @ x
    return _ratio(_column_norms(residual), _norm(a)[..., None] * _column_norms(x) * _eps(A)).amax(-1)


def inv_ratio(A: Tensor, X: Tensor) -> Tensor:
    """‖I - XA‖ / (n ‖A‖ ‖X‖ eps)."""
    a, scale = _normalized(A)
    x = _multiply(_wide(X), scale)
    return _ratio(_distance_from_identity(x @ a), A.shape[-1] * _norm(a) * _norm(x) * _eps(A))


def lu_ratio(A: Tensor, P: Tensor, L: Tensor, U: Tensor) -> Tensor:
    """‖A - PLU‖ / (n ‖A‖ eps)."""
    a, scale = _normalized(A)
    residual = a - _wide(P) @ _wide(L) @ _divide(_wide(U), scale)
    return _ratio(_norm(residual), A.shape[-1] * _norm(a) * _eps(A))


def lstsq_ratio(A: Tensor, B: Tensor, X: Tensor) -> Tensor:
    """The worst column of ‖Aᴴ (b - Ax)‖ / (max(m, n) ‖A‖ (‖b‖ + ‖A‖ ‖x‖) eps), which is LAPACK's test that
    the residual is orthogonal to A's range, with the term that an ill-conditioned A needs."""
    a, scale = _normalized(A)
    b, column_scale = _normalized(B, dims=(-2,))
    x = _divide(_multiply(_wide(X), scale), column_scale)
    norm = _norm(a)[..., None]
    unit = max(A.shape[-2:]) * norm * (_column_norms(b) + norm * _column_norms(x)) * _eps(A)
    return _ratio(_column_norms(a.mH @ (b - a @ x)), unit).amax(-1)


def slogdet_ratio(A: Tensor, sign: Tensor, logabsdet: Tensor) -> Tensor:
    """The errors of `sign` and `logabsdet` against double precision, over (n cond(A) + |logabsdet|) eps.

    Where A is so near singular that a stable algorithm may get no digit right, anything but NaN passes.
    """
    expected_sign, expected_log, tolerance = _reference_slogdet(A)
    sign, logabsdet = _wide(sign), _wide(logabsdet)
    error = torch.maximum((sign - expected_sign).abs(), (logabsdet - expected_log).abs())
    ratio = _ratio(error, tolerance + expected_log.abs() * _eps(A))
    undetermined = tolerance * LIMITS["det"] >= 1
    return ratio.masked_fill(undetermined & ~sign.isnan() & ~logabsdet.isnan(), 0)


def det_ratio(A: Tensor, det: Tensor) -> Tensor:
    """`slogdet_ratio` of a determinant. One that underflows passes if the true one underflows too."""
    det = _wide(det)
    ratio = slogdet_ratio(A, det.sgn(), det.abs().log())
    tiny = torch.finfo(A.dtype).tiny
    underflows = det.abs() < tiny
    if underflows.any():
        _, expected_log, tolerance = _reference_slogdet(A)
        ratio = ratio.masked_fill(
            underflows & (expected_log <= math.log(tiny) + LIMITS["det"] * tolerance), 0
        )
    return ratio


def cholesky_ratio(A: Tensor, L: Tensor) -> Tensor:
    """‖L Lᴴ - A‖ / (n ‖A‖ eps), for the whole Hermitian A. Pass an upper factor as `U.mH`."""
    a, scale = _normalized(A)
    factor = _wide(L)
    return _ratio(_norm(_divide(factor, scale) @ factor.mH - a), A.shape[-1] * _norm(a) * _eps(A))


def qr_ratio(A: Tensor, Q: Tensor, R: Tensor) -> Tensor:
    """The larger of ‖A - QR‖ / (m ‖A‖ eps) and ‖I - Qᴴ Q‖ / (m eps), reduced or complete."""
    a, scale = _normalized(A)
    residual = _ratio(_norm(a - _wide(Q) @ _divide(_wide(R), scale)), A.shape[-2] * _norm(a) * _eps(A))
    return torch.maximum(residual, 2 * orthonormality_ratio(Q))


def orthonormality_ratio(Q: Tensor) -> Tensor:
    """‖I - Qᴴ Q‖ / (m ulp), for columns of length m."""
    q = _wide(Q)
    return _ratio(_distance_from_identity(q.mH @ q), Q.shape[-2] * _ulp(Q))


def eigh_ratio(A: Tensor, L: Tensor, V: Tensor) -> Tensor:
    """The larger of ‖A - V diag(L) Vᴴ‖ / (n ‖A‖ ulp) and V's `orthonormality_ratio`. All of A is read."""
    a, scale = _normalized(A)
    v = _wide(V)
    residual = a - (v * _divide(_wide(L)[..., None, :], scale)) @ v.mH
    return torch.maximum(_ratio(_norm(residual), A.shape[-1] * _norm(a) * _ulp(A)), orthonormality_ratio(V))


def svd_ratio(A: Tensor, U: Tensor, S: Tensor, Vh: Tensor) -> Tensor:
    """The largest of ‖A - U diag(S) Vh‖ / (max(m, n) ‖A‖ ulp) and the `orthonormality_ratio` of U and V."""
    a, scale = _normalized(A)
    k = min(A.shape[-2:])
    residual = a - (_wide(U[..., :k]) * _divide(_wide(S)[..., None, :], scale)) @ _wide(Vh[..., :k, :])
    ratio = _ratio(_norm(residual), max(A.shape[-2:]) * _norm(a) * _ulp(A))
    return reduce(torch.maximum, (ratio, orthonormality_ratio(U), orthonormality_ratio(Vh.mH)))


def eig_ratio(A: Tensor, L: Tensor, V: Tensor) -> Tensor:
    """‖AV - V diag(L)‖ / (‖A‖ ‖V‖ ulp). A zero eigenvector, which would satisfy that, fails."""
    a, scale = _normalized(A)
    v = _wide(V)
    lengths = _column_norms(v)
    residual = a.to(v.dtype) @ v - v * _divide(_wide(L)[..., None, :], scale)
    ratio = _ratio(_norm(residual), _norm(a) * lengths.amax(-1) * _ulp(A))
    return ratio.masked_fill((lengths == 0).any(-1), math.inf)


def values_ratio(A: Tensor, values: Tensor, expected: Tensor) -> Tensor:
    """max |values - expected| / (max(m, n) ‖A‖ ulp): `eigvalsh` against `eigh`, `svdvals` against `svd`."""
    a, scale = _normalized(A)
    difference = _divide(_wide(values) - _wide(expected), scale[..., 0])
    return _ratio(difference.abs().amax(-1), max(A.shape[-2:]) * _norm(a) * _ulp(A))


def eigvals_ratio(A: Tensor, values: Tensor, L: Tensor, V: Tensor) -> Tensor:
    """How far `values` are from the eigenvalues of the decomposition (L, V), in any order.

    The distance between the two sets is divided by n ‖A‖ ulp cond(V), after the Bauer-Fike theorem. That says
    little of a defective matrix, so the sum of the values is also held to the trace, within n ‖A‖ ulp.
    """
    a, scale = _normalized(A)
    got, expected = (_divide(_wide(x), scale[..., 0]) for x in (values, L))
    unit = A.shape[-1] * _norm(a) * _ulp(A)
    distances = (got[..., :, None] - expected[..., None, :]).abs()
    distance = torch.maximum(distances.amin(-1).amax(-1), distances.amin(-2).amax(-1))
    ratio = _ratio(distance, unit)
    inexact = (ratio > 0) & ratio.isfinite()
    ratio[inexact] /= _condition(_wide(V)[inexact])
    return torch.maximum(ratio, _ratio((got.sum(-1) - a.diagonal(0, -2, -1).sum(-1)).abs(), unit))


def penrose_ratios(A: Tensor, X: Tensor, *, rtol: float | None = None) -> Tensor:
    """The four Penrose conditions for X = pinv(A, rtol=rtol), along a new last dimension.

    With u = max(m, n) κ ulp, they are ‖AXA - A‖ / (‖A‖ (u + rtol)), ‖XAX - X‖ / (‖X‖ u), ‖AX - (AX)ᴴ‖ / u
    and ‖XA - (XA)ᴴ‖ / u. κ is ‖A‖ ‖X‖, but at most the condition number of the part of A that the cut-off may
    keep, so that a wrong X cannot excuse itself by being large. `rtol` defaults to pinv's, max(m, n) ulp.
    """
    rounding = max(A.shape[-2:]) * _ulp(A)
    rtol = rounding if rtol is None else rtol
    a, scale = _normalized(A)
    x = _multiply(_wide(X), scale)
    norm_a, norm_x = _norm(a), _norm(x)

    singular_values = _singular_values(a)
    relative = (singular_values / singular_values[..., :1]).nan_to_num(1.0)
    smallest_kept = relative.masked_fill(relative < rtol - rounding, 1.0).amin(-1).clamp(min=rtol)
    unit = rounding * torch.minimum(norm_a * norm_x, 1 / smallest_kept).clamp(min=1.0)

    ax, xa = a @ x, x @ a
    conditions = (
        _ratio(_norm(ax @ a - a), norm_a * (unit + rtol)),
        _ratio(_norm(xa @ x - x), norm_x * unit),
        _ratio(_norm(ax - ax.mH), unit),
        _ratio(_norm(xa - xa.mH), unit),
    )
    return torch.stack(conditions, -1)


def pinv_ratio(A: Tensor, X: Tensor, *, rtol: float | None = None) -> Tensor:
    """The worst of the four `penrose_ratios`."""
    return penrose_ratios(A, X, rtol=rtol).amax(-1)


def generalized_eigh_ratio(A: Tensor, B: Tensor, L: Tensor, V: Tensor) -> Tensor:
    """The larger of ‖AV - BV diag(L)‖ / (n (‖A‖ + ‖B‖ ‖L‖) ‖V‖ ulp) and ‖I - Vᴴ B V‖ / (n ‖B‖ ‖V‖² ulp)."""
    (a, a_scale), (b, b_scale), unit = _normalized(A), _normalized(B), A.shape[-1] * _ulp(A)
    v, values = _multiply(_wide(V), b_scale.sqrt()), _wide(L)[..., None, :] * (b_scale / a_scale)
    size = (_norm(a) + _norm(b) * _norm(values)) * _norm(v)
    metric = _ratio(_distance_from_identity(v.mH @ b @ v), _norm(b) * _norm(v) ** 2 * unit)
    return torch.maximum(_ratio(_norm(a @ v - b @ v * values), size * unit), metric)


def sqrt_ratio(A: Tensor, X: Tensor) -> Tensor:
    """‖A - X X‖ / (n ‖X‖² ulp)."""
    x, scale = _normalized(X)
    residual = _divide(_divide(_wide(A), scale), scale) - x @ x
    return _ratio(_norm(residual), A.shape[-1] * _norm(x) ** 2 * _ulp(A))


def sylvester_ratio(A: Tensor, B: Tensor, Q: Tensor, X: Tensor) -> Tensor:
    """‖AX + XB - Q‖ / (max(m, n) (‖A‖ + ‖B‖) ‖X‖ ulp). Lyapunov's equation has `A.mH` for B."""
    scale, (x, x_scale) = torch.maximum(_normalized(A)[1], _normalized(B)[1]), _normalized(X)
    a, b = _divide(_wide(A), scale), _divide(_wide(B), scale)
    residual = a @ x + x @ b - _divide(_divide(_wide(Q), scale), x_scale)
    return _ratio(_norm(residual), max(X.shape[-2:]) * (_norm(a) + _norm(b)) * _norm(x) * _ulp(A))


def discrete_lyapunov_ratio(A: Tensor, Q: Tensor, X: Tensor) -> Tensor:
    """‖A X Aᴴ - X + Q‖ / (n (‖A‖ ‖Aᴴ‖ + 1) ‖X‖ ulp)."""
    a, (x, scale) = _wide(A), _normalized(X)
    residual = a @ x @ a.mH - x + _divide(_wide(Q), scale)
    return _ratio(_norm(residual), A.shape[-1] * (_norm(a) * _norm(a.mH) + 1) * _norm(x) * _ulp(A))


def _ulp(a: Tensor) -> float:
    return torch.finfo(a.dtype).eps


def _eps(a: Tensor) -> float:
    return _ulp(a) / 2


def _wide(a: Tensor) -> Tensor:
    return a.detach().to("cpu", torch.complex128 if a.is_complex() else torch.float64).resolve_conj()


def _parts(a: Tensor) -> Tensor:
    """The real and imaginary parts along a new last dimension."""
    return torch.view_as_real(a) if a.is_complex() else a[..., None]


def _from_parts(parts: Tensor) -> Tensor:
    return torch.view_as_complex(parts.contiguous()) if parts.shape[-1] == 2 else parts[..., 0]


def _multiply(a: Tensor, scale: Tensor) -> Tensor:
    return _from_parts(_parts(a) * scale[..., None])


def _divide(a: Tensor, scale: Tensor) -> Tensor:
    """Part by part: a complex division is not exact, and may overflow on the way."""
    return _from_parts(_parts(a) / scale[..., None])


def _normalized(a: Tensor, dims: tuple[int, ...] = (-2, -1)) -> tuple[Tensor, Tensor]:
    """`a` in double precision, over the power of two that brings its largest part into [1, 2); that power."""
    a = _wide(a)
    largest = _parts(a).abs().amax((*(dim - 1 for dim in dims), -1), keepdim=True)[..., 0]
    scale = torch.where(largest > 0, largest / (2 * torch.frexp(largest).mantissa), 1.0)
    return _divide(a, scale), scale


def _column_norms(a: Tensor) -> Tensor:
    return a.abs().sum(-2)


def _norm(a: Tensor) -> Tensor:
    return _column_norms(a).amax(-1)


def _distance_from_identity(a: Tensor) -> Tensor:
    return _norm(a - torch.eye(a.shape[-1], dtype=a.dtype, device=a.device))


def _ratio(error: Tensor, unit: Tensor | float) -> Tensor:
    """error / unit, where no error passes even against a zero unit, and NaN becomes infinity."""
    return torch.where(error == 0, 0.0, error / unit).nan_to_num(math.inf, math.inf)


def _singular_values(a: Tensor) -> Tensor:
    """Non-finite entries count as zero, because ATen raises on them. The caller's residual shows them."""
    values: Tensor = torch.linalg.svdvals(a.nan_to_num(0.0, 0.0, 0.0))
    return values


def _condition(a: Tensor) -> Tensor:
    values = _singular_values(a)
    return (values[..., 0] / values[..., -1]).nan_to_num(math.inf, math.inf)


def _reference_slogdet(A: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The sign and logarithm in double precision, and a stable algorithm's error, n cond(A) eps."""
    a, scale = _normalized(A)
    n = A.shape[-1]
    sign, logabsdet = torch.linalg.slogdet(a)
    return sign, logabsdet + n * scale[..., 0, 0].log(), n * _condition(a) * _eps(A)
