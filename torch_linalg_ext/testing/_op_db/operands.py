"""Descriptions of sample tensors, and the random matrices behind them.

Values are drawn by NumPy in double precision, so a sample is the same on every device and under every
version of torch. The matrices are well conditioned and their spectra well separated: an entry-by-entry
comparison with a reference, or with finite differences, then means something.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]
Draw = Callable[[Generator, Shape, torch.dtype], Array]


@dataclass(frozen=True)
class Operand:
    """A tensor argument whose device, dtype and seed are not chosen yet."""

    draw: Draw
    shape: Shape
    dtype: torch.dtype | None = None
    """A dtype that overrides the sample's. Such an operand is a constant: it never requires grad."""
    stream: int | None = None
    """Operands on one stream see the same random numbers. By default each has a stream of its own."""
    contiguous: bool = True

    def to(self, dtype: torch.dtype) -> "Operand":
        return replace(self, dtype=dtype)

    def on_stream(self, stream: int) -> "Operand":
        return replace(self, stream=stream)

    def strided(self) -> "Operand":
        return replace(self, contiguous=False)

    def build(self, rng: Generator, device: str, dtype: torch.dtype, requires_grad: bool) -> torch.Tensor:
        dtype = self.dtype or dtype
        values = torch.from_numpy(np.array(self.draw(rng, self.shape, dtype)))
        tensor = torch.empty(self.shape, device=device, dtype=dtype).copy_(values)
        if not self.contiguous:
            tensor = torch.stack([torch.zeros_like(tensor), tensor], dim=-1)[..., 1]
        return tensor.requires_grad_(requires_grad and self.dtype is None)

    def __repr__(self) -> str:
        dtype = str(self.dtype).removeprefix("torch.") if self.dtype else ""
        return f"{'' if self.contiguous else 'strided'}{dtype}{list(self.shape)}"


Family = Callable[..., Operand]


def family(draw: Draw) -> Family:
    """Turn a way of drawing values into a function from sizes to operands: `general(2, 3, 3)`."""
    return lambda *shape: Operand(draw, shape)


def literal(values: ArrayLike) -> Operand:
    array = np.asarray(values, dtype=np.float64)
    return Operand(lambda rng, shape, dtype: array, array.shape)


def tolerance(values: ArrayLike) -> Operand:
    return literal(values).to(torch.float32)


def spoiled(value: float) -> Operand:
    """Three 2x2 identities, with `value` as the last entry of the middle one."""
    return literal([np.eye(2), np.diag([1, value]), np.eye(2)])


def adjoint(A: Array) -> Array:
    return A.conj().swapaxes(-1, -2)


def draw_normal(rng: Generator, shape: Shape, dtype: torch.dtype) -> Array:
    real = rng.standard_normal(shape)
    return real + 1j * rng.standard_normal(shape) if dtype.is_complex else real


def _orthonormal(rng: Generator, shape: Shape, dtype: torch.dtype) -> Array:
    # Householder's Q alone always has the same determinant; the signs make both occur.
    signs = rng.choice([-1, 1], (*shape[:-2], 1, shape[-1]))
    return np.asarray(np.linalg.qr(draw_normal(rng, shape, dtype)).Q * signs)


def _spectrum(rng: Generator, batch: Shape, count: int) -> Array:
    """A row of values from about 1/2 to about 2, whose product stays within the range of float16."""
    return np.asarray(np.geomspace(0.5, 2, count) * rng.uniform(0.9, 1.1, (*batch, 1, 1)))


def draw_general(rng: Generator, shape: Shape, dtype: torch.dtype) -> Array:
    """Full rank, with distinct singular values."""
    *batch, m, n = shape
    U, V = (_orthonormal(rng, (*batch, size, min(m, n)), dtype) for size in (m, n))
    return np.asarray(U * _spectrum(rng, shape[:-2], min(m, n)) @ adjoint(V))


def _nearly_hermitian(rng: Generator, shape: Shape, dtype: torch.dtype, sign: int) -> Array:
    # The skew part makes the two triangles disagree, so that reading the wrong one shows. It is too small
    # to close a gap in the spectrum of either.
    n = shape[-1]
    V = _orthonormal(rng, shape, dtype)
    noise = draw_normal(rng, shape, dtype) / (20 * max(n, 1) ** 1.5)
    values = _spectrum(rng, shape[:-2], n) * sign ** np.arange(n)
    return np.asarray(V * values @ adjoint(V) + noise - adjoint(noise))


def _triangular(rng: Generator, shape: Shape, dtype: torch.dtype) -> Array:
    """A full matrix either of whose triangles is well conditioned, with its own diagonal or with ones."""
    n = shape[-1]
    return np.asarray(draw_normal(rng, shape, dtype) / (n + 2) + np.eye(n) * rng.uniform(1.5, 2, shape))


normal = family(draw_normal)
general = family(draw_general)
indefinite = family(lambda rng, shape, dtype: _nearly_hermitian(rng, shape, dtype, -1))
definite = family(lambda rng, shape, dtype: _nearly_hermitian(rng, shape, dtype, 1))
triangular = family(_triangular)
ones = family(lambda rng, shape, dtype: np.ones(shape))
