"""Named families of matrices that break linear-algebra kernels, mixed into seeded batches.

The families are LAPACK's test matrices (prescribed spectra and condition numbers, zero rows and columns) and
the classical examples (Wilkinson, Hilbert, Kahan, Frank, Grcar, ...). Each comes at five scalings, from near
underflow to near overflow. `accuracy` has the ratios that judge a result on them.

`from_practice` makes data as users have it, in mixed units, on which `errors` judges a result.
"""

import math
import zlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from . import _families, _practical_families

__all__ = [
    "GENERAL_FAMILIES",
    "HERMITIAN_FAMILIES",
    "POSITIVE_DEFINITE_FAMILIES",
    "PRACTICAL_FAMILIES",
    "SCALINGS",
    "Batch",
    "from_practice",
    "general",
    "hermitian",
    "positive_definite",
]

GENERAL_FAMILIES = tuple(_families.GENERAL)
HERMITIAN_FAMILIES = tuple(_families.HERMITIAN)
POSITIVE_DEFINITE_FAMILIES = tuple(_families.POSITIVE_DEFINITE)
_PRACTICAL = {
    "general": _practical_families.GENERAL,
    "hermitian": _practical_families.HERMITIAN,
    "positive_definite": _practical_families.POSITIVE_DEFINITE,
}
PRACTICAL_FAMILIES = {kind: tuple(table) for kind, table in _PRACTICAL.items()}
SCALINGS = ("unit", "underflow", "overflow", "sqrt_underflow", "sqrt_overflow")

_DTYPES = (torch.float32, torch.float64, torch.complex64, torch.complex128)
_WIDEST_PACK = 16  # float32 lanes in a 512-bit register


@dataclass(frozen=True)
class Batch:
    """Matrices of one shape and dtype on the CPU, with the family and the scaling of each."""

    matrices: Tensor
    families: tuple[str, ...]
    scalings: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.families)

    def label(self, index: int) -> str:
        """Names a matrix in a report, such as `hilbert/overflow`."""
        return f"{self.families[index]}/{self.scalings[index]}"

    def is_from(self, *families: str) -> Tensor:
        """A boolean mask of the matrices that belong to one of `families`."""
        return torch.tensor([family in families for family in self.families], device="cpu")


def general(
    m: int,
    n: int | None = None,
    *,
    dtype: torch.dtype,
    families: Iterable[str] = GENERAL_FAMILIES,
    scalings: Iterable[str] = SCALINGS,
    seed: int = 0,
) -> Batch:
    """Every family at every scaling, as m x n matrices (square if `n` is omitted). Some are singular.

    The batch is shuffled, so that easy and hard matrices share a SIMD pack. Matrices are repeated as needed
    to make its length odd and above 16, so that it fills a pack of any width and leaves a partial one.

    Args:
        m, n: the shape of a matrix.
        dtype: float32, float64, complex64 or complex128.
        families: names from `GENERAL_FAMILIES`.
        scalings: names from `SCALINGS`. A scaling is an exact power of two, which brings the largest entry
            near 1, safemin / ulp, max * ulp, or the square root of one of those.
        seed: a matrix depends on this, its family, shape and dtype alone, not on the global generator.
    """
    return _mix(_families.GENERAL, m, m if n is None else n, dtype, families, scalings, seed, hermitian=False)


def hermitian(
    n: int,
    *,
    dtype: torch.dtype,
    families: Iterable[str] = HERMITIAN_FAMILIES,
    scalings: Iterable[str] = SCALINGS,
    seed: int = 0,
) -> Batch:
    """As `general`, for exactly Hermitian n x n matrices, indefinite and singular ones among them."""
    return _mix(_families.HERMITIAN, n, n, dtype, families, scalings, seed, hermitian=True)


def positive_definite(
    n: int,
    *,
    dtype: torch.dtype,
    families: Iterable[str] = POSITIVE_DEFINITE_FAMILIES,
    scalings: Iterable[str] = SCALINGS,
    seed: int = 0,
) -> Batch:
    """As `general`, for exactly Hermitian n x n matrices that are positive definite as rounded to `dtype`."""
    return _mix(_families.POSITIVE_DEFINITE, n, n, dtype, families, scalings, seed, hermitian=True)


def from_practice(
    kind: str,
    n: int,
    *,
    dtype: torch.dtype,
    count: int = 100,
    families: Iterable[str] | None = None,
    seed: int = 0,
) -> Batch:
    """`count` n x n matrices of each family, shuffled. A wider dtype gets scales that differ more.

    Args:
        kind: "general", "hermitian" or "positive_definite".
        n: at least 2.
        dtype: float32, float64, complex64 or complex128.
        count: the number of matrices in a family.
        families: names from `PRACTICAL_FAMILIES[kind]`; all of them by default.
        seed: a family depends on this and on the other arguments alone.
    """
    table = _PRACTICAL[_checked("kind", kind, _PRACTICAL)[0]]
    names = _checked("families", table if families is None else families, table)
    _check_dtype(dtype)
    if n < 2 or count < 1:
        raise ValueError(f"matrices: n must be at least 2 and count at least 1, got {n} and {count}")

    def family(name: str) -> Tensor:
        wide = torch.complex128 if dtype.is_complex else torch.float64
        order = _practical_families.Order(count, n, wide, torch.finfo(dtype).eps, _generator(seed, name))
        a = table[name](order).to(wide)
        if dtype.is_complex:  # an exact similarity, which makes the real families complex
            turns = torch.tensor([1, 1j, -1, -1j], dtype=wide)[(4 * order.uniform(n, 1)).long()]
            a = turns * a * turns.mH
        return (a if kind == "general" else (a + a.mH) / 2).to(dtype) + 0.0

    with torch.device("cpu"):
        shuffle = torch.randperm(count * len(names), generator=_generator(seed, "order"))
        chosen = torch.cat([family(name) for name in names])[shuffle]
    return Batch(chosen, tuple(names[k // count] for k in shuffle.tolist()), ("unit",) * len(chosen))


def _check_dtype(dtype: torch.dtype) -> None:
    if dtype not in _DTYPES:
        raise ValueError(f"matrices: dtype must be one of {_DTYPES}, got {dtype}")


def _mix(
    table: Mapping[str, _families.Family],
    m: int,
    n: int,
    dtype: torch.dtype,
    families: Iterable[str],
    scalings: Iterable[str],
    seed: int,
    *,
    hermitian: bool,
) -> Batch:
    _check_dtype(dtype)
    if m < 1 or n < 1:
        raise ValueError(f"matrices: a matrix needs at least one row and one column, got {m}x{n}")
    families, scalings = _checked("families", families, table), _checked("scalings", scalings, SCALINGS)

    with torch.device("cpu"):
        wide = torch.complex128 if dtype.is_complex else torch.float64
        ulp = torch.finfo(dtype).eps
        units = torch.stack(
            [
                table[name](_families.Recipe(m, n, wide, ulp, _generator(seed, name))).to(wide)
                for name in families
            ]
        )
        units = _normalized(units + units.mH if hermitian else units)
        # Adding zero clears the signed zeros, on which Householder signs would otherwise depend.
        scaled = torch.cat([(units * _scale(name, dtype)).to(dtype) + 0.0 for name in scalings])

        length = max(len(scaled), _WIDEST_PACK) | 1
        order = (torch.randperm(length, generator=_generator(seed, "order")) % len(scaled)).tolist()
        return Batch(
            scaled[order],
            tuple(families[k % len(families)] for k in order),
            tuple(scalings[k // len(families)] for k in order),
        )


def _checked(argument: str, names: Iterable[str], known: Collection[str]) -> tuple[str, ...]:
    chosen = (names,) if isinstance(names, str) else tuple(names)
    if not chosen or any(name not in known for name in chosen):
        raise ValueError(f"matrices: {argument} must be one or more of {', '.join(known)}; got {chosen}")
    return chosen


def _generator(seed: int, purpose: str) -> torch.Generator:
    return torch.Generator().manual_seed(zlib.crc32(f"{seed} {purpose}".encode()))


def _normalized(a: Tensor) -> Tensor:
    """Scales each matrix by a power of two, so that its largest modulus lies in [1, 2)."""
    largest = a.abs().amax((-2, -1), keepdim=True)
    return a * torch.where(largest > 0, 2 * torch.frexp(largest).mantissa / largest, 1.0)


def _scale(scaling: str, dtype: torch.dtype) -> float:
    info = torch.finfo(dtype)
    # The powers of two at or just below safemin / ulp and max * ulp.
    small, large = math.frexp(info.tiny / info.eps)[1] - 1, math.frexp(info.max * info.eps)[1] - 1
    exponents = dict(zip(SCALINGS, (0, small, large, small // 2, large // 2), strict=True))
    return math.ldexp(1.0, exponents[scaling])
