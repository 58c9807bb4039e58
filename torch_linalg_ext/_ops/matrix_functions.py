"""Functions of Hermitian matrices, f(A) = V f(L) V^H.

They are differentiated whole, by the formula of Daleckii and Krein (Higham, Functions of Matrices,
section 3.2): df(A) = V (D * (V^H dA V)) V^H, where D holds f's divided differences. Unlike the derivatives
of L and V, it is smooth at ties. So each primitive takes A beside its decomposition, and sends the whole
derivative to A.
"""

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
    first_failure,
)
from .._dispatch.inspection import is_capturing
from .._dispatch.kernel import Kernel, Spec, Tensors
from .._dispatch.operator import Run, operator
from .._dispatch.primitive import Primitive
from .._dispatch.results import Out, deliver
from .._formulas import divided_differences, spectrum
from .._formulas.algebra import H, hermitian_part, mm
from .._formulas.lyapunov import solve_lyapunov, weighted_in_basis
from .eigh import EIGH

_CONGRUENCE, _BACKWARD = Kernel("congruence"), Kernel("matrix_function_backward")


def assemble(caller: str, L: Tensor, V: Tensor, values: Tensor, outside: Tensor | None, domain: str) -> Any:
    """V diag(values) V^H. `outside` marks the eigenvalues L for which there is an error to raise."""
    if outside is not None and is_capturing(V):
        values = torch.where(outside, torch.nan, values)
    elif outside is not None and outside.any():
        prefix, index = first_failure(caller, outside.any(-1))
        eigenvalue = L.expand(outside.shape)[index][outside[index]][0]
        raise torch.linalg.LinAlgError(f"{prefix} {domain}, but it has the eigenvalue {eigenvalue:.6g}")
    if outputs := _CONGRUENCE(0, V, values):
        return outputs[0]
    return hermitian_part(mm(V * values.unsqueeze(-2), H(V)))


def _images(L: Tensor, function: str, p: float) -> Tensor:
    return L.log() if function == "log" else L.exp() if function == "exp" else L.pow(p)


class _MatrixFunction(Primitive):
    """`function` is "log", "exp", or "power" with the exponent p."""

    schema = (
        "_linalg_matrix_function(Tensor A, Tensor L, Tensor V, str function, float p, str caller) -> Tensor"
    )
    ranks = (2, 1, 2)

    def specs(self, A: Tensor, *_: Any) -> list[Spec]:
        return [(A.shape[-2:], A.dtype)]

    def compute(self, A: Tensor, L: Tensor, V: Tensor, function: str, p: float, caller: str) -> Tensors:
        outside, kind = None, ""
        if function == "log" or (p < 0 and not p.is_integer()):
            outside, kind = L <= 0, "positive definite"
        elif not p.is_integer():
            if not L.is_cpu or (L < 0).any():
                outside, kind = L < -spectrum.tie_tolerance(L), "positive semidefinite"
        elif p < 0:
            outside, kind = L == 0, "nonsingular"
        values = _images(_in_domain(L, p), function, p)
        return (assemble(caller, L, V, values, outside, f"the input matrix must be {kind}"),)

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return *operands[1:], *outputs

    def jvp(self, call: Call, dA: Tensor, *_: Any) -> Tensors:
        (L, V, X), (function, p, _) = call.saved, call.options
        if _is_root(function, p):
            # X X = A, so X dX + dX X = dA. Between two zero eigenvalues the derivative is dropped.
            roots, zero = L.clamp(min=0).sqrt(), spectrum.tie_tolerance(L) >= L
            sums = roots.unsqueeze(-1) + roots.unsqueeze(-2)
            weights = spectrum.reciprocal_unless(zero.unsqueeze(-1) & zero.unsqueeze(-2), sums)
            return (hermitian_part(solve_lyapunov(X, dA, V, weights)),)
        if function == "power":
            weights = divided_differences.of_power(_in_domain(L, p), p)
        else:
            weights = divided_differences.of_log(L) if function == "log" else divided_differences.of_exp(L)
        return (hermitian_part(weighted_in_basis(V, weights, dA)),)

    def fused_vjp(self, call: Call, g: Tensor) -> Tensors | None:
        (L, V, _), (function, p, _) = call.saved, call.options
        L = _in_domain(L, p)
        return _BACKWARD(
            _BACKWARD.bits.get(function, 0), V, L, _images(L, function, p - 1), L.new_full((), p), g
        )

    def vjp(self, call: Call, g: Tensor) -> Tensors:
        return self.jvp(call, g)


def _in_domain(L: Tensor, p: float) -> Tensor:
    """A fractional power takes an eigenvalue that rounding has made negative as zero."""
    return L if p.is_integer() else L.clamp(min=0)


def _is_root(function: str, p: float) -> bool:
    return function == "power" and p == 0.5


_MATRIX_FUNCTION = _MatrixFunction()


def _apply(run: Run, op: str, A: Tensor, function: str, p: float = 0.0) -> Any:
    check_square(op, A)
    # Second derivatives come through L and V, except the square root's.
    L, V, _ = run(EIGH, A.detach() if _is_root(function, p) else A, op, ANY_PHASE)
    return run(_MATRIX_FUNCTION, A, L, V, function, p, op)[0]


@operator("linalg_matrix_sqrth(Tensor self) -> Tensor")
def _matrix_sqrth(run: Run, A: Tensor) -> Any:
    return _apply(run, "linalg.matrix_sqrth", A, "power", 0.5)


@operator("linalg_matrix_logh(Tensor self) -> Tensor")
def _matrix_logh(run: Run, A: Tensor) -> Any:
    return _apply(run, "linalg.matrix_logh", A, "log")


@operator("linalg_matrix_exph(Tensor self) -> Tensor")
def _matrix_exph(run: Run, A: Tensor) -> Any:
    return _apply(run, "linalg.matrix_exph", A, "exp")


@operator("linalg_matrix_powh(Tensor self, float p) -> Tensor")
def _matrix_powh(run: Run, A: Tensor, p: float) -> Any:
    if not math.isfinite(p):
        raise RuntimeError(f"linalg.matrix_powh: p must be finite, but got {p}")
    return _apply(run, "linalg.matrix_powh", A, "power", float(p))


def matrix_sqrth(A: Tensor, *, out: Out = None) -> Tensor:
    """The square root of Hermitian positive semidefinite matrices, of which the lower triangle is read.

    An eigenvalue that is negative by more than rounding raises `LinAlgError`. Derivatives of every order
    are exact at repeated eigenvalues; between two zero eigenvalues, where they are infinite, they are zero.
    """
    return deliver("linalg.matrix_sqrth", _matrix_sqrth(A), out)


def matrix_logh(A: Tensor, *, out: Out = None) -> Tensor:
    """The logarithm of Hermitian positive definite matrices, of which the lower triangle is read.

    An eigenvalue that is not positive raises `LinAlgError`. First derivatives are exact at repeated ones.
    """
    return deliver("linalg.matrix_logh", _matrix_logh(A), out)


def matrix_exph(A: Tensor, *, out: Out = None) -> Tensor:
    """The exponential of Hermitian matrices, of which the lower triangle is read.

    First derivatives are exact at repeated eigenvalues.
    """
    return deliver("linalg.matrix_exph", _matrix_exph(A), out)


def matrix_powh(A: Tensor, p: float, *, out: Out = None) -> Tensor:
    """The power p, a number, of Hermitian matrices, of which the lower triangle is read.

    A fractional p needs positive semidefinite matrices, and a negative p nonsingular ones; others raise
    `LinAlgError`. First derivatives are exact at repeated eigenvalues.
    """
    return deliver("linalg.matrix_powh", _matrix_powh(A, p), out)
