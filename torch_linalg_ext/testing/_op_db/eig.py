"""eig, eigvals and the backward of eig."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.random import Generator

from .. import accuracy
from .entry import (
    COMPLEX_DTYPES,
    Case,
    ExtOpInfo,
    Wrong,
    ex_form,
    non_finite_errors,
    pivot_index,
    pivot_phase,
    square_cases,
    square_errors,
    unwrapped,
    without_phase,
)
from .operands import Array, Shape, draw_general, family, normal, ones
from .traits import Traits


def _draw_diagonalizable(rng: Generator, shape: Shape, dtype: torch.dtype) -> Array:
    """Not normal, with distinct real parts. A real one has a conjugate pair in every three eigenvalues."""
    n = shape[-1]
    D = np.eye(n) * np.linspace(-1, 1, n) * rng.uniform(1, 2, (*shape[:-2], 1, 1))
    if dtype.is_complex:
        D = D + 1j * np.eye(n) * rng.uniform(-1, 1, shape)
    else:
        for i in range(0, n - 1, 3):
            D[..., i + 1, i + 1] = D[..., i, i]
            D[..., i, i + 1], D[..., i + 1, i] = 0.7, -0.7
    V = draw_general(rng, shape, dtype)
    return np.asarray(V @ D @ np.linalg.inv(V))


def _eig(A: Array) -> tuple[Array, Array]:
    L, V = (part.astype(complex) for part in np.linalg.eig(A))
    order = np.lexsort((-L.imag, np.abs(L.imag), L.real))
    V = np.take_along_axis(V, order[..., None, :], axis=-1)
    return np.take_along_axis(L, order, axis=-1), V / pivot_phase(V)


def _eig_tangents(L: Array, V: Array, dA: Array) -> tuple[Array, Array]:
    """First-order perturbation theory, for unit eigenvectors whose pivots stay real."""
    identity = np.eye(L.shape[-1])
    P = np.linalg.inv(V) @ dA @ V
    dV = V @ (P * (1 - identity) / (L[..., None, :] - L[..., None] + identity))
    dV = dV - V * (V.conj() * dV).real.sum(-2, keepdims=True)
    pivot, d_pivot = (np.take_along_axis(X, pivot_index(V), axis=-2) for X in (V, dV))
    return np.diagonal(P, axis1=-2, axis2=-1), dV - 1j * V * d_pivot.imag / pivot


def _eig_backward(gL: Array | None, gV: Array | None, L: Array, V: Array, check_phase: bool = True) -> Array:
    """The gradient from its definition: the change of the loss along each real coordinate of A."""
    gA = np.zeros_like(V)
    for i, j in np.ndindex(V.shape[-2:] if V.size else (0, 0)):
        for unit in (1, 1j):
            dA = np.zeros(V.shape[-2:], complex)
            dA[i, j] = unit
            dL, dV = _eig_tangents(L, V, dA)
            if gL is not None:
                gA[..., i, j] += unit * (gL.conj() * dL).real.sum(-1)
            if gV is not None:
                gA[..., i, j] += unit * (gV.conj() * dV).real.sum((-2, -1))
    return gA


def _phase_free(op: Callable[..., Any], A: torch.Tensor) -> tuple[torch.Tensor, ...]:
    L, V = op(A)
    return L, without_phase(V)


def _draw_vectors(rng: Generator, shape: Shape, dtype: torch.dtype) -> Array:
    return _eig(_draw_diagonalizable(rng, shape, dtype))[1]


_diagonalizable = family(_draw_diagonalizable)
_vectors = family(_draw_vectors)
_values = family(lambda rng, shape, dtype: np.arange(shape[-1]) + 1j * rng.uniform(-1, 1, shape))
# On the stream of V, this is the cotangent of a weighted sum of |V|^2, which no phase changes.
_invariant = family(lambda rng, shape, dtype: _draw_vectors(rng, shape, dtype) * rng.standard_normal(shape))


def _backward_case(*shape: int) -> Case:
    gV, V = _invariant(*shape).on_stream(1), _vectors(*shape).on_stream(1)
    return Case(normal(*shape[:-1]), gV, _values(*shape[:-1]), V)


_EIG = ExtOpInfo(
    "linalg.eig",
    traits=Traits("general", ratio=accuracy.eig_ratio, limit=accuracy.LIMITS["eig"], phase_free=((1, -2),)),
    ref=_eig,
    cases=square_cases(_diagonalizable),
    errors=[*square_errors(), *non_finite_errors()],
    fields=("eigenvalues", "eigenvectors"),
    gradcheck_wrapper=_phase_free,
)

_EIGVALS = ExtOpInfo(
    "linalg.eigvals",
    traits=Traits("general"),
    ref=lambda A: _eig(A)[0],
    cases=_EIG.cases,
    errors=_EIG.errors,
)

ENTRIES = [
    _EIG,
    # With no phase check in the way, the derivatives are checked on the vectors as returned.
    ex_form(_EIG, gradcheck_wrapper=unwrapped),
    _EIGVALS,
    ex_form(_EIGVALS, ["eigenvalues"]),
    ExtOpInfo(
        "linalg.eig_backward",
        op=torch.ops.torch_linalg_ext.linalg_eig_backward,
        ref=_eig_backward,
        cases=[
            Case(normal(2, 3), normal(2, 3, 3), _values(2, 3), _vectors(2, 3, 3), check_phase=False).small(),
            Case(normal(3), None, _values(3), _vectors(3, 3)),
            Case(None, normal(3, 3).strided(), _values(3), _vectors(3, 3).strided(), check_phase=False),
            Case(None, None, _values(3), _vectors(3, 3)).not_smooth(),
            Case(normal(33), None, _values(33), _vectors(33, 33)),
            *(_backward_case(*shape) for shape in [(1, 1), (19, 4, 4), (0, 0), (0, 3, 3)]),
        ],
        errors=[
            Wrong(Case(ones(3), None, ones(3), ones(3, 2)), r"\bV\b"),
            Wrong(Case(None, ones(3, 3), ones(2), ones(3, 3)), r"\bL\b"),
            Wrong(Case(ones(2), None, ones(3), ones(3, 3)), r"\bgL\b"),
            Wrong(Case(None, ones(2, 2), ones(3), ones(3, 3)), r"\bgV\b"),
        ],
        dtypes=COMPLEX_DTYPES,
        supports_out=False,
    ),
]
