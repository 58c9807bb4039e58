"""Primitives that nothing calls any more, but that programs exported from earlier releases hold."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._dispatch.autograd import Call
from .._dispatch.failure import ANY_PHASE, QUIET
from .._dispatch.kernel import Spec, Tensors
from .._dispatch.primitive import LIBRARY, Primitive, define
from .._formulas.algebra import H, diagonal, eye, hermitian_part, mm, total
from .._formulas.congruence import checked_congruence, raise_outside
from .._formulas.lyapunov import weighted_in_basis
from .._formulas.taps import tap_operands
from .._formulas.turns import GENERAL_TURNS
from .general_functions import SCHUR_ROOT
from .hermitian_function import HERMITIAN_FUNCTION
from .polar import NEAREST_ROTATION, POLAR, signs_of_values
from .spectral_map import DOMAIN


def _composite(schema: str) -> Callable[[Callable[..., Any]], None]:
    def register(body: Callable[..., Any]) -> None:
        op = define(schema)
        for key in ("CompositeImplicitAutograd", "FuncTorchBatched"):
            LIBRARY.impl(op, body, key)

    return register


@_composite(
    "_linalg_matrix_function(Tensor A, Tensor L, Tensor V, str function, float p, str caller) -> Tensor"
)
def _matrix_function(A: Tensor, L: Tensor, V: Tensor, function: str, p: float, caller: str) -> Any:
    function = "sqrt" if function == "power" and p == 0.5 else function
    return HERMITIAN_FUNCTION(A, L.detach(), V.detach(), L.new_full((), p), function, caller, ANY_PHASE)[0]


@_composite("_linalg_polar_factor(Tensor A, Tensor U, Tensor S, Tensor Vh, bool proper) -> (Tensor, Tensor)")
def _polar_factor(A: Tensor, U: Tensor, S: Tensor, Vh: Tensor, proper: bool) -> Tensors:
    U, S, Vh = U.detach(), S.detach(), Vh.detach()
    Q = (NEAREST_ROTATION if proper else POLAR)(A, U, S, Vh, *QUIET)[0]
    return Q, S * signs_of_values(U, Vh, Q) if proper else S.clone()


@_composite("_linalg_schur_sqrt(Tensor T) -> (Tensor, Tensor)")
def _schur_sqrt(T: Tensor) -> Tensors:
    return SCHUR_ROOT(T, *[eye(T, T.shape[-1])] * 2, False)


@_composite(
    "_linalg_general_turns(Tensor X, Tensor terms, Tensor L, Tensor g, Tensor tolerance, bool with_values, "
    "str op) -> (Tensor, Tensor)"
)
def _general_turns(X: Tensor, *others: Any) -> Tensors:
    return GENERAL_TURNS(X, *others[:-2], *tap_operands(None, X, X), *others[-2:])


class _ApplySpectral(Primitive):
    """V diag(values) V^H. The values' derivative covers the diagonal in the eigenbasis, and `weights` are
    the divided differences off it."""

    schema = "_linalg_apply_spectral(Tensor A, Tensor values, Tensor L, Tensor V, Tensor weights) -> Tensor"
    ranks = (2, 1, 1, 2, 2)

    def specs(self, A: Tensor, *_: Tensor) -> list[Spec]:
        return [(A.shape[-2:], A.dtype)]

    def compute(self, A: Tensor, values: Tensor, L: Tensor, V: Tensor, weights: Tensor) -> Tensors:
        outside = ~values.isfinite()
        X, info = checked_congruence(V, values, L.new_zeros(()).int(), outside)
        raise_outside("linalg.apply_spectral", info, L, lambda: outside, lambda *_: DOMAIN)
        return (X,)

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
