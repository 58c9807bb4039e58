"""The functions of general matrices, and the equations of Sylvester and Lyapunov."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from .. import accuracy
from .entry import (
    Case,
    ExtOpInfo,
    Wrong,
    ex_form,
    non_finite_errors,
    square_cases,
    square_errors,
    value_error,
)
from .operands import Array, Family, Shape, adjoint, draw_normal, family, literal, normal, ones
from .traits import Traits


def _in_disc(center: float, radius: float) -> Family:
    """Matrices whose numerical range, and so whose spectrum, lies in a disc."""

    def draw(rng: Generator, shape: Shape, dtype: torch.dtype) -> Array:
        A = draw_normal(rng, shape, dtype)
        norms = np.linalg.norm(A, 2, axis=(-2, -1), keepdims=True) if A.size else 1
        return np.asarray(center * np.eye(shape[-1]) + A * (radius / norms))

    return family(draw)


_accretive, _contractive = _in_disc(2, 1.5), _in_disc(0, 0.8)


def _log(A: Array) -> Array:
    """The integral of (I + t (A - I))^-1 (A - I) over [0, 1]."""
    identity, (nodes, weights) = np.eye(A.shape[-1]), np.polynomial.legendre.leggauss(40)
    terms = (np.linalg.solve(identity + (x + 1) / 2 * (A - identity), A - identity) for x in nodes)
    return np.asarray(sum(weight / 2 * term for weight, term in zip(weights, terms, strict=True)))


def _sqrt(A: Array) -> Array:
    """The iteration of Denman and Beavers."""
    X, Y = A, np.eye(A.shape[-1])
    for _ in range(12):
        X, Y = (X + np.linalg.inv(Y)) / 2, (Y + np.linalg.inv(X)) / 2
    return X


def _stein(A: Array, B: Array, Q: Array) -> Array:
    """X = Q + A X B, by Smith's doubling of its series."""
    for _ in range(10):
        Q, A, B = Q + A @ Q @ B, A @ A, B @ B
    return Q


def _sylvester(A: Array, B: Array, Q: Array) -> Array:
    """Cayley's transform turns it into Stein's equation."""
    left, right = (np.linalg.inv(x + np.eye(x.shape[-1])) for x in (A, B))
    return _stein(np.eye(A.shape[-1]) - 2 * left, np.eye(B.shape[-1]) - 2 * right, 2 * left @ Q @ right)


def _by_eig(A: Tensor, fn: Callable[[Tensor], Tensor]) -> Any:
    L, V = torch.linalg.eig(A)
    X = torch.linalg.solve(V, V * fn(L)[..., None, :], left=False)
    return X if A.is_complex() else X.real


def _equation_by_eig(A: Tensor, B: Tensor | None, Q: Tensor, discrete: bool = False) -> Any:
    a, V = torch.linalg.eig(A)
    inverse = torch.linalg.inv(V)
    if B is None:
        b, W, W_inverse = a.conj(), inverse.mH, V.mH
    else:
        b, W = torch.linalg.eig(B)
        W_inverse = torch.linalg.inv(W)
    a, b = a[..., :, None], b[..., None, :]
    X = V @ (inverse @ Q.to(V.dtype) @ W / (1 - a * b if discrete else a + b)) @ W_inverse
    return X if A.is_complex() else X.real


def _size(A: Tensor) -> Tensor:
    """The root mean square of each matrix's entries, at any scale; 1 for a zero matrix."""
    if A.numel() == 0:
        return A.real.new_ones(())
    largest = A.detach().abs().amax((-2, -1), keepdim=True)
    return torch.where(
        largest > 0, (A.detach() / largest).abs().square().mean((-2, -1), True).sqrt() * largest, 1
    )


def _to_right_half_plane(A: Tensor) -> Tensor:
    """A matrix with A's grading that is not normal, and whose Hermitian part is positive definite."""
    n = max(A.shape[-1], 1)
    A = A / (_size(A) * 2.0**-30).clamp(min=1)  # so that its square is finite
    return (A - A.mH) / n**0.5 + A @ A.mH / n + torch.eye(A.shape[-1], device=A.device) / 2


def to_unit_disc(A: Tensor) -> Tensor:
    return A / (_size(A) * (A.shape[-1] + 1))


_IDENTITY = literal(np.eye(3))
_JORDAN = literal([[3, 1, 0], [-1, 1, 1], [0, 0, 2]])  # one block, at 2
_FUNCTION_CASES = [*square_cases(_accretive), Case(_IDENTITY).small(), Case(_JORDAN).small()]


def _function(name: str, ref: Callable[[Array], Array], traits: Traits, *outside: float) -> ExtOpInfo:
    errors = [*square_errors(), *(value_error(x, "eigenvalue") for x in outside), *non_finite_errors()]
    return ExtOpInfo(f"linalg.{name}", traits=traits, ref=ref, cases=_FUNCTION_CASES, errors=errors)


# Those of A and of Q.
_SHAPES = [
    *[(shape, shape) for shape in [(1, 1), (2, 2), (9, 9), (32, 32), (19, 3, 3), (35, 4, 4), (2, 33, 33)]],
    *[((3, 3), (19, 3, 3)), ((2, 1, 5, 5), (3, 5, 5)), ((4, 3, 3), (3, 3)), ((33, 33), (2, 33, 33))],
    *[((0, 0), (0, 0)), ((2, 0, 0), (0, 0)), ((0, 3, 3), (3, 3)), ((3, 3), (0, 3, 3))],
]
_WRONG_RIGHT_HAND_SIDES = [ones(3), ones(3, 2), ones(4, 3, 3), ones(3, 3).to(torch.float64)]


def _lyapunov(name: str, matrix: Family, singular: Wrong, **options: Any) -> ExtOpInfo:
    return ExtOpInfo(
        f"linalg.solve_{name}_lyapunov",
        cases=[
            Case(matrix(2, 3, 3), normal(2, 3, 3)).small(),
            Case(matrix(17, 3, 3).strided(), normal(17, 3, 3).strided()),
            *(Case(matrix(*a), normal(*q)) for a, q in _SHAPES),
        ],
        errors=[
            *square_errors(ones(3, 3)),
            *(Wrong(Case(ones(2, 3, 3), Q), r"\bQ\b") for Q in _WRONG_RIGHT_HAND_SIDES),
            singular,
        ],
        **options,
    )


_PLAIN = [
    _function(
        "matrix_sqrt",
        _sqrt,
        Traits(
            "general",
            lambda A: (_to_right_half_plane(A),),
            in_torch=partial(_by_eig, fn=torch.sqrt),
            ratio=accuracy.sqrt_ratio,
        ),
        -1,
    ),
    _function(
        "matrix_log",
        _log,
        Traits("general", lambda A: (_to_right_half_plane(A),), in_torch=partial(_by_eig, fn=torch.log)),
        0,
        -1,
    ),
    ExtOpInfo(
        "linalg.solve_sylvester",
        traits=Traits(
            "general",
            lambda A: (_to_right_half_plane(A), _to_right_half_plane(A.flip(-1)), A),
            in_torch=_equation_by_eig,
            ratio=accuracy.sylvester_ratio,
        ),
        ref=_sylvester,
        cases=[
            Case(_accretive(2, 3, 3), _accretive(2, 2, 2), normal(2, 3, 2)).small(),
            Case(_JORDAN, _IDENTITY, normal(2, 3, 3)).small(),
            Case(_accretive(17, 3, 3).strided(), _accretive(3, 3).strided(), normal(17, 3, 3).strided()),
            *(Case(_accretive(*a), _accretive(*a), normal(*q)) for a, q in _SHAPES),
            *(
                Case(_accretive(2, m, m), _accretive(n, n), normal(m, n))
                for m, n in [(1, 7), (12, 5), (34, 3), (2, 35), (0, 3), (3, 0)]
            ),
        ],
        errors=[
            *square_errors(ones(3, 3), ones(3, 3)),
            *(
                Wrong(Case(ones(2, 3, 3), B, ones(3, 3)), r"\bB\b")
                for B in _WRONG_RIGHT_HAND_SIDES  # none of which is a right B either
            ),
            *(Wrong(Case(ones(2, 3, 3), ones(3, 3), Q), r"\bQ\b") for Q in _WRONG_RIGHT_HAND_SIDES),
            value_error(-1, "singular", literal(np.eye(2)), ones(2, 2)),
        ],
    ),
    _lyapunov(
        "continuous",
        _accretive,
        value_error(-1, "singular", ones(2, 2)),
        ref=lambda A, Q: _sylvester(A, adjoint(A), Q),
        traits=Traits(
            "general",
            lambda A: (-_to_right_half_plane(A), A + A.mH),
            in_torch=lambda A, Q: _equation_by_eig(A, None, Q),
            ratio=lambda A, Q, X: accuracy.sylvester_ratio(A, A.mH, Q, X),
        ),
    ),
    _lyapunov(
        "discrete",
        _contractive,
        Wrong(
            Case(literal([np.eye(2) / 2, np.diag([0.5, 2]), np.eye(2) / 2]), ones(2, 2)),
            r"Batch element 1\b.*singular",
            torch.linalg.LinAlgError,
        ),
        ref=lambda A, Q: _stein(A, adjoint(A), Q),
        traits=Traits(
            "general",
            lambda A: (to_unit_disc(A), A + A.mH),
            in_torch=lambda A, Q: _equation_by_eig(A, None, Q, discrete=True),
            ratio=accuracy.discrete_lyapunov_ratio,
        ),
    ),
]

ENTRIES = [entry for plain in _PLAIN for entry in (plain, ex_form(plain, ["result"]))]
