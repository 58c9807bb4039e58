"""Equations and functions of triangular Schur factors, by ATen's triangular solves.

Each follows the kernel of its name in csrc/kernels, and returns the result and `info`.
"""

import torch
from torch import Tensor

from .._dispatch.failure import INFO_NON_FINITE, INFO_OUTSIDE_DOMAIN
from .._dispatch.kernel import Tensors
from .._dispatch.shapes import broadcast_shapes, per_matrix
from .parts import diagonal, eye
from .precision import exact_product, exact_quotient

_RADIUS, _NODES = 0.28, 8  # as in csrc/algorithms/triangular_log.h
_MOST_ROOTS = 120


def _info(T: Tensor) -> Tensor:
    """That of the decomposition; see csrc/algorithms/schur_factor.h."""
    stalled = (T[..., 1:, :1] != 0).any((-2, -1))
    return torch.where(T.isfinite().all((-2, -1)), stalled.int(), INFO_NON_FINITE)


def _with_domain(info: Tensor, outside: Tensor) -> Tensor:
    return torch.where(info == 0, outside.int() * INFO_OUTSIDE_DOMAIN, info)


def _reported(X: Tensor, info: Tensor) -> Tensors:
    info = info.expand(X.shape[:-2]).contiguous()
    return torch.where(per_matrix(info != 0, 2), complex(torch.nan, torch.nan), X), info


def _divide(T: Tensor, B: Tensor) -> Tensor:
    return exact_quotient(T, B, upper=True)


def _shifted(T: Tensor, shift: Tensor | float) -> Tensor:
    T = T.clone()
    diagonal(T).add_(shift)
    return T


def _solve(A: Tensor, B: Tensor, C: Tensor, discrete: bool) -> Tensor:
    batch = broadcast_shapes(A.shape[:-2], B.shape[:-2], C.shape[:-2])
    A, Y = A.expand(*batch, *A.shape[-2:]), C.expand(*batch, *C.shape[-2:]).clone()
    for j in range(B.shape[-1]):
        column, b = Y[..., j : j + 1], B[..., j, j : j + 1]
        known = exact_product(Y[..., :j], B[..., :j, j : j + 1])
        if discrete:
            column.copy_(_divide(_shifted(A * -b.unsqueeze(-1), 1), column + exact_product(A, known)))
        else:
            column.copy_(_divide(_shifted(A, b), column - known))
    return Y


def sylvester(A: Tensor, B: Tensor, C: Tensor, discrete: bool, lower_a: bool, lower_b: bool) -> Tensors:
    A, B = A.flip(-2, -1) if lower_a else A, B.flip(-2, -1) if lower_b else B
    reversed_dims = [-2] * lower_a + [-1] * lower_b
    a, b = diagonal(A).unsqueeze(-1), diagonal(B).unsqueeze(-2)
    pivots, terms = (1 - a * b, 1) if discrete else (a + b, torch.maximum(a.abs(), b.abs()))
    singular = (pivots.abs() <= terms * 2 * torch.finfo(A.dtype).eps).any((-2, -1))
    Y = _solve(A, B, C.flip(reversed_dims), discrete).flip(reversed_dims)
    return _reported(Y, _with_domain(torch.maximum(_info(A), _info(B)), singular))


def _is_negative(values: Tensor) -> Tensor:
    return (values.imag == 0) & (values.real < 0)


def _root(T: Tensor, *noise: Tensor) -> Tensor:
    """The root, a column at a time. That of a zero eigenvalue keeps the null vector (-z, 1) of T. If there
    may be any, `noise` is their floors and slack, as columns."""
    U = diagonal(T).sqrt().diag_embed()
    zeros = diagonal(T) == 0
    singular = bool(noise and zeros.any())
    for j in range(1, T.shape[-1]):
        above = T[..., :j, j : j + 1]
        column = _divide(_shifted(U[..., :j, :j], U[..., j, j : j + 1]), above)
        if singular:
            (floors, slack), free = (x[..., :j, :] for x in noise), zeros[..., :j, None]
            sums = (diagonal(U)[..., :j] + U[..., j, j : j + 1]).unsqueeze(-1)
            is_noise = free & (sums.abs() < floors) & ((column * sums).abs() < slack)
            pivots = torch.where(is_noise, floors, sums).squeeze(-1)
            column = _divide(U[..., :j, :j].diagonal_scatter(pivots, 0, -2, -1), above)
            z = _divide(torch.where(free, eye(T, j), T[..., :j, :j]), torch.where(free, 0, above))
            column = torch.where(per_matrix(zeros[..., j], 2), exact_product(U[..., :j, :j], z), column)
        U[..., :j, j : j + 1] = column
    return U


def _noise(T: Tensor, V: Tensor, W: Tensor) -> Tensors:
    """How far each eigenvalue may be from zero, and the floor and the slack that it would have as one."""
    ulp = torch.finfo(T.dtype).eps
    rounding, overlaps = 8 * T.shape[-1] * ulp, exact_product(V.abs().mT, W.abs())
    touches = overlaps > ulp / 64

    def largest_touching(sizes: Tensor) -> Tensor:
        return (sizes * touches).amax(-1, keepdim=True)

    coupling, others = torch.maximum(T.abs(), T.abs().mT), diagonal(T).abs().unsqueeze(-2)
    largest, radius = largest_touching(largest_touching(coupling).mT), largest_touching(others)
    gain = coupling / others.masked_fill(others == 0, 1)
    cancelled = 4 * ulp * largest * (largest / radius.masked_fill(radius == 0, 1))
    far = torch.minimum(cancelled * gain, torch.minimum(others / 16, largest * 2.0**-14))
    moved = torch.minimum(rounding * largest * gain, others / 4)
    noise = largest_touching(torch.maximum(moved, far))
    noise = torch.maximum(noise, ((64 * overlaps).clamp(max=rounding) * others).amax(-1, keepdim=True))
    slack = torch.maximum(noise, rounding * torch.maximum(largest, coupling.amax(-1, keepdim=True)))
    return noise.squeeze(-1), torch.maximum(others.mT, ulp * radius).sqrt(), slack


def sqrt(T: Tensor, V: Tensor, W: Tensor, real: bool) -> Tensors:
    if T.numel() == 0:
        return T.clone(), _info(T)
    info, T, (noise, floors, slack) = _info(T), T.clone(), _noise(T, V, W)
    values = diagonal(T)
    values.masked_fill_((values.real < 0) & (values.abs() <= noise), 0)
    U = _root(T, floors, slack)
    between_zeros = (values == 0).unsqueeze(-1) & (values == 0).unsqueeze(-2)
    residual = (exact_product(U, U) - T).abs() * between_zeros
    defective = (residual > 4 * torch.maximum(slack, slack.mT)).any((-2, -1))
    return _reported(U, _with_domain(info, (_is_negative(values) & real).any(-1) | defective))


def _gauss_rule() -> list[tuple[float, float]]:
    """Positions and weights on [0, 1] (Golub and Welsch, "Calculation of Gauss quadrature rules", 1969)."""
    k = torch.arange(1, _NODES, dtype=torch.float64, device="cpu")
    roots, vectors = torch.linalg.eigh((k / (4 * k * k - 1).sqrt()).diag(-1))
    return list(zip(((roots + 1) / 2).tolist(), vectors[0].square().tolist(), strict=True))


def log(T: Tensor, E: Tensor | None, real: bool = False) -> Tensors:
    """log T, or its derivative in the direction E."""
    values, identity = diagonal(T), eye(T, T.shape[-1])
    info = _with_domain(_info(T), ((values == 0) | (_is_negative(values) & real)).any(-1))
    T = torch.where(per_matrix(info == 0, 2), T, identity)
    offsets, power = diagonal(T) - 1, torch.ones_like(T.real[..., :1, :1])
    for roots in range(_MOST_ROOTS + 1):
        S = T.triu(1) + offsets.diag_embed()
        far = ~(S.abs().sum(-2, keepdim=True) <= _RADIUS).all(-1, keepdim=True)
        if not far.any() or roots == _MOST_ROOTS:
            break
        T, power = torch.where(far, _root(T), T), torch.where(far, 2 * power, power)
        offsets = torch.where(far.squeeze(-1), offsets / (diagonal(T) + 1), offsets)
        if E is not None:
            E = torch.where(far, 2 * _solve(T, T, E, False), E)

    X = torch.zeros_like(T)
    for position, weight in _gauss_rule():
        inverse = _divide(identity + position * S, identity)
        left = exact_product(inverse, S if E is None else E)
        X = X + weight * (left * power if E is None else exact_product(left, inverse))
    return _reported(X, torch.where(info == 0, far[..., 0, 0].int(), info))
