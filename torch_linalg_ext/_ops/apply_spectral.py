"""A user's own function of Hermitian matrices, differentiated as in matrix_functions.py."""

import math
from typing import Any

import torch
from torch import Tensor

from .._dispatch.autograd import Call
from .._dispatch.checks import (
    check_square,
)
from .._dispatch.failure import (
    ANY_PHASE,
)
from .._dispatch.inspection import are_unwatched, is_free_to_read
from .._dispatch.kernel import Spec, Tensors
from .._dispatch.operator import in_float32
from .._dispatch.primitive import Primitive, on_batches
from .._formulas import divided_differences, spectrum
from .._formulas.algebra import H, diagonal, eye, hermitian_part, mm, total
from .._formulas.divided_differences import Function, slope
from .._formulas.lyapunov import weighted_in_basis
from .eigh import EIGH
from .matrix_functions import assemble

_OP = "linalg.apply_spectral"


class _ApplySpectral(Primitive):
    """V diag(values) V^H. An op cannot take a Python function, so it takes that function's values, whose
    derivative covers the diagonal in the eigenbasis, and its divided differences off the diagonal."""

    schema = "_linalg_apply_spectral(Tensor A, Tensor values, Tensor L, Tensor V, Tensor weights) -> Tensor"
    ranks = (2, 1, 1, 2, 2)
    spares_unused = False

    def specs(self, A: Tensor, *_: Tensor) -> list[Spec]:
        return [(A.shape[-2:], A.dtype)]

    def compute(self, A: Tensor, values: Tensor, L: Tensor, V: Tensor, weights: Tensor) -> Tensors:
        return (
            assemble(_OP, L, V, values, ~values.isfinite(), "fn must be finite on the matrix's spectrum"),
        )

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands[3:]

    def jvp(self, call: Call, dA: Tensor | None, d_values: Tensor | None, *_: Any) -> Tensors:
        V, weights = call.saved
        turning = None if dA is None else weighted_in_basis(V, weights, dA)
        stretching = None if d_values is None else mm(V * d_values.unsqueeze(-2), H(V))
        return (hermitian_part(total(turning, stretching)),)

    def vjp(self, call: Call, g: Tensor) -> Tensors:
        V, weights = call.saved
        G = mm(H(V), g, V)
        return hermitian_part(mm(V, weights * G, H(V))), diagonal(G).real


_APPLY_SPECTRAL = _ApplySpectral()


def _evaluate(fn: Function, x: Tensor) -> Tensor:
    y = fn(x)
    if not isinstance(y, Tensor):
        raise TypeError(f"{_OP}: fn must return a tensor, but returned {type(y).__name__}")
    if y.shape != x.shape or not y.is_floating_point():
        raise RuntimeError(
            f"{_OP}: fn must be elementwise and real, but for {x.dtype} of shape {tuple(x.shape)} "
            f"it returned {y.dtype} of shape {tuple(y.shape)}"
        )
    return y.to(x.dtype)


def _apply(A: Tensor, fn: Function) -> Any:
    L, V, _ = EIGH(A, _OP, ANY_PHASE)
    if not torch.compiler.is_compiling() and is_free_to_read(A) and are_unwatched(A):
        values = _evaluate(fn, L)
        if are_unwatched(values) and math.isfinite(values.sum()):  # no derivative, and no value to mend
            return assemble(_OP, L, V, values, None, "")

    # An eigenvalue that is zero up to rounding, where fn or its slope is not finite, is held at zero:
    # this is the square root on a singular matrix. fn is differentiated at another point in its place.
    fixed = L.detach()
    regular = _evaluate(fn, fixed).isfinite() & slope(fn, fixed).isfinite()
    tolerance = spectrum.tie_tolerance(L)
    held = ~regular & (fixed.abs() <= tolerance)
    stand_in = torch.where(tolerance > 0, tolerance, 1)
    point = torch.where(held, stand_in, L)
    at_zero = fn(torch.where(held, 0, fixed)).detach()
    values = torch.where(held, at_zero, _evaluate(fn, point))

    weights = divided_differences.of_function(fn, torch.where(held, 0, L), point, values)
    dropped = (held.unsqueeze(-1) & held.unsqueeze(-2)) | (eye(L, L.shape[-1]) != 0)
    return _APPLY_SPECTRAL(A, values.to(L.dtype), L, V, torch.where(dropped, 0, weights).to(L.dtype))[0]


def apply_spectral(A: Tensor, fn: Function) -> Tensor:
    """V fn(L) V^H for Hermitian matrices A = V L V^H, of which the lower triangle is read.

    `fn` maps a real tensor of any shape elementwise, with differentiable torch operations. Tensors that it
    closes over get gradients. An eigenvalue at which it is not finite raises `LinAlgError`. First
    derivatives are exact at repeated eigenvalues.
    """
    if not isinstance(A, Tensor):
        raise TypeError(f"{_OP}: A must be Tensor, but got {type(A).__name__}")
    if not callable(fn):
        raise TypeError(f"{_OP}: fn must be callable, but got {type(fn).__name__}")

    def checked(A: Tensor) -> Any:
        check_square(_OP, A)
        # fn may work in place, and it is applied to the eigenvalues more than once.
        return on_batches(lambda A: _apply(A, lambda x: fn(x.clone())), (2,), A)

    return in_float32(_OP, checked, A=A)
