"""Solving with an LU factorization."""

from typing import Any

import torch
from torch import Tensor

from .._dispatch import routes
from .._dispatch.autograd import Call
from .._dispatch.checks import check_alike, check_dense, check_same_device, check_square, check_system
from .._dispatch.failure import first_failure
from .._dispatch.inspection import is_free_to_read
from .._dispatch.kernel import Kernel, Tensors
from .._dispatch.operator import Run, in_float32, operator, torchs_if_finite, unviewed
from .._dispatch.primitive import UNLESS_FAILED, Primitive
from .._dispatch.results import Out, deliver
from .._dispatch.shapes import broadcast_shapes
from .._fallbacks.handover import by_aten, zero_on_diagonal
from .._fallbacks.precision import substituting
from .._formulas.algebra import H, conj, mm, total
from .._formulas.pivots import pivoted, unpivoted
from .lu import divide_by_lower
from .triangular import divide_left

_OP = "linalg.lu_solve"
_BACKWARD = Kernel("lu_solve_backward")


def _names_no_row(pivots: Tensor) -> Tensor:
    return (pivots < 1) | (pivots > pivots.shape[-1])


def _has_bad_pivot(pivots: Tensor) -> bool:
    if pivots.ndim == 1 and is_free_to_read(pivots):  # Python is quicker on one list
        rows = pivots.tolist()
        return bool(rows) and not 1 <= min(rows) <= max(rows) <= len(rows)
    return bool(_names_no_row(pivots).any())


class _LuSolve(Primitive):
    """X = U^-1 L^-1 P^T B, or with `adjoint` X = P L^-H U^-H B. The derivatives chain those of the two
    triangular solves."""

    schema = "_linalg_lu_solve(Tensor LU, Tensor pivots, Tensor B, bool adjoint) -> Tensor"
    kernel = Kernel("lu_solve")

    def compute(self, LU: Tensor, pivots: Tensor, *args: Any) -> Tensors:
        if pivots.is_cpu and _has_bad_pivot(pivots):  # a GPU would have to wait, and gives NaN
            prefix, index = first_failure(_OP, _names_no_row(pivots).any(-1))
            raise RuntimeError(
                f"{prefix} pivots must lie between 1 and {LU.shape[-1]}, as those of lu_factor do, "
                f"but got {pivots[index].tolist()}"
            )
        return super().compute(LU, pivots, *args)

    def replay_conditions(self, args: tuple[Any, ...]) -> int:
        return UNLESS_FAILED  # as the kernel does for such pivots

    def by_aten(self, LU: Tensor, pivots: Tensor, B: Tensor, adjoint: bool) -> Tensors:
        n, batch = LU.shape[-1], self.batch_shape((LU, pivots, B))
        own = broadcast_shapes(LU.shape[:-2], pivots.shape[:-1])

        def solve(LU: Tensor) -> Tensors:
            failed, rows = zero_on_diagonal(LU), pivots
            if not pivots.is_cpu:  # else `compute` has checked them
                failed, rows = failed | _names_no_row(pivots).any(-1), pivots.clamp(1, max(n, 1))
            if batch:
                LU, rows, failed = LU.expand(*own, n, n), rows.expand(*own, n), failed.expand(batch)
            return substituting(torch.linalg.lu_solve, LU, rows, B, adjoint=adjoint), failed

        return by_aten(solve, LU)[:1]

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return *operands[:2], outputs[0]

    def jvp(self, call: Call, dLU: Tensor | None, _: None, dB: Tensor | None) -> Tensors:
        (LU, pivots, X), (adjoint,) = call.saved, call.options
        if dLU is None:
            return self(LU, pivots, dB, adjoint)
        dL, dU = dLU.tril(-1), dLU.triu()
        if adjoint:
            W = pivoted(X, pivots)
            dV = divide_left(H(LU), total(dB, -mm(H(dU), W + mm(H(LU.tril(-1)), W))), upper=False)
            return (unpivoted(divide_by_lower(LU, dV - mm(H(dL), W), True), pivots),)
        dV = divide_by_lower(
            LU, total(None if dB is None else pivoted(dB, pivots), -mm(dL, mm(LU.triu(), X)))
        )
        return (divide_left(LU, dV - mm(dU, X), upper=True),)

    def fused_vjp(self, call: Call, gX: Tensor) -> Tensors | None:
        LU, pivots, X = call.saved
        is_own = call.needed[0] and not call.options[0] and LU.shape[:-2] == X.shape[:-2]
        gradients = _BACKWARD(0, LU, pivots, gX, X) if is_own else None
        return gradients and (gradients[0], None, gradients[1])

    def vjp(self, call: Call, gX: Tensor) -> Tensors:
        (LU, pivots, X), (adjoint,) = call.saved, call.options
        if not call.needed[0]:
            return None, None, self(LU, pivots, gX, not adjoint)[0]
        if adjoint:
            W, Y = pivoted(X, pivots), divide_by_lower(LU, pivoted(gX, pivots))
            gB = divide_left(LU, Y, upper=True)
            gL, gU = mm(W, H(Y)), mm(W + mm(H(LU.tril(-1)), W), H(gB))
        else:
            Z = divide_left(H(LU), gX, upper=False)
            Y = divide_by_lower(LU, Z, True)
            gL, gU, gB = mm(Y, H(mm(LU.triu(), X))), mm(Z, H(X)), unpivoted(Y, pivots)
        return -(gL.tril(-1) + gU.triu()), None, gB


LU_SOLVE = _LuSolve()


def _substitute(run: Run, LU: Tensor, B: Tensor, pivots: Tensor, left: bool, adjoint: bool) -> Any:
    check_square(_OP, LU, "LU")
    check_alike(_OP, "LU", LU, "B", B)
    check_dense(_OP, "pivots", pivots)
    check_same_device(_OP, "LU", LU, "pivots", pivots)
    if pivots.dtype != torch.int32 or pivots.shape != LU.shape[:-1]:
        raise RuntimeError(
            f"{_OP}: pivots must be torch.int32 of shape {tuple(LU.shape[:-1])}, as those of lu_factor are, "
            f"but got {pivots.dtype} of shape {tuple(pivots.shape)}"
        )
    check_system(_OP, LU, B, left, "LU")
    if left:
        return run(LU_SOLVE, LU, pivots, B, adjoint)[0]
    # X A = B is A^T X^T = B^T, and conj(LU) holds the factors of conj(A).
    return unviewed(run(LU_SOLVE, conj(LU), pivots, B.mT, not adjoint)[0].mT)


@operator(
    "linalg_lu_solve(Tensor LU, Tensor pivots, Tensor B, *, bool left=True, bool adjoint=False) -> Tensor", ()
)
def _lu_solve(run: Run, LU: Tensor, pivots: Tensor, B: Tensor, left: bool, adjoint: bool) -> Any:
    return in_float32(_OP, lambda LU, B: _substitute(run, LU, B, pivots, left, adjoint), LU=LU, B=B)


def lu_solve(
    LU: Tensor, pivots: Tensor, B: Tensor, *, left: bool = True, adjoint: bool = False, out: Out = None
) -> Tensor:
    """X with A X = B, or with X A = B if `left` is false, given `lu_factor(A)`. With `adjoint`, A^H stands
    for A. Singular or non-finite factors give NaN."""
    return deliver(_OP, _lu_solve(LU, pivots, B, left, adjoint), out)


torchs_if_finite(_lu_solve)
routes.column_major(_lu_solve, when=lambda LU, pivots, B, left, _: left)
