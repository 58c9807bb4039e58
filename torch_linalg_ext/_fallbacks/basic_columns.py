"""The least squares of csrc/algorithms/basic_columns.h, for a batch of large matrices in double precision."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._dispatch.kernel import Tensors
from .parts import diagonal, eye

_LEAST_BLOCK = 16  # rows
_EVEN_SPREAD, _MOST_PIVOTED = 8, 32
_NOISY_ULPS, _STEADY = 128, 1 / 16  # as in that header


def dependent_ulps(steps: int) -> float:
    return 3 + float(steps**0.5)


class _Noise(NamedTuple):
    """What may be left of a dependent column, as a share of the terms that cancel in it."""

    least: float
    most: float

    def after(self, smallest: Tensor) -> Tensor:
        """Given the smallest share that was left of a basic column."""
        return self._noisy(smallest).clamp(min=self.least)

    def _noisy(self, smallest: Tensor) -> Tensor:
        return self.most * (smallest / _STEADY).clamp(max=1)

    def among_many(self, shares: Tensor, levels: Tensor, smallest: Tensor) -> tuple[Tensor, Tensor]:
        """The independent columns of a wide matrix, and those whose remainders stay."""
        goes_on = shares.nan_to_num().square().mean(1, keepdim=True) >= self._noisy(smallest).square()
        independent = goes_on & (shares > self.after(smallest))
        highest = torch.where(independent, levels, 0).amax(1, keepdim=True)
        return independent, independent | (levels < 4 * highest)


def _squares(A: Tensor, dim: int) -> Tensor:
    return (A * A.conj()).real.sum(dim)


def _swap(k: int, partners: Tensor, *batches: Tensor) -> None:
    """Exchanges row k of each item with its partner."""
    items = torch.arange(len(partners), device=partners.device)
    for x in batches:
        x[items, partners], x[:, k] = x[:, k].clone(), x[items, partners]


def pivoted_qr(A: Tensor, noise: _Noise | None = None) -> Tensors:
    """Q, R and the units D with A P = Q R D, but for what is only `noise`. Then each column's coefficients
    on the basic ones before it, as a row; the order of the columns; and the rank."""
    (count, m, n), steps = A.shape, min(A.shape[1:])
    units = torch.frexp(A.abs().amax(1)).exponent.clamp(-1022, 1022).double().exp2()
    A = A / units.unsqueeze(1)
    squares, Z, tau = _squares(A, 1), A.new_zeros(count, n, steps), A.new_zeros(count, steps)
    rows, columns = (torch.arange(size, device=A.device).repeat(count, 1) for size in (m, n))
    rank, smallest = torch.zeros_like(rows[:, 0]), torch.ones_like(units[:, :1])
    for k in range(steps):
        rest, known = A[:, k:, k:], Z[:, k:, :k]
        terms = squares[:, k:] + ((known * known.conj()).real @ squares[:, :k, None]).squeeze(-1)
        lengths = _squares(rest, 1).sqrt()
        shares = lengths / terms.sqrt()
        stays = independent = shares > noise.after(smallest) if noise else lengths > 0
        if noise and m < n:
            independent, stays = noise.among_many(shares, terms.sqrt() * units[:, k:], smallest)
        rest *= stays.unsqueeze(1)
        if not independent.any():
            break
        rank += independent.any(1)
        chosen = torch.where(independent, lengths * units[:, k:], -1).argmax(1)
        smallest = smallest.fmin(shares.gather(1, chosen.unsqueeze(1)))
        _swap(k, k + chosen, A.mT, Z, units, squares, columns)
        _swap(k, k + rest[..., 0].abs().argmax(1), A, rows)
        v, tau[:, k : k + 1] = torch.geqrf(rest[..., :1])
        rest[..., :1] = v
        v[:, 0] = 1
        others = rest[..., 1:]
        others.addcmul_(v, tau[:, k, None, None].conj() * (v.mH @ others), value=-1)
        Z[:, k + 1 :, k] = others[:, 0] / rest[:, :1, 0].masked_fill(rest[:, :1, 0] == 0, 1)
        known[:, 1:].addcmul_(Z[:, k + 1 :, k, None], known[:, :1], value=-1)

    Q = torch.linalg.householder_product(A[..., :steps], tau).take_along_dim(rows.argsort().unsqueeze(2), 1)
    return Q, A[:, :steps].triu(), units, Z, columns, rank


def _solve(A: Tensor, B: Tensor, adjoint: bool, noise: _Noise) -> tuple[Tensor, Tensor]:
    Q, R, units, Z, columns, rank = pivoted_qr(A, noise)
    steps, basic = Q.shape[-1], torch.arange(A.shape[-1], device=A.device) < rank.unsqueeze(1)
    is_basic, is_used = basic.unsqueeze(2), basic[:, None, :steps]
    Q, R = Q * is_used, torch.where(is_used, R[..., :steps], eye(A, steps))
    Z = torch.where(is_basic | (Z == 0), 0, Z * (units.unsqueeze(2) / units[:, None, :steps]))  # K^T
    units = units[:, :steps, None]
    # The least norm gives the dependent unknowns as F times the solution y of the basic ones alone.
    wide = Z.conj().clone()
    diagonal(wide).add_(basic[:, :steps])
    turn, triangle = torch.linalg.qr(wide)
    diagonal(triangle).add_(~basic[:, :steps])
    F = torch.linalg.solve_triangular(triangle.mH, turn * ~is_basic, upper=False, left=False)
    if adjoint:
        B = B.take_along_dim(columns.unsqueeze(2), 1)
        Y = B[:, :steps] * is_basic[:, :steps]
        Y = Y + F.mH @ (B - Z.conj() @ Y)
        X = Q @ torch.linalg.solve_triangular(R.mH, Y / units, upper=False)
        return X, rank
    Y = torch.linalg.solve_triangular(R, Q.mH @ B, upper=True) / units
    X = F @ Y
    X[:, :steps] += Y - Z.mT @ X
    return X.take_along_dim(columns.argsort().unsqueeze(2), 1), rank


def _by_svd(A: Tensor, B: Tensor, adjoint: bool, noise: _Noise) -> tuple[Tensor, Tensor]:
    U, S, Vh = torch.linalg.svd(A.mH if adjoint else A, full_matrices=False)
    shares = _squares(A / S[:, :1, None], 1).amax(1, keepdim=True).sqrt()  # of the longest column
    left = S / (S[:, :1] * shares)
    limits = noise.after(left.roll(1, 1)) + 4 * torch.finfo(A.dtype).eps / shares
    kept = (left > limits).cummin(1).values
    return Vh.mH @ (torch.where(kept, 1 / S, 0).unsqueeze(2) * (U.mH @ B)), kept.sum(1)


def _by_either(A: Tensor, B: Tensor, adjoint: bool, noise: _Noise) -> tuple[Tensor, Tensor]:
    """Where a large matrix's columns are all of a size, its SVD finds the same rank much sooner."""
    sizes = A.abs().amax(1)
    is_even = (sizes.amax(1) <= _EVEN_SPREAD * sizes.amin(1)) & (min(A.shape[1:]) > _MOST_PIVOTED)
    X, rank = B.new_empty(len(A), A.shape[1 if adjoint else 2], B.shape[2]), torch.empty_like(is_even).long()
    for chosen, solve in ((is_even, _by_svd), (~is_even, _solve)):
        if chosen.any():
            X[chosen], rank[chosen] = solve(A[chosen], B[chosen], adjoint, noise)
    return X, rank


def _by_blocks(A: Tensor, B: Tensor, adjoint: bool, noise: _Noise) -> tuple[Tensor, Tensor]:
    """Blocks of rows are reduced first, and then their triangles (Demmel, Grigori, Hoemmen and Langou,
    "Communication-optimal parallel and sequential QR and LU factorizations", 2012). So no sum is long."""
    m, n = A.shape[1:]
    height = max(4 * n, _LEAST_BLOCK)
    if m <= height:
        return _by_either(A, B, adjoint, noise)

    def in_blocks(X: Tensor) -> Tensor:
        return torch.nn.functional.pad(X, (0, 0, 0, -m % height)).unflatten(1, (-1, height))

    Q, R = torch.linalg.qr(in_blocks(A))
    if not adjoint:
        return _by_blocks(R.flatten(1, 2), (Q.mH @ in_blocks(B)).flatten(1, 2), False, noise)
    X, rank = _by_blocks(R.flatten(1, 2), B, True, noise)
    return (Q @ X.unflatten(1, R.shape[1:3])).flatten(1, 2)[:, :m], rank


def by_basic_columns(A: Tensor, B: Tensor, adjoint: bool, ulp: float) -> tuple[Tensor, Tensor]:
    """A^+ B or (A^H)^+ B, and the rank. `ulp` is the accuracy of A's entries."""
    shorter, longer = sorted(A.shape[1:])
    return _by_blocks(A, B, adjoint, _Noise(dependent_ulps(shorter) * ulp, min(longer, _NOISY_ULPS) * ulp))
