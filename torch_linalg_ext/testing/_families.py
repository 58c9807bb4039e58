"""The generators behind `matrices`: one function a family, in double precision and at unit scale."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Recipe:
    """A request for an m x n matrix of `dtype` (float64 or complex128), to be rounded to `ulp` later."""

    m: int
    n: int
    dtype: torch.dtype
    ulp: float
    generator: torch.Generator

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, generator=self.generator)

    def orthonormal(self, rows: int, columns: int) -> Tensor:
        q: Tensor = torch.linalg.qr(self.normal(rows, columns)).Q
        return q

    def signs(self, count: int) -> Tensor:
        return 2.0 * torch.randint(2, (count,), generator=self.generator).double() - 1

    def quarter_turns(self, count: int) -> Tensor:
        turns = torch.tensor([1, 1j, -1, -1j], dtype=torch.complex128)
        return turns[torch.randint(4, (count,), generator=self.generator)]


Family = Callable[[Recipe], Tensor]

# Spectra: (count, ulp) -> values from 1 downwards.

Spectrum = Callable[[int, float], Tensor]


def _arithmetic(count: int, smallest: float) -> Tensor:
    return torch.linspace(1, smallest, count, dtype=torch.float64)


def _geometric(count: int, smallest: float) -> Tensor:
    return smallest ** torch.linspace(0, 1, count, dtype=torch.float64)


def _clustered_small(count: int, smallest: float) -> Tensor:
    return torch.tensor([1.0] + [smallest] * (count - 1), dtype=torch.float64)


def _clustered_large(count: int, smallest: float) -> Tensor:
    return torch.tensor([1.0] * (count - 1) + [smallest], dtype=torch.float64)


_SPECTRA: dict[str, Spectrum] = {
    "arithmetic": _arithmetic,
    "geometric": _geometric,
    "clustered_small": _clustered_small,
    "clustered_large": _clustered_large,
    "condition_2": lambda count, _: _geometric(count, 0.5),
    "condition_sqrt": lambda count, ulp: _geometric(count, math.sqrt(10 * ulp)),
    "condition_max": lambda count, ulp: _geometric(count, 10 * ulp),
}


def _with_singular_values(spectrum: Spectrum) -> Family:
    def family(r: Recipe) -> Tensor:
        k = min(r.m, r.n)
        return (r.orthonormal(r.m, k) * spectrum(k, r.ulp)) @ r.orthonormal(r.n, k).mH

    return family


def _with_eigenvalues(spectrum: Spectrum, *, signed: bool) -> Family:
    def family(r: Recipe) -> Tensor:
        # A definite matrix stops at a condition number of 0.1 / ulp, where rounding cannot undo that.
        values = spectrum(r.n, r.ulp) * r.signs(r.n) if signed else spectrum(r.n, r.ulp).clamp(min=10 * r.ulp)
        q = r.orthonormal(r.n, r.n)
        return (q * values) @ q.mH

    return family


def _similar_to_diagonal(spectrum: Spectrum) -> Family:
    """X diag(values) X^-1 with cond(X) = 10: not normal, yet with well-conditioned eigenvalues."""

    def family(r: Recipe) -> Tensor:
        u, v, stretch = r.orthonormal(r.n, r.n), r.orthonormal(r.n, r.n), _geometric(r.n, 0.1)
        return ((u * stretch) @ v.mH * spectrum(r.n, r.ulp) * r.signs(r.n)) @ (v / stretch) @ u.mH

    return _cropped(family)


# Patterns of any shape.


def _random(r: Recipe) -> Tensor:
    return r.normal(r.m, r.n)


def _identity(r: Recipe) -> Tensor:
    return torch.eye(r.m, r.n, dtype=r.dtype)


def _diagonal(r: Recipe) -> Tensor:
    k = min(r.m, r.n)
    a = torch.zeros(r.m, r.n, dtype=r.dtype)
    a.diagonal().copy_(_geometric(k, r.ulp)[torch.randperm(k, generator=r.generator)] * r.normal(k).sgn())
    return a


def _zeroed(
    rows: Callable[[int], slice] | None = None, columns: Callable[[int], slice] | None = None
) -> Family:
    def family(r: Recipe) -> Tensor:
        a = _random(r)
        if rows:
            a[rows(r.m)] = 0
        if columns:
            a[:, columns(r.n)] = 0
        return a

    return family


def _first(_size: int) -> slice:
    return slice(0, 1)


def _middle(size: int) -> slice:
    return slice(size // 2, size // 2 + 1)


def _second_half(size: int) -> slice:
    return slice(size // 2, size)


def _zero_leading_pivot(r: Recipe) -> Tensor:
    a = _random(r)
    a[0, 0] = 0
    return a


def _graded(r: Recipe) -> Tensor:
    smallest = math.sqrt(r.ulp)
    return _geometric(r.m, smallest)[:, None] * _random(r) * _geometric(r.n, smallest)


def _badly_balanced(r: Recipe) -> Tensor:
    smallest = math.sqrt(r.ulp)
    return _geometric(r.m, smallest)[:, None] * _random(r) / _geometric(r.n, smallest)


def _gram_of_vector(r: Recipe) -> Tensor:
    v = r.normal(r.n, 1)
    return v @ v.mH


# The classical matrices: real, square, and functions of the order alone.


def _grid(n: int) -> tuple[Tensor, Tensor]:
    index = torch.arange(n, dtype=torch.float64)
    return index[:, None], index[None, :]


def _wilkinson(n: int) -> Tensor:
    """Tridiagonal; its largest eigenvalues come in pairs that agree to many digits."""
    i, j = _grid(n)
    return (i == j) * (i - (n - 1) / 2).abs() + ((i - j).abs() == 1)


def _hilbert(n: int) -> Tensor:
    i, j = _grid(n)
    return (i + j + 1).reciprocal()


def _kahan(n: int) -> Tensor:
    """Triangular, and far closer to singular than its diagonal suggests. 1.2 is the customary angle."""
    i, j = _grid(n)
    return torch.pow(math.sin(1.2), i) * ((i == j).double() - math.cos(1.2) * (j > i).double())


def _frank(n: int) -> Tensor:
    """Hessenberg with determinant 1; its small eigenvalues are ill-conditioned."""
    i, j = _grid(n)
    return (n - torch.maximum(i, j)) * (j >= i - 1)


def _grcar(n: int) -> Tensor:
    """Toeplitz and far from normal."""
    i, j = _grid(n)
    return ((j >= i) & (j <= i + 3)).double() - (j == i - 1).double()


def _nilpotent(n: int) -> Tensor:
    i, j = _grid(n)
    return (j == i + 1).double()


def _jordan(n: int) -> Tensor:
    return torch.eye(n, dtype=torch.float64) + _nilpotent(n)


def _cyclic(n: int) -> Tensor:
    """A fixed point of the QR iteration with the standard shifts."""
    return torch.eye(n, dtype=torch.float64).roll(1, 0)


def _companion(n: int) -> Tensor:
    """Of 1 + x + x^2/2! + ... + x^n/n!, with x scaled by n so that the coefficients stay in range."""
    a = _nilpotent(n).mT.clone()
    a[0] = -(torch.arange(n, 0, -1, dtype=torch.float64) / n).cumprod(0)
    return a


def _hadamard(n: int) -> Tensor:
    """The leading block of Sylvester's construction, which is orthogonal when n is a power of two."""
    a = torch.ones(1, 1, dtype=torch.float64)
    while len(a) < n:
        a = torch.cat([torch.cat([a, a], 1), torch.cat([a, -a], 1)])
    return a[:n, :n]


def _second_difference(n: int) -> Tensor:
    return 2 * torch.eye(n, dtype=torch.float64) - _nilpotent(n) - _nilpotent(n).mT


def _skew_symmetric(r: Recipe) -> Tensor:
    a = _random(replace(r, dtype=torch.float64))
    return _rotated(a - a.mT, r)


def _rotated(a: Tensor, r: Recipe) -> Tensor:
    """For a complex dtype, D A D^H with powers of i in D: an exact unitary similarity."""
    if not r.dtype.is_complex:
        return a
    turns = r.quarter_turns(len(a))
    return turns[:, None] * a * turns.conj()


def _cropped(square: Family) -> Family:
    """Extends a family of square matrices to every shape, by taking a leading block."""

    def family(r: Recipe) -> Tensor:
        order = max(r.m, r.n)
        return square(replace(r, m=order, n=order))[: r.m, : r.n]

    return family


def _classical(matrix: Callable[[int], Tensor]) -> Family:
    return _cropped(lambda r: _rotated(matrix(r.n), r))


def _definite(semidefinite: Family) -> Family:
    """Raises the diagonal by enough to outweigh the rounding of every entry of its row."""

    def family(r: Recipe) -> Tensor:
        a = semidefinite(r)
        return a + torch.diag(10 * r.n * r.ulp * a.diagonal())

    return family


def _gram(factor: Family) -> Family:
    def product(r: Recipe) -> Tensor:
        a = factor(r)
        return a @ a.mH

    return _definite(product)


GENERAL: dict[str, Family] = {
    "zero": lambda r: torch.zeros(r.m, r.n, dtype=r.dtype),
    "identity": _identity,
    "diagonal": _diagonal,
    "upper_triangular": lambda r: _random(r).triu(),
    "lower_triangular": lambda r: _random(r).tril(),
    "random": _random,
    **{name: _with_singular_values(spectrum) for name, spectrum in _SPECTRA.items()},
    "arithmetic_eigenvalues": _similar_to_diagonal(_arithmetic),
    "geometric_eigenvalues": _similar_to_diagonal(_geometric),
    "clustered_eigenvalues": _similar_to_diagonal(_clustered_small),
    "zero_row": _zeroed(rows=_middle),
    "zero_column": _zeroed(columns=_first),
    "zero_half": _zeroed(columns=_second_half),
    "zero_leading_pivot": _zero_leading_pivot,
    "rank_one": lambda r: r.normal(r.m, 1) @ r.normal(1, r.n),
    "graded": _graded,
    "row_graded": lambda r: _geometric(r.m, r.ulp)[:, None] * _random(r),
    "column_graded": lambda r: _random(r) * _geometric(r.n, r.ulp),
    "badly_balanced": _badly_balanced,
    "skew_symmetric": _cropped(_skew_symmetric),
    "wilkinson": _classical(_wilkinson),
    "hilbert": _classical(_hilbert),
    "kahan": _classical(_kahan),
    "frank": _classical(_frank),
    "grcar": _classical(_grcar),
    "jordan": _classical(_jordan),
    "nilpotent": _classical(_nilpotent),
    "cyclic": _classical(_cyclic),
    "companion": _classical(_companion),
    "hadamard": _classical(_hadamard),
}

# `matrices` takes the Hermitian part of what the next two tables give.

HERMITIAN: dict[str, Family] = {
    **{name: GENERAL[name] for name in ("zero", "identity", "diagonal", "random")},
    **{name: _with_eigenvalues(spectrum, signed=True) for name, spectrum in _SPECTRA.items()},
    "zero_row": _zeroed(rows=_middle, columns=_middle),
    "zero_half": _zeroed(rows=_second_half, columns=_second_half),
    "zero_leading_pivot": _zero_leading_pivot,
    "rank_one": _gram_of_vector,
    "graded": _graded,
    "reverse_graded": lambda r: _graded(r).flip(0, 1),
    "second_difference": _classical(_second_difference),
    **{name: GENERAL[name] for name in ("wilkinson", "hilbert", "nilpotent", "cyclic", "hadamard")},
}

POSITIVE_DEFINITE: dict[str, Family] = {
    "identity": _identity,
    "diagonal": lambda r: _diagonal(r).abs(),
    "random": _gram(_random),
    **{name: _with_eigenvalues(spectrum, signed=False) for name, spectrum in _SPECTRA.items()},
    "rank_one": _definite(_gram_of_vector),
    "graded": _gram(lambda r: _geometric(r.n, math.sqrt(r.ulp))[:, None] * _random(r)),
    "second_difference": _classical(_second_difference),
    "wilkinson": _classical(lambda n: _wilkinson(n) + 2 * torch.eye(n, dtype=torch.float64)),
    "hilbert": _definite(GENERAL["hilbert"]),
    "kahan": _gram(GENERAL["kahan"]),
    "frank": _gram(GENERAL["frank"]),
}
