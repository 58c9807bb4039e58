"""Equal values are parted by rounding when a backward pass may follow. csrc/algorithms/parting.h is the same.

A function that vanishes at a tie, as the logarithm does at 1, would give the tied vectors no cotangent, and
so leave nothing to infer its gradient from. It cannot vanish at two neighbouring numbers.

Zeros stay exact, because programs test for them. A function that vanishes there then shows only in the
values' cotangents, the diagonal of its own cotangent in the vectors' basis. So the vectors of zeros, which
are arbitrary, are *stirred*: turned by about sqrt(ulp), which leaves them orthonormal to rounding. In that
basis the diagonal is even only if nothing lies beside it, and otherwise the backward pass gives NaN.
"""

import torch
from torch import Tensor

from .spectrum import orient

_SALT, _OTHER_SALT = 29, 101


def parted(L: Tensor, *, ascending: bool = True) -> Tensor:
    """Sorted real values. Of equal ones, all but the outermost take the next number towards zero, unless
    that is 1."""
    ulp, edge = torch.finfo(L.dtype).eps, torch.zeros_like(L[..., :1], dtype=torch.bool)
    equal = L[..., 1:] == L[..., :-1]
    moves = torch.where((L > 0) == ascending, torch.cat([equal, edge], -1), torch.cat([edge, equal], -1))
    return torch.where(moves & (L != 1 + ulp), L * (1 - ulp / 2), L)


def parted_in_the_plane(L: Tensor) -> Tensor:
    """Complex values. `eig` sees a function only by differences, so the steps are longer."""
    later = (L.unsqueeze(-1) == L.unsqueeze(-2)).triu(1).sum(-1)
    return L * (1 - (later % 3).to(L.dtype.to_real()) * (2 * torch.finfo(L.dtype).eps))


def _weights(count: int, salt: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """They have no pattern that a cotangent is likely to share, and neighbours have opposite signs."""
    j = torch.arange(count, device=device)
    real, imag = (
        (j % 2 * 2 - 1) * (1 + ((j + 1) * (157 * j + step) % 251).to(dtype.to_real()) / 251)
        for step in (salt, salt + 53)
    )
    return torch.complex(real, imag) if dtype.is_complex else real


def _angle(V: Tensor, null: Tensor) -> Tensor:
    return torch.finfo(V.dtype).eps ** 0.5 / null.sum(-1, keepdim=True).to(V.dtype.to_real())


def _turned(V: Tensor, null: Tensor, salt: int, outside: Tensor | float = 0) -> Tensor:
    """V with its `null` columns turned into each other, and towards a vector `outside` the span of all."""
    weights, inside = _weights(V.shape[-1], salt, V.dtype, V.device), torch.where(null, V, 0)
    turn = (inside * weights).sum(-1, keepdim=True) + outside - inside.sum(-1, keepdim=True) * weights.conj()
    return torch.where(null, V + turn * _angle(V, null), V)


def _repeated_zeros(L: Tensor) -> Tensor:
    zero = (L == 0).unsqueeze(-2)
    return zero & (zero.sum(-1, keepdim=True) > 1)


def stirred_hermitian(L: Tensor, V: Tensor) -> Tensor:
    null = _repeated_zeros(L)
    return torch.where(null, orient(_turned(V, null, _SALT))[0], V) if null.any() else V


def stirred_singular(U: Tensor, S: Tensor, Vh: Tensor) -> tuple[Tensor, Tensor]:
    """The two sides turn differently. Extra vectors turn with those of the zeros."""
    zero, k = (S == 0).unsqueeze(-2), S.shape[-1]
    if not zero.any():
        return U, Vh

    def stirred(X: Tensor, salt: int, first_with_pivot: int) -> Tensor:
        length, count = X.shape[-2:]
        null = torch.cat([zero, zero[..., -1:].expand(*zero.shape[:-1], count - k)], -1)
        target = _weights(length, _SALT, X.dtype, X.device).unsqueeze(-1) / length**0.5
        along = (X.conj() * target).sum(-2, keepdim=True)
        X = _turned(X, null, salt, target - (X * along).sum(-1, keepdim=True) if length > count else 0)
        has_pivot = null & (torch.arange(count, device=X.device) >= first_with_pivot)
        return torch.where(has_pivot, orient(X)[0], X)

    return stirred(U, _OTHER_SALT, k), stirred(Vh.mT, _SALT, 0).mT


def stirred_general(L: Tensor, V: Tensor, dtype: torch.dtype) -> Tensor:
    """Vectors that need not be orthogonal, of a matrix of this dtype."""
    null = _repeated_zeros(L)
    if not null.any():
        return V
    turn = torch.where(null, V, 0).sum(-1, keepdim=True) * _weights(V.shape[-1], _SALT, dtype, V.device)
    turned = V + turn * _angle(V, null)
    return torch.where(null, orient(turned / torch.linalg.vector_norm(turned, dim=-2, keepdim=True))[0], V)
