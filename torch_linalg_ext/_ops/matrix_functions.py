"""Functions of Hermitian matrices, f(A) = V f(L) V^H.

They are differentiated whole (_formulas/divided_differences.py). So each primitive takes A beside its
decomposition, which is a constant, and sends the whole derivative to A.
"""

import math
from typing import Any

import torch
from torch import Tensor

from .._dispatch.autograd import Call
from .._dispatch.checks import check_broadcast, check_dense, check_same_device, check_square
from .._dispatch.failure import INFO_NON_FINITE, QUIET, QUIET_EX, Fallible, Policy
from .._dispatch.inspection import is_free_to_read
from .._dispatch.kernel import Kernel, Spec, Tensors
from .._dispatch.operator import Operator, Run, fallible_operator
from .._dispatch.primitive import Primitive
from .._dispatch.results import Out, Outs, deliver, deliver_as
from .._dispatch.shapes import per_matrix
from .._fallbacks.gaps import tie_ratio
from .._fallbacks.handover import mirrored
from .._formulas.algebra import conj, diagonal, hermitian_part, mm, total
from .._formulas.congruence import checked_congruence, raise_outside
from .._formulas.decomposition import first_info
from .._formulas.divided_differences import in_basis, out_of_basis, second_derivative
from .._formulas.higher_order import unknown_curvature
from .._formulas.lyapunov import solve_lyapunov
from .._formulas.scalar_functions import ScalarFunction, scalar_function
from .._formulas.ties import reciprocal_unless, sums
from .eigh import EIGH
from .sylvester import ResultEx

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
    squares, fixed, p = (conj(V) * V).real.detach(), L.detach(), p.unsqueeze(-1)
    level = mm(squares.mT, mm(squares, fixed.clamp(min=0).unsqueeze(-1))).squeeze(-1)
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


def _apply(run: Run, policy: Policy, A: Tensor, function: str, p: Tensor | float) -> Tensors:
    L, V, status = run(EIGH, A.detach(), *policy)
    p = p if isinstance(p, Tensor) else L.new_full((), p)
    X, info = run(HERMITIAN_FUNCTION, A, L, V, p, function, *policy)
    return X, first_info(policy, status, info)


def _operators(name: str, function: str, p: float = 0.0) -> tuple[Operator, Operator]:
    def body(run: Run, op: str, policy: Policy, A: Tensor) -> Tensors:
        check_square(op, A)
        return _apply(run, policy, A, function, p)

    return fallible_operator(f"linalg_{name}(Tensor self) -> (Tensor result)", body)


def _power(run: Run, op: str, policy: Policy, A: Tensor, p: float) -> Tensors:
    check_square(op, A)
    if not math.isfinite(p):
        raise RuntimeError(f"{op}: p must be finite, but got {p}")
    return _apply(run, policy, A, "sqrt" if p == 0.5 else "power", float(p))


def _tensor_power(run: Run, op: str, policy: Policy, A: Tensor, p: Tensor) -> Tensors:
    check_square(op, A)
    check_dense(op, "p", p)
    if p.is_complex():
        raise RuntimeError(f"{op}: p must be real, but got {p.dtype}")
    if p.ndim > 0:
        check_same_device(op, "A", A, "p", p)
        check_broadcast(op, "batch shapes", A=A.shape[:-2], p=p.shape)
    return _apply(run, policy, A, "power", p.to(A.device, A.dtype.to_real()))


_sqrth, _sqrth_ex = _operators("matrix_sqrth", "sqrt", 0.5)
_logh, _logh_ex = _operators("matrix_logh", "log")
_exph, _exph_ex = _operators("matrix_exph", "exp")
_powh, _powh_ex = fallible_operator("linalg_matrix_powh(Tensor self, float p) -> (Tensor result)", _power)
_tensor_powh, _tensor_powh_ex = fallible_operator(
    "linalg_matrix_powh.Tensor(Tensor self, Tensor p) -> (Tensor result)", _tensor_power
)


def matrix_sqrth(A: Tensor, *, out: Out = None) -> Tensor:
    """The square root of Hermitian positive semidefinite matrices, of which the lower triangle is read.

    An eigenvalue that is negative by more than rounding raises `LinAlgError`. Derivatives of every order
    are exact at repeated positive eigenvalues; between two zeros, an infinite one is taken as zero.
    """
    return deliver("linalg.matrix_sqrth", _sqrth(A), out)


def matrix_sqrth_ex(A: Tensor, *, check_errors: bool = False, out: Outs = None) -> ResultEx:
    """`matrix_sqrth` that returns `(result, info)` instead of raising."""
    return deliver_as(ResultEx, "linalg.matrix_sqrth_ex", _sqrth_ex(A, check_errors), out)


def matrix_logh(A: Tensor, *, out: Out = None) -> Tensor:
    """The logarithm of Hermitian positive definite matrices, of which the lower triangle is read.

    An eigenvalue that is not positive raises `LinAlgError`. First and second derivatives are exact at
    repeated ones.
    """
    return deliver("linalg.matrix_logh", _logh(A), out)


def matrix_logh_ex(A: Tensor, *, check_errors: bool = False, out: Outs = None) -> ResultEx:
    """`matrix_logh` that returns `(result, info)` instead of raising."""
    return deliver_as(ResultEx, "linalg.matrix_logh_ex", _logh_ex(A, check_errors), out)


def matrix_exph(A: Tensor, *, out: Out = None) -> Tensor:
    """The exponential of Hermitian matrices, of which the lower triangle is read.

    First and second derivatives are exact at repeated eigenvalues.
    """
    return deliver("linalg.matrix_exph", _exph(A), out)


def matrix_exph_ex(A: Tensor, *, check_errors: bool = False, out: Outs = None) -> ResultEx:
    """`matrix_exph` that returns `(result, info)` instead of raising."""
    return deliver_as(ResultEx, "linalg.matrix_exph_ex", _exph_ex(A, check_errors), out)


def matrix_powh(A: Tensor, p: float | Tensor, *, out: Out = None) -> Tensor:
    """The power p of Hermitian matrices, of which the lower triangle is read.

    p is a number, or a real tensor that broadcasts with the batch and gets a gradient. A fractional p needs
    positive semidefinite matrices, and a negative p nonsingular ones; others raise `LinAlgError`. First and
    second derivatives are exact at repeated eigenvalues.
    """
    return deliver("linalg.matrix_powh", (_tensor_powh if isinstance(p, Tensor) else _powh)(A, p), out)


def matrix_powh_ex(A: Tensor, p: float | Tensor, *, check_errors: bool = False, out: Outs = None) -> ResultEx:
    """`matrix_powh` that returns `(result, info)` instead of raising. `info` has the result's batch shape."""
    op = _tensor_powh_ex if isinstance(p, Tensor) else _powh_ex
    return deliver_as(ResultEx, "linalg.matrix_powh_ex", op(A, p, check_errors), out)
