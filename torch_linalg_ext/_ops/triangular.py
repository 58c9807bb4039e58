"""solve_triangular and cholesky_solve."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._dispatch import routes
from .._dispatch.autograd import Call
from .._dispatch.checks import check_alike, check_square, check_system
from .._dispatch.kernel import Kernel, Tensors
from .._dispatch.operator import Run, operator, torchs_if_finite, unviewed
from .._dispatch.primitive import Primitive
from .._dispatch.results import Out, deliver
from .._dispatch.shapes import broadcast_shapes
from .._fallbacks.handover import by_aten, no_failures, zero_on_diagonal
from .._fallbacks.precision import exact_quotient, substituting
from .._formulas.algebra import H, mm, total
from .._formulas.systems import matrix_gradient, wants_each_gradient

_BACKWARD = Kernel("solve_triangular_backward")
# The backward kernel has the options of the forward one.
_UPPER, _UNIT, _CHOLESKY = (_BACKWARD.bits[option] for option in ("upper", "unit", "cholesky"))


def _triangle(A: Tensor, upper: bool = False, unit: bool = False) -> Tensor:
    """The part of A that is read."""
    return A.triu(int(unit)) if upper else A.tril(-int(unit))


def _substitute_by_aten(solve: Callable[[Tensor], Tensor], A: Tensor, upper: bool, unit: bool) -> Tensors:
    def with_info(A: Tensor) -> Tensors:
        X, singular = solve(A), no_failures(A) if unit else zero_on_diagonal(A)
        return X, singular.expand(X.shape[:-2]) if X.ndim > 2 else singular

    return by_aten(with_info, A, lambda A: _triangle(A, upper, unit))[:1]


class _Substitution(Primitive):
    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands[0], outputs[0]


class _SolveTriangular(_Substitution):
    schema = "_linalg_solve_triangular(Tensor A, Tensor B, bool upper, bool unit) -> Tensor"
    kernel: Kernel = Kernel("solve_triangular")

    def by_aten(self, A: Tensor, B: Tensor, upper: bool, unit: bool) -> Tensors:
        return _substitute_by_aten(
            lambda A: exact_quotient(A, B, upper=upper, unitriangular=unit), A, upper, unit
        )

    def fused_vjp(self, call: Call, gX: Tensor) -> Tensors | None:
        (A, X), (upper, unit) = call.saved, call.options
        return (
            _BACKWARD(_UPPER * (not upper) | _UNIT * unit, A.mH, gX, X) if wants_each_gradient(call) else None
        )

    def vjp(self, call: Call, gX: Tensor) -> Tensors:
        (A, _), (upper, unit) = call.saved, call.options
        (gB,) = self(H(A), gX, not upper, unit)
        gA = _triangle(matrix_gradient(call, gX, gB), upper, unit) if call.needed[0] else None
        return gA, gB

    def jvp(self, call: Call, dA: Tensor | None, dB: Tensor | None) -> Tensors:
        A, X = call.saved
        moved = None if dA is None else mm(_triangle(dA, *call.options), -X)
        return self(A, total(dB, moved), *call.options)


class _CholeskySolve(_Substitution):
    schema = "_linalg_cholesky_solve(Tensor L, Tensor B) -> Tensor"
    kernel: Kernel = Kernel("solve_triangular", "cholesky")

    def by_aten(self, L: Tensor, B: Tensor) -> Tensors:
        return _substitute_by_aten(lambda L: substituting(torch.cholesky_solve, B, L), L, False, False)

    def fused_vjp(self, call: Call, gX: Tensor) -> Tensors | None:
        L, X = call.saved
        return _BACKWARD(_CHOLESKY, L, gX, X) if wants_each_gradient(call) else None

    def vjp(self, call: Call, gX: Tensor) -> Tensors:
        L, _ = call.saved
        (gB,) = self(L, gX)
        gL = None
        if call.needed[0]:
            gA = matrix_gradient(call, gX, gB)
            gL = mm(gA + H(gA), L.tril()).tril()
        return gL, gB

    def jvp(self, call: Call, dL: Tensor | None, dB: Tensor | None) -> Tensors:
        L, X = call.saved
        if dL is not None:
            half = mm(dL.tril(), H(L.tril()))
            dB = total(dB, mm(half + H(half), -X))
        return self(L, dB)


class _RoutedCholeskySolve(_CholeskySolve):
    """Before 2.16, torch differentiates A = L L^H with respect to every entry of L, and takes the triangle
    that is not read for part of L."""

    schema = "_linalg_cholesky_solve_routed(Tensor L, Tensor B) -> Tensor"

    def fused_vjp(self, call: Call, gX: Tensor) -> None:
        return None  # the kernel's gradient is triangular

    def vjp(self, call: Call, gX: Tensor) -> Tensors:
        L, X = call.saved
        (gB,) = self(L, gX)
        if not call.needed[0]:
            return None, gB
        gA = mm(-gB, H(X))
        return mm(gA + H(gA), L), gB

    def jvp(self, call: Call, dL: Tensor | None, dB: Tensor | None) -> Tensors:
        L, X = call.saved
        if dL is not None:
            half = mm(dL, H(L))
            dB = total(dB, mm(half + H(half), -X))
        return self(L, dB)


SOLVE_TRIANGULAR, _CHOLESKY_SOLVE = _SolveTriangular(), _CholeskySolve()
_ROUTED_CHOLESKY_SOLVE = _RoutedCholeskySolve()  # under every torch, for exported programs
if torch.__version__ < "2.16":
    routes.substitute(_CHOLESKY_SOLVE, _ROUTED_CHOLESKY_SOLVE)


def divide_left(T: Tensor, B: Tensor, *, upper: bool) -> Any:
    """T^-1 B."""
    return SOLVE_TRIANGULAR(T, B, upper, False)[0]


def divide_right(B: Tensor, T: Tensor, *, upper: bool) -> Any:
    """B T^-1."""
    return divide_left(T.mT, B.mT, upper=not upper).mT


@operator(
    "linalg_solve_triangular(Tensor self, Tensor B, *, bool upper, bool left=True, bool unitriangular=False)"
    " -> Tensor",
    ("A", "B"),
)
def _solve_triangular(run: Run, A: Tensor, B: Tensor, upper: bool, left: bool, unit: bool) -> Any:
    op = "linalg.solve_triangular"
    check_square(op, A)
    check_alike(op, "A", A, "B", B)
    check_system(op, A, B, left)
    if left:
        return run(SOLVE_TRIANGULAR, A, B, upper, unit)[0]
    return unviewed(run(SOLVE_TRIANGULAR, A.mT, B.mT, not upper, unit)[0].mT)


@operator("cholesky_solve(Tensor self, Tensor input2, bool upper=False) -> Tensor", ("B", "L"))
def _cholesky_solve(run: Run, B: Tensor, L: Tensor, upper: bool) -> Any:
    check_square("cholesky_solve", L, "L")
    check_alike("cholesky_solve", "L", L, "B", B)
    check_system("cholesky_solve", L, B, True, "L")
    return run(_CHOLESKY_SOLVE, H(L) if upper else L, B)[0]


def solve_triangular(
    input: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False, out: Out = None
) -> Tensor:
    """X with A X = B, or with X A = B if `left` is false, for the triangular matrices A in `input`.

    Only that triangle is read, and its diagonal is taken as ones if `unitriangular`. A singular or
    non-finite matrix gives NaN.
    """
    return deliver("linalg.solve_triangular", _solve_triangular(input, B, upper, left, unitriangular), out)


def cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False, *, out: Out = None) -> Tensor:
    """X with A X = B, given B (`input`) and then A's Cholesky factor (`input2`), as in `torch`."""
    return deliver("cholesky_solve", _cholesky_solve(input, input2, upper), out)


@routes.alias("triangular_solve", level="above autograd")
def _older_solve(run: Run, B: Tensor, A: Tensor, upper: bool, transpose: bool, unit: bool) -> Tensors:
    X = _solve_triangular.body(run, A.mT if transpose else A, B, upper != transpose, True, unit)
    return X, A.expand(*X.shape[:-2], -1, -1).clone()


def _is_by_columns(A: Tensor, B: Tensor, *_: bool) -> bool:
    """Torch conjugates the whole equation rather than copy the adjoint of a contiguous A."""
    return not (
        A.is_conj() and A.expand(*broadcast_shapes(A.shape[:-2], B.shape[:-2]), -1, -1).mT.is_contiguous()
    )


torchs_if_finite(_solve_triangular, _cholesky_solve)
routes.column_major(_cholesky_solve, _older_solve)
routes.column_major(_solve_triangular, when=_is_by_columns)
