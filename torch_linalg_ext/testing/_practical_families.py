"""The generators behind `matrices.from_practice`: one function a family, in double precision."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Order:
    """A request for `count` matrices, n x n, of `dtype` (float64 or complex128), to be rounded to `ulp`."""

    count: int
    n: int
    dtype: torch.dtype
    ulp: float
    generator: torch.Generator

    @property
    def decades(self) -> float:
        """How far units differ: 4 decades in float32, so that variances differ by more than 1 / ulp."""
        return -0.6 * math.log10(self.ulp)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(self.count, *shape, dtype=torch.float64, generator=self.generator)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(self.count, *shape, dtype=self.dtype, generator=self.generator)

    def real(self) -> "Order":
        return replace(self, dtype=torch.float64)

    def units(self) -> Tensor:
        """Scales in no order, which span up to `decades`."""
        scales: Tensor = 10 ** (self.decades * self.uniform(self.n))
        return scales

    def orthonormal(self) -> Tensor:
        q: Tensor = torch.linalg.qr(self.normal(self.n, self.n)).Q
        return q

    def eye(self) -> Tensor:
        return torch.eye(self.n, dtype=torch.float64)


Family = Callable[[Order], Tensor]


def _scaled(a: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    return a * rows[:, :, None] * columns[:, None, :]


def _in_blocks(family: Family, size: int, *, graded: bool = False) -> Family:
    """Blocks of that size on the diagonal. Graded ones differ in scale by up to twice `decades`."""

    def blocks(o: Order) -> Tensor:
        a = torch.zeros(o.count, o.n, o.n, dtype=o.dtype)
        step = min(size, (o.n + 1) // 2) if graded else size
        for first in range(0, o.n, step):
            block = family(replace(o, n=min(step, o.n - first)))
            scale = 10 ** (o.decades * (2 * o.uniform(1, 1) - 1)) if graded else 1
            a[:, first : first + step, first : first + step] = block * scale
        return a

    return blocks


# Positive definite.


def _gram(samples: Tensor) -> Tensor:
    return samples.mH @ samples / samples.shape[-2]


def _covariance(o: Order) -> Tensor:
    """Of variables that share one factor."""
    rows = 2 * o.n + 4
    return _gram(o.normal(rows, o.n) + o.normal(rows, 1) * o.uniform(1, 1))


def _whitened(o: Order) -> Tensor:
    """Of independent variables in one unit, with a condition number of about 9."""
    return _gram(o.normal(4 * o.n + 4, o.n))


def _in_units(family: Family, order: str) -> Family:
    def scaled(o: Order) -> Tensor:
        units = o.units() if order == "shuffled" else o.units().sort(descending=order == "descending").values
        return _scaled(family(o), units, units)

    return scaled


def _uncentred(o: Order) -> Tensor:
    return _gram(o.normal(2 * o.n + 4, o.n) + o.uniform(1, o.n) * o.ulp**-0.2)


def _power_law(o: Order) -> Tensor:
    steepest = min(4.0, o.decades / math.log10(o.n + 1))
    values = torch.arange(1.0, o.n + 1, dtype=torch.float64) ** (-steepest * (1 + o.uniform(1, 1)) / 2)
    q = o.orthonormal()
    return q * values @ q.mH


# Hermitian.


def _laplacian(o: Order) -> Tensor:
    """Of a path with some shortcuts. The weights are powers of two, so it is exactly singular."""
    edges = ((o.uniform(o.n, o.n) < 1.5 / o.n) | (o.eye().roll(1, 1) > 0)).triu(1)
    weights = edges * 2 ** (3 * o.decades * o.uniform(o.n, o.n)).floor()
    weights = weights + weights.mT
    return weights.sum(-1).diag_embed() - weights


def _sparse(o: Order) -> Tensor:
    """Zeros, and about two entries in a row that are 1, -1 or a tiny number."""
    tiny = 2 ** (math.log2(o.ulp) * (0.5 + 0.5 * o.uniform(1, 1))).round()
    sizes = torch.where(o.uniform(o.n, o.n) < 0.3, tiny, 1.0)
    return sizes * (o.uniform(o.n, o.n) - 0.5).sign() * (o.uniform(o.n, o.n) < 2 / (o.n + 1))


def _mirrored(family: Family) -> Family:
    def hermitian(o: Order) -> Tensor:
        a = family(o).tril()
        return a + a.mH

    return hermitian


# General.


def _random(o: Order) -> Tensor:
    return o.normal(o.n, o.n)


def _near_identity(o: Order) -> Tensor:
    """A deformation gradient, or a residual layer. Its eigenvalues lie within about 1/3 of 1."""
    return o.eye() + _random(o) / (3 * o.n**0.5)


def _companion_of(roots: Tensor) -> Tensor:
    """The coefficients stand in the first row. They must come out real."""
    count, n = roots.shape
    coefficients = torch.ones(count, 1, dtype=roots.dtype)
    for root in roots.mT:
        padded = torch.nn.functional.pad(coefficients, (0, 1))
        coefficients = padded - root[:, None] * padded.roll(1, -1)
    a = torch.ones(count, n - 1, dtype=torch.float64).diag_embed(-1)
    a[:, 0] = -coefficients[:, 1:].real
    return a


def _stiff_companion(o: Order) -> Tensor:
    """One fast root, and slow ones that are all stable."""
    slow = 10 ** (-o.decades * (0.3 + 0.7 * o.uniform(1))) * (torch.arange(o.n) + 0.3 * o.uniform(o.n))
    return _companion_of(-torch.cat([1 + o.uniform(1), slow[:, 1:]], -1))


def _filter(o: Order) -> Tensor:
    """An analog Butterworth filter, with a cut-off from slow to fast."""
    angles = math.pi * (2 * torch.arange(o.n, dtype=torch.float64) + o.n + 1) / (2 * o.n)
    return _companion_of(10 ** (o.decades * (1.5 * o.uniform(1) - 0.75)) * torch.exp(1j * angles))


def _oscillators(o: Order) -> Tensor:
    """Positions and velocities of light and heavy masses on a chain of damped springs."""
    k = o.n // 2
    a = -o.eye().repeat(o.count, 1, 1)
    chain = 2 * torch.eye(k) - torch.eye(k + 1)[1:, :k] - torch.eye(k + 1)[:k, 1:]
    frequencies = 10 ** (0.75 * o.decades * o.uniform(k))
    a[:, :k, :k], a[:, :k, k : 2 * k] = 0, torch.eye(k)
    a[:, k : 2 * k, :k] = -(frequencies**2)[:, :, None] * chain
    a[:, k : 2 * k, k : 2 * k] = -(0.2 * frequencies * o.uniform(k)).diag_embed()
    return a


def _changed_units(o: Order) -> Tensor:
    units = o.units() ** 2
    return _scaled(_random(o), units, 1 / units)


def _block_triangular(o: Order) -> Tensor:
    """A slow system that drives a fast one."""
    a, k = _random(o), o.n // 2
    a[:, k:, :k] = 0
    a[:, k:, k:] *= 10 ** (-2 * o.decades * o.uniform(1, 1))
    return a


def _softmax(o: Order) -> Tensor:
    return (_random(o.real()) * 2 * o.decades * o.uniform(1, 1)).softmax(-1)


def _markov(o: Order) -> Tensor:
    """Transition rates from slow to fast, with a leak from every state."""
    rates = o.uniform(o.n, o.n) * (o.uniform(o.n, o.n) < 3 / o.n) * (1 - o.eye())
    return (rates - (rates.sum(-1) + 0.1 * o.uniform(o.n)).diag_embed()) / o.units()[:, :, None]


def _rotation(o: Order, angles: Tensor) -> Tensor:
    """By the angles, one for each of n // 2 random planes."""
    k = o.n // 2
    a = o.eye().repeat(o.count, 1, 1)
    a[:, :k, :k] = a[:, k : 2 * k, k : 2 * k] = angles[:, :k].cos().diag_embed()
    a[:, k : 2 * k, :k] = angles[:, :k].sin().diag_embed()
    a[:, :k, k : 2 * k] = -a[:, k : 2 * k, :k]
    q = o.real().orthonormal()
    return q @ a @ q.mT


def _pose(o: Order) -> Tensor:
    """A rotation, with a translation in the last column."""
    a = o.eye().repeat(o.count, 1, 1)
    a[:, :-1, :-1] = _rotation(replace(o, n=o.n - 1), math.pi * o.uniform(o.n))
    a[:, :-1, -1] = o.real().normal(o.n - 1) * 10 ** (o.decades * o.uniform(1))
    return a


_companion = _in_blocks(_stiff_companion, 5)

POSITIVE_DEFINITE: dict[str, Family] = {
    **{f"units_{order}": _in_units(_covariance, order) for order in ("ascending", "descending", "shuffled")},
    "independent_groups": _in_units(_in_blocks(_covariance, 3), "shuffled"),
    "covariance_blocks": _in_blocks(_covariance, 8, graded=True),
    "uncentred": _uncentred,
    "power_law": _power_law,
    "whitened": _whitened,
}

HERMITIAN: dict[str, Family] = {
    **POSITIVE_DEFINITE,
    "indefinite_in_units": _in_units(_mirrored(_random), "shuffled"),
    "laplacian": _laplacian,
    "sparse_symmetric": _mirrored(_sparse),
}

GENERAL: dict[str, Family] = {
    **{name: HERMITIAN[name] for name in ("units_ascending", "units_descending", "units_shuffled")},
    **{name: HERMITIAN[name] for name in ("uncentred", "laplacian")},
    "companion_first_row": _companion,
    "companion_first_column": lambda o: _companion(o).mT,
    "companion_last_row": lambda o: _companion(o).flip(-2, -1),
    "companion_last_column": lambda o: _companion(o).flip(-2, -1).mT,
    "filter": _in_blocks(_filter, 5),
    "oscillators": _oscillators,
    "changed_units": _changed_units,
    "rows_in_units": lambda o: _random(o) * o.units()[:, :, None] ** 2,
    "columns_in_units": lambda o: _random(o) * o.units()[:, None, :] ** 2,
    "blocks": _in_blocks(_random, 8, graded=True),
    "block_triangular": _block_triangular,
    "softmax": _softmax,
    "markov": _markov,
    "sparse": _sparse,
    "pose": _pose,
    "pose_transposed": lambda o: _pose(o).mT,
    "rotation_near_0": lambda o: _rotation(o, 1 / o.units()),
    "rotation_near_pi": lambda o: _rotation(o, math.pi - 1 / o.units()),
    "near_identity": _near_identity,
}
