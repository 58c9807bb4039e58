"""The primitives of the functions of Hermitian matrices, f(A) = V f(L) V^H.

They are differentiated whole (_formulas/divided_differences.py). So each primitive takes A beside its
decomposition, which is a constant, and sends the whole derivative to A.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .._dispatch.autograd import Call
from .._dispatch.failure import INFO_NON_FINITE, QUIET, QUIET_EX, Fallible
from .._dispatch.inspection import is_free_to_read
from .._dispatch.kernel import Kernel, Spec, Tensors
from .._dispatch.primitive import Primitive
from .._dispatch.shapes import per_matrix
from .._fallbacks.gaps import tie_ratio
from .._fallbacks.handover import mirrored
from .._formulas.algebra import conj, diagonal, hermitian_part, mm, total
from .._formulas.congruence import checked_congruence, raise_outside
from .._formulas.divided_differences import in_basis, out_of_basis, second_derivative
from .._formulas.higher_order import unknown_curvature
from .._formulas.lyapunov import solve_lyapunov
from .._formulas.scalar_functions import ScalarFunction, scalar_function
from .._formulas.ties import levels_of, reciprocal_unless, shares_of, sums
from .eigh import EIGH

_FORWARD, _BACKWARD = Kernel("matrix_function"), Kernel("matrix_function_backward")
_FLAGS = {"power": 0, **_FORWARD.bits}  # of the functions that have kernels


def _inner_product(X: Tensor, Y: Tensor) -> Tensor:
    return (conj(X) * Y).real.sum((-2, -1))


def _without_noise(L: Tensor, V: Tensor, p: Tensor, function: str) -> Tensor:
    """The values at which a root is differentiated, as in csrc/kernels/matrix_function_backward.h."""
    share = tie_ratio(L) / 4
    is_power = function.split()[0] in ("sqrt", "power")
    if not is_power or (is_free_to_read(L) and not (share * L[..., -1:] > L).any()):
        return L
    fixed, p = L.detach(), p.unsqueeze(-1)
    level = levels_of(fixed.clamp(min=0), shares_of(V))
    return L - torch.where((p > 0) & (p < 1) & (fixed < share * level), fixed, 0)


def _by_differences(A: Tensor, E: Tensor, G: Tensor, p: Tensor, function: str) -> Tensor:
    """The second derivative. A third one goes through this decomposition, and is NaN at a tie."""
    L, V, _ = EIGH(A, *QUIET_EX)
    if (cleared := _without_noise(L, V, p, function)) is not L:
        L, order = cleared.sort(stable=True)
        V = V.expand(*L.shape[:-1], -1, -1)
        V = V.gather(-1, order.unsqueeze(-2).expand(V.shape))
    L = unknown_curvature(L, L, V, "eigh")
    return second_derivative(scalar_function(function, L, p), V, E, G)


class _Derivative(Primitive):
    """The derivative of f at A in the direction of E's Hermitian part. It is self-adjoint in E."""

    schema = (
        "_linalg_hermitian_derivative(Tensor A, Tensor E, Tensor L, Tensor V, Tensor p, str function)"
        " -> Tensor"
    )
    ranks = (2, 2, 1, 2, 0)

    def specs(self, A: Tensor, *_: Any) -> list[Spec]:
        return [(A.shape[-2:], A.dtype)]

    def compute(self, A: Tensor, E: Tensor, L: Tensor, V: Tensor, p: Tensor, function: str) -> Tensors:
        if function in _FLAGS and (outputs := _BACKWARD(_FLAGS[function], V, L, p, E)):
            return outputs
        E, f = in_basis(V, E), scalar_function(function, _without_noise(L, V, p, function), p)
        return (out_of_basis(V, torch.where(E == 0, 0, f.first() * E)),)

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands

    def _second(self, call: Call, G: Tensor) -> Tensor:
        (A, E, L, V, p), (function,) = call.saved, call.options
        if function != "sqrt":
            return _by_differences(A, E, G, p, function)
        # X X = A, so X X'' + X'' X = -2 X' X', which is exact at ties to every order. Between two zeros it
        # says nothing, although X'' has entries there.
        cleared = _without_noise(L, V, p, function)
        roots, is_singular = sums(cleared.clamp(min=0).sqrt()), per_matrix((cleared <= 0).any(-1), 2)
        X = A if call.unwatched else HERMITIAN_FUNCTION(A, L, V, p, function, *QUIET)[0]  # for its derivative
        product = mm(*(self(A, D, L, V, p, function)[0] for D in (E, G)))
        second = solve_lyapunov(X, -2 * hermitian_part(product), V, reciprocal_unless(roots == 0, roots))
        if is_free_to_read(is_singular) and not is_singular.any():
            return hermitian_part(second)
        singular = _by_differences(torch.where(is_singular, A, A.detach()), E, G, p, function)
        return torch.where(is_singular, singular, hermitian_part(second))

    def _by_exponent(self, call: Call) -> Any:
        return self(*call.saved, f"{call.options[0]} log")[0]

    def jvp(self, call: Call, dA: Tensor | None, dE: Tensor | None, *others: Tensor | None) -> Tensors:
        (A, _, *constants), dp = call.saved, others[-1]
        return (
            total(
                None if dA is None else self._second(call, dA),
                None if dE is None else self(A, dE, *constants, *call.options)[0],
                None if dp is None else self._by_exponent(call) * per_matrix(dp, 2),
            ),
        )

    def vjp(self, call: Call, g: Tensor) -> Tensors:
        A, _, *constants = call.saved
        return (
            self._second(call, g) if call.needed[0] else None,
            self(A, g, *constants, *call.options)[0] if call.needed[1] else None,
            None,
            None,
            _inner_product(g, self._by_exponent(call)) if call.needed[4] else None,
        )


_DERIVATIVE = _Derivative()


def _domain(function: str, p: float) -> str:
    if not math.isfinite(p):
        return f"p must be finite, and at p = {p} no matrix has a power"
    if function != "log" and p.is_integer():
        return "the input matrix must be nonsingular"
    return f"the input matrix must be positive {'definite' if function == 'log' or p < 0 else 'semidefinite'}"


def _outside(f: ScalarFunction, A: Tensor, L: Tensor, V: Tensor) -> Tensor:
    """The eigenvalues that are not in the domain. One that f would take as zero is negative beyond doubt by
    the rule of csrc/kernels/matrix_function.h."""
    raised = f.L > L
    if L.is_cpu and not raised.any():
        return f.outside()
    A = mirrored(A)
    rounding = diagonal(A).real.clamp(min=0).unsqueeze(-1) * tie_ratio(L)
    noise = torch.minimum(rounding, 64 * mm(A.abs(), V.abs())).sum(-2)
    return f.outside() | (raised & ((conj(V) * mm(A, V)).real.sum(-2) < -noise))


class _HermitianFunction(Fallible):
    """`function` names a `scalar_function`, and p is the exponent of a power."""

    schema = (
        "_linalg_hermitian_function(Tensor A, Tensor L, Tensor V, Tensor p, str function, str caller, "
        "int mode) -> (Tensor, Tensor)"
    )
    ranks, output_ranks, saved_ranks = (2, 1, 2, 0), (2,), (2, 1, 2, 0)

    def specs(self, A: Tensor, *_: Any) -> list[Spec]:
        return [(A.shape[-2:], A.dtype), ((), torch.int32)]

    def planned(self, flags: int, args: tuple[Any, ...]) -> Tensors:
        A, L, V, p, function = args
        read = A if function in ("sqrt", "power") else None
        if function in _FLAGS and (outputs := _FORWARD(flags | _FLAGS[function], V, L, p, read)):
            return outputs
        f = scalar_function(function, L, p)
        status = (L.isnan().any(-1).int() * INFO_NON_FINITE).expand(self.batch_shape(args))
        return checked_congruence(V, f.values(), status, _outside(f, A, L, V))

    def compute(self, *args: Any) -> Tensors:
        A, L, V, p, function, caller, mode = args
        X, info = super().compute(*args[:-2], "", mode)
        if caller and info is not None:
            raise_outside(
                caller,
                info,
                L,
                lambda: _outside(scalar_function(function, L, p), A, L, V),
                lambda *index: _domain(function, float(p.expand(info.shape)[index])),
            )
        return X, info

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands

    def _along(self, call: Call, E: Tensor) -> Any:
        A, *constants = call.saved
        return _DERIVATIVE(A, E, *constants, call.options[0])[0]

    def _by_exponent(self, call: Call) -> Any:
        return self(*call.saved, f"{call.options[0]} log", *QUIET)[0]

    def jvp(self, call: Call, dA: Tensor | None, *others: Tensor | None) -> Tensors:
        dp = others[-1]
        of_exponent = None if dp is None else self._by_exponent(call) * per_matrix(dp, 2)
        return (total(None if dA is None else self._along(call, dA), of_exponent),)

    def fused_vjp(self, call: Call, g: Tensor) -> Tensors | None:
        (_, L, V, p), function = call.saved, call.options[0]
        if call.needed[3] or function not in _FLAGS:
            return None
        return _BACKWARD(_FLAGS[function], V, L, p, g)

    def vjp(self, call: Call, g: Tensor) -> Tensors:
        gp = _inner_product(g, self._by_exponent(call)) if call.needed[3] else None
        return self._along(call, g) if call.needed[0] else None, None, None, gp


HERMITIAN_FUNCTION = _HermitianFunction()
