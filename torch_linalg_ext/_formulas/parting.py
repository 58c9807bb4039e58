"""What is done to exact ties when a backward pass may follow. csrc/algorithms/parting.h is the same.

Equal values are *parted* by rounding. A function that vanishes at a tie, as the logarithm does at 1, would
give the tied vectors no cotangent, and so leave nothing to infer its gradient from. It cannot vanish at two
neighbouring numbers. Zeros stay exact, because programs test for them.

Their vectors, which are arbitrary, are *stirred*: turned into each other by about sqrt(ulp), which leaves
them orthonormal to rounding. The backward pass tells losses apart by the diagonal of their cotangent in the
vectors' basis. Along the axes that is often even or zero, as for `.sum()` or one entry. In the stirred basis
it is even only if nothing lies beside it.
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


def _turned(V: Tensor, pairs: Tensor, turns: Tensor) -> Tensor:
    """V with turns[i, j] of column i added to column j, for those `pairs`, in units that keep its length."""
    count = pairs.sum(-1, keepdim=True).clamp(min=1).to(V.dtype.to_real())
    return V + V @ torch.where(pairs, turns * (torch.finfo(V.dtype).eps ** 0.5 / count), 0).to(V.dtype)


def _skew(V: Tensor, salt: int) -> Tensor:
    weights = _weights(V.shape[-1], salt, V.dtype, V.device)
    return weights.unsqueeze(-1) - weights.conj()


def _equal_pairs(L: Tensor) -> Tensor:
    equal = L.unsqueeze(-1) == L.unsqueeze(-2)
    return equal & (equal.sum(-1, keepdim=True) > 1)


def stirred_hermitian(L: Tensor, V: Tensor) -> Tensor:
    if not (L.diff() == 0).any():
        return V
    pairs = _equal_pairs(L)
    return torch.where(pairs.any(-2, keepdim=True), orient(_turned(V, pairs, _skew(V, _SALT)))[0], V)


def _with_null_space_stirred(S: Tensor, X: Tensor) -> Tensor:
    """The longer side's vectors of zeros turn again, with any extra vectors, or else out of the span."""
    (length, count), zero = X.shape[-2:], S == 0
    null = torch.cat([zero, zero[..., -1:].expand(*S.shape[:-1], count - S.shape[-1])], -1).unsqueeze(-2)
    turned = _turned(X, null & null.mT, _skew(X, _OTHER_SALT))
    if length == count:
        return turned
    target = _weights(length, _SALT, X.dtype, X.device).unsqueeze(-1) / length**0.5
    outside = target - (X * (X.conj() * target).sum(-2, keepdim=True)).sum(-1, keepdim=True)
    angle = torch.finfo(X.dtype).eps ** 0.5 / null.sum(-1, keepdim=True).to(S.dtype)
    return torch.where(null, turned + outside * angle, X)


def stirred_singular(U: Tensor, S: Tensor, Vh: Tensor) -> tuple[Tensor, Tensor]:
    """The two sides turn alike, but at zeros they need not, and a loss can tell that too."""
    wanted = ((S.diff() == 0).any(-1) | (S == 0).any(-1))[..., None, None]
    if not wanted.any():
        return U, Vh
    k, pairs, sides = S.shape[-1], _equal_pairs(S), [U.clone(), Vh.mH.clone()]
    for X in sides:
        X[..., :k] = _turned(X[..., :k], pairs, _skew(X[..., :k], _SALT))
    longer = int(U.shape[-2] < Vh.shape[-1])
    sides[longer] = _with_null_space_stirred(S, sides[longer])
    left, (right, factors) = sides[0], orient(sides[1])
    left = torch.cat([left[..., :k] * factors[..., :k], orient(left[..., k:])[0]], -1)
    return torch.where(wanted, left, U), torch.where(wanted, right.mH, Vh)


def stirred_general(L: Tensor, V: Tensor, dtype: torch.dtype) -> Tensor:
    """Vectors that need not be orthogonal, of a matrix of this dtype. Only zeros gain by it: elsewhere the
    parting shows a function, and `eig` can infer nothing more."""
    pairs = _equal_pairs(L) & (L == 0).unsqueeze(-1)
    if not pairs.any():
        return V
    turned = _turned(V, pairs, _weights(V.shape[-1], _SALT, dtype, V.device))
    turned = orient(turned / torch.linalg.vector_norm(turned, dim=-2, keepdim=True))[0]
    return torch.where(pairs.any(-2, keepdim=True), turned, V)
