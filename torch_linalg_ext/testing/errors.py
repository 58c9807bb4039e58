"""Errors beside another implementation's: who gets more matrices wrong?

A result can pass every ratio of `accuracy` and still have lost the small values or the derivatives that a
logarithm, a whitening or a stability test reads. These functions compare it with the truth, from a wider
dtype or from `true_values`. The first dimension of every tensor is the batch. An error is infinite
if the result is NaN, and NaN if the truth is unknown.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

__all__ = ["TOLERANCE", "Tally", "derivatives", "relative_errors", "tally", "true_values", "value_errors"]

TOLERANCE = 0.01
"""A matrix is wrong if its error is above this."""

_DIGITS = 80


@dataclass(frozen=True)
class Tally:
    """Two implementations on those matrices of a family whose truth is known.

    Attributes:
        total: The number of those matrices.
        ours, theirs: How many of them each got wrong.
        medians, tails: Our median error and theirs; and likewise the 99th percentiles.
    """

    total: int
    ours: int
    theirs: int
    medians: tuple[float, float] = field(default=(0.0, 0.0), compare=False)
    tails: tuple[float, float] = field(default=(0.0, 0.0), compare=False)

    @property
    def passed(self) -> bool:
        """Whether any matrix counts, and our count is at most 1.5 times theirs, plus 1% of the family."""
        return self.total > 0 and self.ours <= 1.5 * self.theirs + 0.01 * self.total

    def is_as_accurate(self, dtype: torch.dtype) -> bool:
        """Whether it has `passed`, our median error is at most 4 times theirs plus 16 ulps, and our 99th
        percentile at most 10 times theirs plus 100 ulps. Above `TOLERANCE`, only the count decides."""
        ulp = torch.finfo(dtype).eps
        return self.passed and all(
            ours > TOLERANCE or ours <= factor * theirs + ulps * ulp
            for (ours, theirs), factor, ulps in ((self.medians, 4, 16), (self.tails, 10, 100))
        )


def _tally_of(ours: Sequence[float], theirs: Sequence[float]) -> Tally:
    def percentiles(share: float) -> tuple[float, float]:
        rank = math.ceil(share * len(ours)) - 1
        return (sorted(ours)[rank], sorted(theirs)[rank]) if ours else (math.nan, math.nan)

    our_count, their_count = (sum(error > TOLERANCE for error in errors) for errors in (ours, theirs))
    return Tally(len(ours), our_count, their_count, percentiles(0.5), percentiles(0.99))


def tally(families: Sequence[str], ours: Tensor, theirs: Tensor) -> dict[str, Tally]:
    """Counts the wrong matrices of each family, given each matrix's family and its two errors.

    If both errors are NaN the truth is unknown, and the matrix counts for neither side. One alone is wrong.
    """
    if not (len(families),) == ours.shape == theirs.shape:
        raise ValueError(
            f"tally: expected {len(families)} errors on each side, but got the shapes {tuple(ours.shape)} "
            f"and {tuple(theirs.shape)}"
        )
    decided: dict[str, tuple[list[float], list[float]]] = {name: ([], []) for name in families}
    for name, *pair in zip(families, ours.tolist(), theirs.tolist(), strict=True):
        if not all(map(math.isnan, pair)):
            for errors, error in zip(decided[name], pair, strict=True):
                errors.append(math.inf if math.isnan(error) else error)
    return {name: _tally_of(*errors) for name, errors in decided.items()}


def _widened(function: str, result: Tensor, truth: Tensor) -> tuple[Tensor, Tensor]:
    if result.shape != truth.shape or result.ndim == 0:
        raise ValueError(
            f"{function}: the result and the truth must have one shape, with a batch, but got "
            f"{tuple(result.shape)} and {tuple(truth.shape)}"
        )
    wide = torch.complex128 if result.is_complex() or truth.is_complex() else torch.float64
    first, second = (x.detach().cpu().to(wide).reshape(len(x), -1) for x in (result, truth))
    return first, second


def _unless_unknown(errors: Tensor, truth: Tensor, like: Tensor) -> Tensor:
    """NaN where the truth is NaN, or beyond the range of the result's dtype."""
    known = (truth.abs() <= torch.finfo(like.dtype).max).all(-1)
    return torch.where(known, errors.nan_to_num(math.inf, math.inf), math.nan)


def relative_errors(result: Tensor, truth: Tensor) -> Tensor:
    """For each matrix, the largest error over the truth's largest entry: for solutions and derivatives."""
    ours, true = _widened("relative_errors", result, truth)
    size = true.abs().amax(-1).clamp(min=torch.finfo(result.dtype).tiny / TOLERANCE)
    return _unless_unknown((ours - true).abs().amax(-1) / size, true, result)


def value_errors(values: Tensor, truth: Tensor, *, resolution: float = 1e-14) -> Tensor:
    """For each matrix, the largest error of an eigenvalue or singular value, relative to that value.

    Real values are compared in order, and complex ones with the nearest on the other side. A true value below
    `resolution` times the largest may be the truth's own rounding. It stands for zero, which may be missed
    by 10 n ulps of the largest.
    """
    ours, true = _widened("value_errors", values, truth)
    sizes, info = true.abs(), torch.finfo(values.dtype)
    largest = sizes.amax(-1, keepdim=True)
    rounding = 10 * true.shape[-1] * info.eps * largest
    sizes = torch.where(sizes <= resolution * largest, rounding / TOLERANCE, sizes)
    sizes = sizes.clamp(min=info.tiny / TOLERANCE)
    if ours.is_complex():
        distances = (ours[:, None, :] - true[:, :, None]).abs() / sizes[:, :, None]
        errors = torch.maximum(distances.amin(-1), distances.amin(-2))
    else:
        errors = (ours - true).abs() / sizes
    return _unless_unknown(errors.amax(-1), true, values)


def true_values(A: Tensor, name: str) -> Tensor:
    """What `name` ("eigvalsh", "svdvals" or "eigvals") should return, by mpmath with 80 digits.

    It is the truth for float64 and complex128, and is slow: some 50 ms for a 5x5 matrix.
    """
    import mpmath  # type: ignore[import-untyped]  # torch requires it, through SymPy

    solvers: dict[str, Callable[[mpmath.matrix], Sequence[complex]]] = {
        "eigvalsh": lambda a: sorted(map(float, mpmath.eigh(a, eigvals_only=True))),
        "svdvals": lambda a: sorted(map(float, mpmath.svd(a, compute_uv=False)), reverse=True),
        "eigvals": lambda a: list(map(complex, mpmath.eig(a, right=False) if a.rows > 1 else a)),
    }
    if name not in solvers or A.ndim != 3:
        raise ValueError(
            f"true_values: expected one of {', '.join(solvers)} and a batch of matrices, but got {name!r} "
            f"and the shape {tuple(A.shape)}"
        )
    with mpmath.workdps(_DIGITS):
        values = [solvers[name](mpmath.matrix(a)) for a in A.tolist()]
    return torch.tensor(values, dtype=torch.complex128 if name == "eigvals" else torch.float64)


def _seeded_like(x: Tensor, seed: int) -> Tensor:
    """Normal numbers that are the same for every matrix of the batch, and in both precisions."""
    dtype = torch.complex64 if x.is_complex() else torch.float32
    return torch.randn(x.shape[1:], dtype=dtype, generator=torch.Generator().manual_seed(seed)).to(x)


def derivatives(function: Callable[[Tensor], Sequence[Tensor]], A: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient of a seeded linear loss of `function`'s outputs, and that gradient's own derivative.

    The second derivative is taken along a seeded change of each entry in proportion to its size, so that it
    respects the units. The outputs must not depend on a choice of order or phase.
    """
    A = A.detach().requires_grad_()
    loss = sum((_seeded_like(y, seed) * y).real.sum() for seed, y in enumerate(function(A), 1))
    assert isinstance(loss, Tensor)
    (first,) = torch.autograd.grad(loss, A, retain_graph=True)  # may take another path than the next line
    (traced,) = torch.autograd.grad(loss, A, create_graph=True)
    if not traced.requires_grad:
        return first, torch.zeros_like(A)
    (second,) = torch.autograd.grad(traced, A, A.detach() * _seeded_like(A, 0), materialize_grads=True)
    return first, second
