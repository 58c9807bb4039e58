"""The ops that solve the algebraic Riccati equations. They stand here because their solver is fused."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._dispatch.autograd import Call
from .._dispatch.checks import check_alike, check_broadcast, check_matrix, check_square
from .._dispatch.failure import INFO_OUTSIDE_DOMAIN, QUIET, Fallible, Policy
from .._dispatch.inspection import is_plain
from .._dispatch.kernel import Spec, Tensors
from .._dispatch.operator import Run, dispatched, fallible_operator
from .._dispatch.results import Out, Outs, deliver, deliver_as
from .._dispatch.shapes import per_matrix
from .._fallbacks.handover import nan_of
from .._formulas.algebra import H, hermitian_part, mm, total
from .._formulas.schur import form_of
from .._fuse.capture.recorder import record
from .._fuse.function import fuse
from .._fuse.graph import Slot
from .._ops.sylvester import SYLVESTER, ResultEx
from .riccati import closed_loop, stabilizing_solution

# Below this batch, and above this size, fusing the solver does not repay its compilation.
_LEAST_FUSED_BATCH, _MOST_FUSED_SIZE = 512, 12


def _lyapunov(A: Tensor, C: Tensor, discrete: bool) -> Tensor:
    """Y with Y - A Y A^H = C, or with -A Y - Y A^H = C."""
    form = form_of(dispatched, A, beside_identity=discrete)
    Y, _ = SYLVESTER(A, H(A), C if discrete else -C, *form, *form.adjoint(), discrete, False, True, *QUIET)
    return hermitian_part(Y)


class _Riccati(Fallible):
    """With the closed loop F = A - B K, dX solves Lyapunov's equation of F^H whose right-hand side is the
    Hermitian part of dQ + K^H dR K + 2 P^H (dA - dB K). P is X F in discrete time, and else X."""

    schema = (
        "_linalg_riccati(Tensor A, Tensor B, Tensor Q, Tensor R, bool discrete, str caller, int mode)"
        " -> (Tensor, Tensor)"
    )
    ranks = saved_ranks = (2,) * 4
    output_ranks = (2,)
    raises_on_non_finite = False

    def specs(self, A: Tensor, *_: Any) -> list[Spec]:
        return [(A.shape[-2:], A.dtype), ((), torch.int32)]

    def planned(self, flags: int, args: tuple[Any, ...]) -> Tensors:
        batch, solve = self.batch_shape(args), functools.partial(stabilizing_solution, discrete=args[4])
        operands = [M.expand(*batch, *M.shape[-2:]) for M in args[:4]]
        A, B = operands[:2]
        if A.numel() == 0:
            return A.new_empty(A.shape), A.new_zeros(batch, dtype=torch.int32)
        if not is_plain(A):  # a fused function is being compiled, which needs the loops as ops
            return tuple(record(lambda given: solve(*given), list(map(Slot.of, operands))).run(operands))
        if batch.numel() < _LEAST_FUSED_BATCH or not 0 < B.shape[-1] or max(B.shape[-2:]) > _MOST_FUSED_SIZE:
            return solve(*(M.detach() for M in operands))
        X, info = fuse(solve)(*(M.detach().flatten(0, -3) for M in operands))
        return X.view(A.shape).detach(), info.view(batch).detach()

    def checked(self, outputs: Tensors, args: tuple[Any, ...], may_wait: bool) -> Tensors:
        from .._optimize.riccati import in_own_basis

        X, info = outputs
        failed = info == INFO_OUTSIDE_DOMAIN
        if not ((X.is_cpu or may_wait) and failed.any()):
            return outputs
        A, B, Q, R = (M.detach().expand(*info.shape, -1, -1)[failed] for M in args[:4])
        again = in_own_basis(A, B, Q, R, args[4])
        is_solved = again.isfinite().all((-2, -1))
        X = X.masked_scatter(per_matrix(failed, 2), again.masked_fill(per_matrix(~is_solved, 2), nan_of(X)))
        return X, info.masked_fill(failed.masked_scatter(failed, is_solved), 0)

    def cause(self, code: int) -> str:
        return "the equation has no stabilizing solution, or none that double precision can find"

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return *operands[:2], operands[3], outputs[0]

    def _linearized(self, call: Call) -> Tensors:
        (A, B, R, X), discrete = call.saved, call.options[0]
        F, K, _ = closed_loop(A, B, hermitian_part(R), X, discrete)
        return F, K, mm(X, F) if discrete else X

    def jvp(self, call: Call, dA: Any, dB: Any, dQ: Any, dR: Any) -> Tensors:
        F, K, P = self._linearized(call)
        moved = total(dQ, mm(H(K), dR, K), mm(2 * H(P), total(dA, mm(dB, -K))))
        return (_lyapunov(H(F), hermitian_part(moved), call.options[0]),)

    def vjp(self, call: Call, gX: Tensor) -> Tensors:
        F, K, P = self._linearized(call)
        gQ = _lyapunov(F, hermitian_part(gX), call.options[0])
        gA = 2 * mm(P, gQ)
        return gA, -mm(gA, H(K)) if call.needed[1] else None, gQ, mm(K, gQ, H(K)) if call.needed[3] else None


RICCATI = _Riccati()


def _solve(
    run: Run, op: str, policy: Policy, A: Tensor, B: Tensor, Q: Tensor, R: Tensor, discrete: bool
) -> Tensors:
    check_square(op, A, "a")
    for name, M in (("b", B), ("q", Q), ("r", R)):
        check_alike(op, "a", A, name, M)
        check_matrix(op, M, name)
    n, m = A.shape[-1], B.shape[-1]
    for name, M, shape in (("b", B, (n, m)), ("q", Q, (n, n)), ("r", R, (m, m))):
        if M.shape[-2:] != shape:
            raise RuntimeError(
                f"{op}: {name} must be a batch of {shape[0]}x{shape[1]} matrices, "
                f"but got shape {tuple(M.shape)}"
            )
    check_broadcast(op, "batch shapes", a=A.shape[:-2], b=B.shape[:-2], q=Q.shape[:-2], r=R.shape[:-2])
    return run(RICCATI, A, B, Q, R, discrete, *policy)


_discrete, _discrete_ex = fallible_operator(
    "linalg_solve_discrete_are(Tensor a, Tensor b, Tensor q, Tensor r) -> Tensor result",
    lambda run, op, policy, a, b, q, r: _solve(run, op, policy, a, b, q, r, True),
    ("a", "b", "q", "r"),
)
_continuous, _continuous_ex = fallible_operator(
    "linalg_solve_continuous_are(Tensor a, Tensor b, Tensor q, Tensor r) -> Tensor result",
    lambda run, op, policy, a, b, q, r: _solve(run, op, policy, a, b, q, r, False),
    ("a", "b", "q", "r"),
)


def solve_discrete_are(a: Tensor, b: Tensor, q: Tensor, r: Tensor, *, out: Out = None) -> Tensor:
    """The stabilizing X with A^H X A - X - A^H X B (R + B^H X B)^-1 B^H X A + Q = 0.

    The batches broadcast, the Hermitian parts of `q` and `r` are read, and `a` and `r` may be singular.
    If there is no such X it raises `LinAlgError`. A non-finite matrix gives NaN.
    """
    return deliver("linalg.solve_discrete_are", _discrete(a, b, q, r), out)


def solve_discrete_are_ex(
    a: Tensor, b: Tensor, q: Tensor, r: Tensor, *, check_errors: bool = False, out: Outs = None
) -> ResultEx:
    """`solve_discrete_are` that returns `(result, info)` instead of raising. `info` has the whole batch."""
    return deliver_as(ResultEx, "linalg.solve_discrete_are_ex", _discrete_ex(a, b, q, r, check_errors), out)


def solve_continuous_are(a: Tensor, b: Tensor, q: Tensor, r: Tensor, *, out: Out = None) -> Tensor:
    """The stabilizing X with A^H X + X A - X B R^-1 B^H X + Q = 0.

    The batches broadcast, and the Hermitian parts of `q` and `r` are read. If there is no such X, or if `r`
    is singular, it raises `LinAlgError`. A non-finite matrix gives NaN.
    """
    return deliver("linalg.solve_continuous_are", _continuous(a, b, q, r), out)


def solve_continuous_are_ex(
    a: Tensor, b: Tensor, q: Tensor, r: Tensor, *, check_errors: bool = False, out: Outs = None
) -> ResultEx:
    """`solve_continuous_are` that returns `(result, info)` instead of raising. `info` has the whole batch."""
    results = _continuous_ex(a, b, q, r, check_errors)
    return deliver_as(ResultEx, "linalg.solve_continuous_are_ex", results, out)
