"""matrix_exp and its derivative for the shapes that go to ATen, by csrc/algorithms/exponential.h's method.

ATen's own matrix_exp will not do. It squares as often as the norm asks, which in mixed units or with stiff
rates is far too often, and each squaring costs it a bit.
"""

import math

import torch
from torch import Tensor

from .parts import diagonal
from .precision import multiplying

_Jet = list[Tensor]  # a batch of matrices and, if there is a direction, its derivative

_FEWEST_SQUARINGS = 3


def _product(Y: _Jet, Z: _Jet, rest: _Jet | None = None) -> _Jet:
    """Y Z, added to `rest` in place."""
    terms = [Y[0] @ z if rest is None else rest[i].baddbmm_(Y[0], z) for i, z in enumerate(Z)]
    return [terms[0], *(term.baddbmm_(Y[1], Z[0]) for term in terms[1:])]


def _row_norm(A: Tensor) -> Tensor:
    return A.abs().sum(-1, keepdim=True).amax(-2, keepdim=True)


def _taylor(A: _Jet, A2: _Jet, A3: _Jet, degree: int) -> _Jet:
    """The polynomial without its constant term."""
    X: _Jet = []
    for k in range(degree - 3, -1, -3):
        c0, c1, c2, c3 = (1 / math.factorial(k + i) for i in range(4))
        terms = [(a * c1).add_(a2, alpha=c2) for a, a2 in zip(A, A2, strict=True)]
        if k > 0:
            diagonal(terms[0]).add_(c0)
        X = _product(A3, X, terms) if X else [x.add_(a3, alpha=c3) for x, a3 in zip(terms, A3, strict=True)]
    return X


def _square(X: _Jet, ones: Tensor) -> tuple[_Jet, Tensor]:
    """The square of diag(ones) + X in the same form, with half of its derivative."""
    taken = ones * (diagonal(X[0]).real < -0.5)
    diagonal(X[0]).add_(taken)
    ones = ones - taken
    both = 2 if ones.all() else ones.unsqueeze(-1) + ones.unsqueeze(-2)
    value, *tangent = _product(X, X, [x * both for x in X])
    return [value, *(x.mul_(0.5) for x in tangent)], ones


def _scaled_and_squared(A: Tensor, *direction: Tensor, is_single: bool) -> Tensor:
    degree, room = (9, 32) if is_single else (15, 320)
    reach = (0.65 if is_single else 0.55) if direction else (0.78 if is_single else 0.64)
    first = (torch.frexp(A.abs().amax((-2, -1), keepdim=True)).exponent - room).clamp(min=0).to(A.real.dtype)
    A = A * (-first).exp2()
    A2 = A @ A
    A3 = A @ A2
    size = torch.maximum(_row_norm(A2).sqrt(), _row_norm(A3).pow(1 / 3))
    count = (size / reach).log2().ceil().nan_to_num(0, 0, 0).clamp(min=_FEWEST_SQUARINGS)
    down = (-count).exp2()
    A, A2, A3 = A.mul_(down), A2.mul_(down**2), A3.mul_(down**3)
    powers = [A, *direction], [A2], [A3]
    for E in direction:
        powers[1].append((A @ E).baddbmm_(E, A))
        powers[2].append((A @ powers[1][1]).baddbmm_(E, A2))
    X, ones = _taylor(*powers, degree), torch.ones_like(A.real[..., 0])

    squarings = (first + count).flatten()
    fewest, most = map(int, squarings.aminmax())
    for _ in range(fewest):
        X, ones = _square(X, ones)
    for done in range(fewest, most):
        (wanted,) = (squarings > done).nonzero(as_tuple=True)
        squared, ones[wanted] = _square([x[wanted] for x in X], ones[wanted])
        for x, y in zip(X, squared, strict=True):
            x[wanted] = y
    diagonal(X[0]).add_(ones)
    return X[-1]


def large_exp(*operands: Tensor) -> Tensor:
    """The exponential of a finite A or, given a direction too, its derivative there."""
    operands = torch.broadcast_tensors(*operands)
    shape, is_single = operands[0].shape, operands[0].dtype.to_real() == torch.float32
    if shape.numel() == 0:
        return operands[0].clone()
    batches = (x.reshape(-1, *shape[-2:]) for x in operands)
    X: Tensor = multiplying(_scaled_and_squared, *batches, is_single=is_single)
    return X.view(shape)
