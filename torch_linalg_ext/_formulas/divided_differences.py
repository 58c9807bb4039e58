"""The derivatives of f(A) = V f(L) V^H, in terms of f's divided differences on the eigenvalues.

With E and G written in the eigenbasis, the first has the entries f[i, j] E[i, j] (Daleckii and Krein), and
the second, sum over k of f[i, k, j] (E[i, k] G[k, j] + G[i, k] E[k, j]); see Higham, Functions of Matrices,
section 3.2, and Bhatia, Matrix Analysis, section V.3. Unlike those of L and V, both are smooth at ties.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .algebra import H, hermitian_part, mm, only_derivatives, total

# The second differences of a batch are formed about this many at a time.
_BLOCK_ENTRIES = 1 << 21


class Triples(NamedTuple):
    """Indices of eigenvalues, in ascending order."""

    low: Tensor
    middle: Tensor
    high: Tensor

    def of(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return x[..., self.low], x[..., self.middle], x[..., self.high]

    def of_pairs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x[..., self.low, self.middle], x[..., self.middle, self.high]


class Differences:
    """A scalar function on the ascending eigenvalues L."""

    L: Tensor

    def values(self) -> Tensor:
        raise NotImplementedError

    def first(self) -> Tensor:
        """(f(a) - f(b)) / (a - b) for all pairs, and f'(a) where a = b."""
        raise NotImplementedError

    def second(self, triples: Triples) -> Tensor:
        """(f[b, c] - f[a, b]) / (c - a), and f''(a) / 2 where a = c."""
        raise NotImplementedError


def with_derivatives_of(formula: Tensor, value: Tensor) -> Tensor:
    """For a value that is exact at this point only."""
    return value.detach() + only_derivatives(formula)


def in_basis(V: Tensor, C: Tensor) -> Any:
    return mm(H(V), hermitian_part(C), V)


def out_of_basis(V: Tensor, C: Tensor) -> Tensor:
    return hermitian_part(mm(V, C, H(V)))


def second_derivative(f: Differences, V: Tensor, E: Tensor, G: Tensor) -> Tensor:
    """In the directions of the Hermitian parts of E and G. Its inner product with a third direction is
    symmetric in all three, so it is its own adjoint in each."""
    E, G, n = in_basis(V, E), in_basis(V, G), V.shape[-1]
    blocks = [(0, n)]
    if type(entries := E.numel()) is int and type(n) is int and entries * n > _BLOCK_ENTRIES:
        step = max(1, _BLOCK_ENTRIES // entries)
        blocks = [(start, min(step, n - start)) for start in range(0, n, step)]

    j = torch.arange(n, device=V.device)
    i = j.view(n, 1, 1)
    half: Any = None
    for start, count in blocks:
        k = j.narrow(0, start, count).unsqueeze(-1)
        low, high = torch.minimum(torch.minimum(i, k), j), torch.maximum(torch.maximum(i, k), j)
        weights = f.second(Triples(low, i + k + j - low - high, high))
        products = E.narrow(-1, start, count).unsqueeze(-1) * G.narrow(-2, start, count).unsqueeze(-3)
        half = total(half, (weights * products).sum(-2))
    return out_of_basis(V, half * 2)
