"""Sylvester's equation, and Lyapunov's in continuous and discrete time."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch.autograd import Call
from .._dispatch.checks import check_alike, check_broadcast, check_square
from .._dispatch.failure import INFO_OUTSIDE_DOMAIN, QUIET, QUIET_EX, Fallible, Policy
from .._dispatch.kernel import Kernel, Spec, Tensors
from .._dispatch.operator import Run, fallible_operator
from .._dispatch.results import Out, Outs, deliver, deliver_as, result_type
from .._dispatch.shapes import broadcast_shapes, per_matrix
from .._fallbacks.grading import can_widen
from .._fallbacks.handover import nan_of
from .._fallbacks.precision import widened
from .._formulas.algebra import H, mm, total
from .._formulas.schur import Form, form_of, in_basis
from .._formulas.singular_equations import (
    flags_of,
    long_residual,
    refusing_singular,
    residual,
    solve_triangular,
)

_WHOLE = Kernel("sylvester")  # It needs more memory than a GPU has at the largest sizes.
_MOST_REFINEMENTS, _RESIDUAL_ULPS, _WORST_STEP = 8, 64, 2**-10  # as in that kernel


def _refined(A: Tensor, B: Tensor, C: Tensor, discrete: bool, solve: Callable[[Tensor], Tensors]) -> Tensors:
    """The steps of that kernel."""
    X, info = solve(C)
    if X.numel() == 0:
        return X, info
    is_open, last = torch.ones((), dtype=torch.bool, device=X.device), math.inf
    doubt = X.real.new_zeros(())
    for _ in range(_MOST_REFINEMENTS):
        a, b, x = A.abs(), B.abs(), X.abs()
        terms = x + mm(a, x, b) if discrete else mm(a, x) + mm(x, b)
        rows, columns = terms.amax(-1, keepdim=True), terms.amax(-2, keepdim=True)
        rounding = (
            rows * (_RESIDUAL_ULPS * torch.finfo(X.dtype).eps) * (columns / rows.amax(-2, keepdim=True))
        )
        is_inexact = (residual(A, B, C, X, discrete).abs() > rounding).any((-2, -1))
        doubt, is_open = torch.where(is_open & ~is_inexact, 0, doubt), is_open & is_inexact
        if X.is_cpu and not is_open.any():
            break
        step, _ = solve(long_residual(A, B, C, X, discrete))
        size = step.abs().amax((-2, -1))
        doubt = torch.where(is_open, size, doubt)
        is_open, last = is_open & (size < last), size / 2
        X = torch.where(per_matrix(is_open, 2), X + step, X)
    limits = torch.finfo(X.dtype)
    lost = doubt > (X.abs().amax((-2, -1)) * _WORST_STEP).clamp(min=limits.tiny / limits.eps)
    code = lost.int() * INFO_OUTSIDE_DOMAIN
    return X.masked_fill(per_matrix(lost, 2), nan_of(X)), code if info is None else torch.maximum(info, code)


class _Sylvester(Fallible):
    """X with A X + X B = C or, if `discrete`, X - A X B = C, given the Schur forms of A and B.

    The forms only say how to solve. The derivative is another such equation, in which they stay constants,
    so derivatives of every order are exact, at defective matrices too.
    """

    schema = (
        "_linalg_sylvester(Tensor A, Tensor B, Tensor C, Tensor Ta, Tensor Va, Tensor Wa, Tensor Tb,"
        " Tensor Vb, Tensor Wb, bool discrete, bool lower_a, bool lower_b, str caller, int mode)"
        " -> (Tensor, Tensor)"
    )
    ranks = saved_ranks = (2,) * 9
    output_ranks = (2,)
    raises_on_non_finite = False

    def specs(self, A: Tensor, B: Tensor, C: Tensor, *_: Any) -> list[Spec]:
        return [(C.shape[-2:], C.dtype), ((), torch.int32)]

    def planned(self, flags: int, args: tuple[Any, ...]) -> Tensors:
        (A, B, C), a, b, options = args[:3], Form(*args[3:6]), Form(*args[6:9]), args[9:]

        def solve(C: Tensor) -> Tensors:
            return in_basis(a, C, b, lambda C: solve_triangular(a.T, b.T, C, options, flags))

        C = C.expand(*self.batch_shape(args), *C.shape[-2:])
        return _WHOLE(flags | flags_of(options), C, A, B, *a, *b) or _refined(A, B, C, options[0], solve)

    def checked(self, outputs: Tensors, args: tuple[Any, ...], may_wait: bool) -> Tensors:
        forms = Form(*args[3:6]), Form(*args[6:9])
        mended = functools.partial(self._in_double, args[:3], args[9])
        return refusing_singular(outputs, args[0], args[1], *forms, args[9:], may_wait, mended)

    def _in_double(self, operands: Tensors, discrete: bool, X: Tensor, info: Any, suspect: Tensor) -> Tensors:
        """Solves the nearly singular equations again: a small residual leaves those few digits."""
        if X.dtype.to_real() != torch.float32 or not can_widen(X):
            return X, info
        chosen = suspect.expand(X.shape[:-2]) & ~X.isnan().flatten(-2).any(-1)
        A, B, C = (widened(x.expand(*chosen.shape, -1, -1)[chosen]) for x in operands)
        a, b = (form_of(lambda op, *args: op.compute(*args), x, beside_identity=discrete) for x in (A, B))
        better, codes = self.compute(A, B, C, *a, *b, discrete, False, False, *QUIET_EX)
        info = torch.zeros_like(chosen, dtype=torch.int32) if info is None else info
        return X.masked_scatter(per_matrix(chosen, 2), better.to(X.dtype)), info.masked_scatter(chosen, codes)

    def cause(self, code: int) -> str:
        if code == INFO_OUTSIDE_DOMAIN:
            return (
                "the equation is singular (two eigenvalues have the sum 0 or, in discrete time, "
                "the product 1), or too nearly so for this dtype"
            )
        return super().cause(code)

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return *operands[:2], outputs[0], *operands[3:]

    def jvp(self, call: Call, dA: Tensor | None, dB: Tensor | None, dC: Tensor | None, *_: None) -> Tensors:
        (A, B, X, *forms), options = call.saved, call.options[:-2]
        moved = total(mm(dA, X, B), mm(A, X, dB)) if options[0] else total(mm(dA, -X), mm(-X, dB))
        return self(A, B, total(dC, moved), *forms, *options, *QUIET)[:1]

    def vjp(self, call: Call, gX: Tensor) -> Tensors:
        # gC solves the equation of A^H and B^H with gX on the right.
        (A, B, X, *forms), (discrete, lower_a, lower_b, *_) = call.saved, call.options
        a, b = Form(*forms[:3]).adjoint(), Form(*forms[3:]).adjoint()
        gC, _ = self(H(A), H(B), gX, *a, *b, discrete, not lower_a, not lower_b, *QUIET)
        gA = gB = None
        if call.needed[0]:
            gA = mm(gC, H(B), H(X)) if discrete else -mm(gC, H(X))
        if call.needed[1]:
            gB = mm(H(X), H(A), gC) if discrete else -mm(H(X), gC)
        return gA, gB, gC


SYLVESTER = _Sylvester()


def _solve(
    run: Run, op: str, policy: Policy, A: Tensor, B: Tensor | None, Q: Tensor, discrete: bool
) -> Tensors:
    """B is None in Lyapunov's equations, where A^H takes its place."""
    check_square(op, A)
    batches = {"A": A.shape[:-2]}
    if B is not None:
        check_alike(op, "A", A, "B", B)
        check_square(op, B, "B")
        batches["B"] = B.shape[:-2]
    check_alike(op, "A", A, "Q", Q)
    m, n = A.shape[-1], (A if B is None else B).shape[-1]
    if Q.ndim < 2 or Q.shape[-2:] != (m, n):
        raise RuntimeError(f"{op}: Q must be a batch of {m}x{n} matrices, but got shape {tuple(Q.shape)}")
    batch = check_broadcast(op, "batch shapes", **batches, Q=Q.shape[:-2])

    a = form_of(run, A, beside_identity=discrete)
    b = a.adjoint() if B is None else form_of(run, B)
    how = (*a, *b, discrete, False, B is None, *policy)
    B = H(A) if B is None else B
    # `info` describes A and B alone. Where Q's batch is the larger, or is empty, they are checked apart.
    own_info = None
    if batch != broadcast_shapes(*batches.values()):
        own_info = run(SYLVESTER, A.detach(), B.detach(), A.new_zeros(m, n), *how)[1]
    X, info = run(SYLVESTER, A, B, Q, *how)
    return X, info if own_info is None else own_info


_sylvester, _sylvester_ex = fallible_operator(
    "linalg_solve_sylvester(Tensor A, Tensor B, Tensor Q) -> Tensor result",
    lambda run, op, policy, A, B, Q: _solve(run, op, policy, A, B, Q, False),
    ("A", "B", "Q"),
)
_continuous, _continuous_ex = fallible_operator(
    "linalg_solve_continuous_lyapunov(Tensor A, Tensor Q) -> Tensor result",
    lambda run, op, policy, A, Q: _solve(run, op, policy, A, None, Q, False),
    ("A", "Q"),
)
_discrete, _discrete_ex = fallible_operator(
    "linalg_solve_discrete_lyapunov(Tensor A, Tensor Q) -> Tensor result",
    lambda run, op, policy, A, Q: _solve(run, op, policy, A, None, Q, True),
    ("A", "Q"),
)


@result_type()
class ResultEx(NamedTuple):
    result: Tensor
    info: Tensor


def solve_sylvester(A: Tensor, B: Tensor, Q: Tensor, *, out: Out = None) -> Tensor:
    """X with A X + X B = Q, for m x m matrices A and n x n matrices B. The batches broadcast.

    If A and -B share an eigenvalue, to rounding, it raises `LinAlgError`. A non-finite matrix gives NaN.
    """
    return deliver("linalg.solve_sylvester", _sylvester(A, B, Q), out)


def solve_sylvester_ex(
    A: Tensor, B: Tensor, Q: Tensor, *, check_errors: bool = False, out: Outs = None
) -> ResultEx:
    """`solve_sylvester` that returns `(result, info)` instead of raising. `info` describes A and B."""
    return deliver_as(ResultEx, "linalg.solve_sylvester_ex", _sylvester_ex(A, B, Q, check_errors), out)


def solve_continuous_lyapunov(A: Tensor, Q: Tensor, *, out: Out = None) -> Tensor:
    """X with A X + X A^H = Q. The batches broadcast, and all of Q is read.

    If A and -A^H share an eigenvalue, to rounding, it raises `LinAlgError`. A non-finite matrix gives NaN.
    """
    return deliver("linalg.solve_continuous_lyapunov", _continuous(A, Q), out)


def solve_continuous_lyapunov_ex(
    A: Tensor, Q: Tensor, *, check_errors: bool = False, out: Outs = None
) -> ResultEx:
    """`solve_continuous_lyapunov` that returns `(result, info)` instead of raising."""
    results = _continuous_ex(A, Q, check_errors)
    return deliver_as(ResultEx, "linalg.solve_continuous_lyapunov_ex", results, out)


def solve_discrete_lyapunov(A: Tensor, Q: Tensor, *, out: Out = None) -> Tensor:
    """X with A X A^H - X + Q = 0. The batches broadcast, and all of Q is read.

    If an eigenvalue of A times one of A^H is 1, to rounding, it raises `LinAlgError`. A non-finite matrix
    gives NaN.
    """
    return deliver("linalg.solve_discrete_lyapunov", _discrete(A, Q), out)


def solve_discrete_lyapunov_ex(
    A: Tensor, Q: Tensor, *, check_errors: bool = False, out: Outs = None
) -> ResultEx:
    """`solve_discrete_lyapunov` that returns `(result, info)` instead of raising."""
    return deliver_as(ResultEx, "linalg.solve_discrete_lyapunov_ex", _discrete_ex(A, Q, check_errors), out)
