"""What is done to exact ties when a backward pass may follow. csrc/algorithms/parting.h is the same.

Equal values are *parted* by rounding. A function that vanishes at a tie, as the logarithm does at 1, would
give the tied vectors no cotangent, and so leave nothing to infer its gradient from. It cannot vanish at two
neighbouring numbers. Zeros stay exact, because programs test for them.

Their vectors, which are arbitrary, are *stirred*: turned into each other by about sqrt(ulp), which leaves
them orthonormal to rounding. The backward pass tells losses apart by the diagonal of their cotangent in the
vectors' basis. Along the axes that is often even or zero, as for `.sum()` or one entry. In the stirred basis
it is even only if nothing lies beside it. Values that are *alike*, within a few last places, are stirred too:
F^T F of a rotation has them, and its vectors come out along the axes.
"""

import math

import torch
from torch import Tensor

from .._fallbacks.gaps import off_diagonal
from .._fallbacks.signs import orient

_SALT, _OTHER_SALT = 29, 101
_ALIKE_ULPS = 12


def parted(L: Tensor, *, ascending: bool = True) -> Tensor:
    """Sorted real values. Of equal ones, all but the outermost take the next number towards zero, unless
    that is 1."""
    ulp, edge = torch.finfo(L.dtype).eps, torch.zeros_like(L[..., :1], dtype=torch.bool)
    equal = L[..., 1:] == L[..., :-1]
    moves = torch.where((L > 0) == ascending, torch.cat([equal, edge], -1), torch.cat([edge, equal], -1))
    return torch.where(moves & (L != 1 + ulp), L * (1 - ulp / 2), L)


def _peak(x: Tensor) -> Tensor:
    return torch.maximum(x.real.abs(), x.imag.abs())


def parted_in_the_plane(L: Tensor) -> Tensor:
    """Complex values. `eig` sees a function only by differences, so the steps are longer. Its tap has
    nothing of a row where the function vanishes, so a 1 that is near another value moves too."""
    later, ulp = (L.unsqueeze(-1) == L.unsqueeze(-2)).triu(1).sum(-1), torch.finfo(L.dtype).eps
    L = L * (1 - (later % 3).to(L.dtype.to_real()) * (2 * ulp))
    near_one = _peak(L - 1) < _root_ulp(L)
    return torch.where((L == 1) & (near_one.sum(-1, keepdim=True) > 1), 1 - ulp / 2, L)


def _weights(j: Tensor, salt: int, dtype: torch.dtype) -> Tensor:
    """They have no pattern that a cotangent is likely to share, and neighbours have opposite signs."""
    real, imag = (
        (j % 2 * 2 - 1) * (1 + ((j + 1) * (157 * j + step) % 251).to(dtype.to_real()) / 251)
        for step in (salt, salt + 53)
    )
    return torch.complex(real, imag) if dtype.is_complex else real


def _columns(V: Tensor) -> Tensor:
    return torch.arange(V.shape[-1], device=V.device)


def _count(V: Tensor, members: Tensor) -> Tensor:
    return members.sum(-1, keepdim=True).clamp(min=1).to(V.dtype.to_real())


def _root_ulp(V: Tensor) -> float:
    return math.sqrt(torch.finfo(V.dtype).eps)


def _are_alike(x: Tensor, y: Tensor) -> Tensor:
    return (x - y).abs() <= torch.minimum(x.abs(), y.abs()) * (_ALIKE_ULPS * torch.finfo(x.dtype).eps)


def _has_alike(L: Tensor) -> Tensor:
    return _are_alike(L[..., 1:], L[..., :-1]).any(-1)


def _stirred(L: Tensor, V: Tensor) -> Tensor:
    alike, j = _are_alike(L.unsqueeze(-1), L.unsqueeze(-2)), _columns(V)
    weights = _weights(j * (j - 1) // 2 + j.unsqueeze(-1), _SALT, V.dtype).triu(1)
    turns = alike * weights * (_root_ulp(V) * (2 / _count(V, alike)).sqrt().mT)
    turns = turns - turns.mH
    return V + V @ (turns + turns @ turns / 2)


def stirred_hermitian(L: Tensor, V: Tensor) -> Tensor:
    wanted = _has_alike(L)[..., None, None]
    return torch.where(wanted, orient(_stirred(L, V))[0], V) if wanted.any() else V


def _with_null_space_stirred(S: Tensor, X: Tensor) -> Tensor:
    """The longer side's vectors of zeros turn again, with any extra vectors, or else out of the span."""
    (length, count), zero = X.shape[-2:], S == 0
    null = torch.cat([zero, zero[..., -1:].expand(*S.shape[:-1], count - S.shape[-1])], -1).unsqueeze(-2)
    weights, inside = _weights(_columns(X), _OTHER_SALT, X.dtype), X * null
    turn = (inside * weights).sum(-1, keepdim=True) - inside.sum(-1, keepdim=True) * weights.conj()
    if length > count:
        target = _weights(_columns(X.mT), _SALT, X.dtype).unsqueeze(-1) / length**0.5
        turn = turn + target - (X * (X.conj() * target).sum(-2, keepdim=True)).sum(-1, keepdim=True)
    return X + null * turn * (_root_ulp(X) / _count(X, null))


def stirred_singular(U: Tensor, S: Tensor, Vh: Tensor) -> tuple[Tensor, Tensor]:
    """The two sides turn alike, but at zeros they need not, and a loss can tell that too."""
    wanted = (_has_alike(S) | (S == 0).any(-1))[..., None, None]
    if not wanted.any():
        return U, Vh
    k, longer = S.shape[-1], int(U.shape[-2] < Vh.shape[-1])
    sides = [torch.cat([_stirred(S, X[..., :k]), X[..., k:]], -1) for X in (U, Vh.mH)]
    sides[longer] = _with_null_space_stirred(S, sides[longer])
    left, (right, factors) = sides[0], orient(sides[1])
    left = torch.cat([left[..., :k] * factors[..., :k], orient(left[..., k:])[0]], -1)
    return torch.where(wanted, left, U), torch.where(wanted, right.mH, Vh)


def stirred_general(L: Tensor, V: Tensor, dtype: torch.dtype) -> Tensor:
    """Vectors that need not be orthogonal, of a matrix of this dtype. The two of a pair turn by different
    angles, so that the antisymmetric part of a cotangent shows too."""
    x, y, j = L.unsqueeze(-1), L.unsqueeze(-2), _columns(V)
    alike = _peak(x - y) <= torch.minimum(_peak(x), _peak(y)) * (_ALIKE_ULPS * torch.finfo(L.dtype).eps)
    alike = off_diagonal(alike if dtype.is_complex else alike & (x.imag.sign() == y.imag.sign()))
    if not alike.any():
        return V
    pairs = j * (j - 1) // 2 + j.unsqueeze(-1)
    weights = _weights(pairs, _SALT, dtype).triu(1) + 2.5 * _weights(pairs + 1, _OTHER_SALT, dtype).triu(1).mT
    turned = V + V @ (alike * weights * _root_ulp(V)).to(V.dtype)
    turned = orient(turned / torch.linalg.vector_norm(turned, dim=-2, keepdim=True))[0]
    if not dtype.is_complex:
        turned = torch.where(y.imag < 0, turned.roll(1, -1).conj(), turned)
    return torch.where(alike.any(-2, keepdim=True), turned, V)
