"""The LU factorization with partial pivoting, packed and unpacked."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch import routes
from .._dispatch.autograd import Call
from .._dispatch.checks import check_matrix
from .._dispatch.failure import INFO_NON_FINITE, MASKED, QUIET, Fallible, Policy
from .._dispatch.kernel import Kernel, Spec, Tensors
from .._dispatch.operator import Run, fallible_operator, operator, torchs_if_finite
from .._dispatch.primitive import Primitive
from .._dispatch.results import Outs, deliver_as, result_type
from .._dispatch.shapes import per_matrix
from .._fallbacks.handover import has_any, large_lu_factor, nan_of
from .._formulas.algebra import H, eye, mm, total
from .._formulas.pivots import pivoted, unpivoted
from .triangular import SOLVE_TRIANGULAR, divide_right

_BACKWARD = Kernel("lu_factor_backward")


def _split(A: Tensor) -> Tensors:
    """The leading square, the rows below it and the columns beside it. One or both of those are None."""
    m, n = A.shape[-2:]
    if m > n:
        return A.narrow(-2, 0, n), A.narrow(-2, n, m - n), None
    return (A.narrow(-1, 0, m), None, A.narrow(-1, m, n - m)) if m < n else (A, None, None)


def _join(square: Tensor, below: Tensor | None, beside: Tensor | None) -> Tensor:
    if below is not None:
        return torch.cat([square, below], -2)
    return square if beside is None else torch.cat([square, beside], -1)


def divide_by_lower(LU: Tensor, B: Tensor, adjoint: bool = False) -> Any:
    """L^-1 B or L^-H B, for the unit lower triangle L of a square LU."""
    return SOLVE_TRIANGULAR(H(LU) if adjoint else LU, B, adjoint, True)[0]


class _LuFactor(Fallible):
    """For the leading square, F = L^-1 P^T dA U^-1 is L^-1 dL below its diagonal and dU U^-1 elsewhere (de
    Hoog, Anderssen and Lukas, "Differentiation of matrix functionals using triangular factorization", 2011).
    The rest of L or U follows from its own block of P^T A = L U.

    If `lenient`, a singular matrix keeps its factors.
    """

    schema = "_linalg_lu_factor(Tensor A, bool lenient, str caller, int mode) -> (Tensor, Tensor, Tensor)"
    kernel = Kernel("lu_factor")
    raises_on_non_finite = False
    saved_ranks = (2, 1)
    only_launches = True

    def specs(self, *args: Any) -> list[Spec]:
        return super().specs(*args)[:3]

    def planned(self, flags: int, args: tuple[Any, ...]) -> Tensors:
        return super().planned(flags, args)[:3]  # a lenient kernel's third output is the whole of `info`

    def by_aten(self, A: Tensor, lenient: bool) -> Tensors:
        LU, pivots, info = large_lu_factor(A)
        if has_any(info) and (failed := info == INFO_NON_FINITE if lenient else info != 0).any():
            LU.masked_fill_(per_matrix(failed, 2), nan_of(LU))
        return LU, pivots, info

    def cause(self, code: int) -> str:
        return f"the input matrix is singular (pivot {code} is zero)"

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return outputs[:2]

    def jvp(self, call: Call, dA: Tensor) -> Tensors:
        LU, pivots = call.saved
        square, below, beside = _split(LU)
        moved, moved_below, moved_beside = _split(pivoted(dA, pivots))
        F = divide_right(divide_by_lower(square, moved), square, upper=True)
        lower, upper = F.tril(-1), F.triu()
        return (
            _join(
                lower + mm(square.tril(-1), lower) + mm(upper, square.triu()),
                None if below is None else divide_right(moved_below, square, upper=True) - mm(below, upper),
                None if beside is None else divide_by_lower(square, moved_beside) - mm(lower, beside),
            ),
        )

    def vjp(self, call: Call, gLU: Tensor, _: None) -> Tensors:
        LU, pivots = call.saved
        square, below, beside = _split(LU)
        g, g_below, g_beside = _split(gLU)
        # The adjoint is L^-H (tril(L^H gL, -1) + triu(gU U^H)) U^-H. With triu(X) = X - tril(X, -1), gU is
        # spared the trip through U^H and back, whose derivative cancels where U's rows differ in scale.
        gU = g.triu()
        gF = (g + mm(H(square.tril(-1)), g.tril(-1)) - mm(gU, H(square.triu()))).tril(-1)
        if below is not None:
            gF, g_below = gF - mm(H(below), g_below).triu(), divide_right(g_below, H(square), upper=False)
        if beside is not None:
            gF, g_beside = gF - mm(g_beside, H(beside)).tril(-1), divide_by_lower(square, g_beside, True)
        g = divide_by_lower(square, divide_right(gF, H(square), upper=False) + gU, True)
        return (unpivoted(_join(g, g_below, g_beside), pivots),)

    def fused_vjp(self, call: Call, gLU: Tensor, _: None) -> Tensors | None:
        return _BACKWARD(0, *call.saved, gLU)


class _Unpack(Primitive):
    schema = "_linalg_lu_unpack(Tensor LU, Tensor pivots) -> (Tensor, Tensor, Tensor)"
    kernel = Kernel("lu_unpack")
    spares_unused = False
    only_launches = True

    def planned(self, flags: int, args: tuple[Any, ...]) -> Tensors:
        # A fused program has no fallback for a kernel, and P may be far larger than a skinny matrix.
        return self.by_aten(*args) if args[0].shape[-2] > 32 else super().planned(flags, args)

    def by_aten(self, LU: Tensor, pivots: Tensor) -> Tensors:
        (L, U), P = _triangles(LU), unpivoted(eye(LU, LU.shape[-2]), pivots)
        return P, L + torch.eye(*L.shape[-2:], dtype=LU.dtype, device=LU.device), U

    def inert(self, *_: Any) -> Sequence[int]:
        return (0,)

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands[:1]  # for its shape

    def jvp(self, call: Call, dLU: Tensor, _: None) -> Tensors:
        return None, *_triangles(dLU)

    def vjp(self, call: Call, _: None, gL: Tensor | None, gU: Tensor | None) -> Tensors:
        m, n = call.saved[0].shape[-2:]
        lower, upper = None if gL is None else gL.tril(-1), None if gU is None else gU.triu()
        if lower is not None and n > m:
            lower = torch.nn.functional.pad(lower, (0, n - m))
        if upper is not None and m > n:
            upper = torch.nn.functional.pad(upper, (0, 0, 0, m - n))
        return (total(lower, upper),)


def _triangles(LU: Tensor) -> Tensors:
    """L without its diagonal, and U."""
    k = torch.sym_min(*LU.shape[-2:])
    return LU.narrow(-1, 0, k).tril(-1), LU.narrow(-2, 0, k).triu()


LU_FACTOR, _UNPACK = _LuFactor(), _Unpack()


def _factor(run: Run, op: str, policy: Policy, A: Tensor, pivot: bool) -> Tensors:
    check_matrix(op, A)
    if pivot:
        return run(LU_FACTOR, A, policy[1] == MASKED, *policy)
    return tuple(torch.linalg.lu_factor_ex(A, pivot=False, check_errors=bool(policy[0])))


_lu_factor, _lu_factor_ex = fallible_operator(
    "linalg_lu_factor(Tensor A, *, bool pivot=True) -> (Tensor LU, Tensor pivots)", _factor
)


@operator("linalg_lu(Tensor A, *, bool pivot=True) -> (Tensor P, Tensor L, Tensor U)")
def _lu(run: Run, A: Tensor, pivot: bool) -> Tensors:
    check_matrix("linalg.lu", A)
    if not pivot:
        return tuple(torch.linalg.lu(A, pivot=False))
    LU, pivots, _ = run(LU_FACTOR, A, True, *QUIET)
    return run(_UNPACK, LU, pivots)


@result_type("linalg_lu_factor")
class LuFactor(NamedTuple):
    LU: Tensor
    pivots: Tensor


@result_type("linalg_lu_factor_ex")
class LuFactorEx(NamedTuple):
    LU: Tensor
    pivots: Tensor
    info: Tensor


@result_type("linalg_lu")
class Lu(NamedTuple):
    P: Tensor
    L: Tensor
    U: Tensor


def lu_factor(A: Tensor, *, pivot: bool = True, out: Outs = None) -> LuFactor:
    """`(LU, pivots)`: the factors of `lu` in one matrix, and the row exchanges counted from 1, as in torch.

    A zero pivot raises `LinAlgError`; a non-finite matrix gives NaN.
    """
    return deliver_as(LuFactor, "linalg.lu_factor", _lu_factor(A, pivot), out)


def lu_factor_ex(
    A: Tensor, *, pivot: bool = True, check_errors: bool = False, out: Outs = None
) -> LuFactorEx:
    """`lu_factor` that also returns `info`, instead of raising. A singular matrix keeps its factors."""
    return deliver_as(LuFactorEx, "linalg.lu_factor_ex", _lu_factor_ex(A, pivot, check_errors), out)


def lu(A: Tensor, *, pivot: bool = True, out: Outs = None) -> Lu:
    """`(P, L, U)` with A = P L U, for any shape and rank. A non-finite matrix gives NaN in L and U."""
    return deliver_as(Lu, "linalg.lu", _lu(A, pivot), out)


torchs_if_finite(_lu_factor, _lu)
routes.column_major(_lu_factor, _lu_factor_ex)
