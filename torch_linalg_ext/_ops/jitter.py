"""The Cholesky factorization of matrices that rounding may have left indefinite."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch.autograd import Call
from .._dispatch.checks import check_square
from .._dispatch.failure import QUIET, Fallible, Policy
from .._dispatch.inspection import is_free_to_read
from .._dispatch.kernel import Kernel, Spec, Tensors
from .._dispatch.operator import Run, fallible_operator, unviewed
from .._dispatch.results import Outs, deliver_as, result_type
from .._dispatch.shapes import per_matrix
from .._fallbacks.handover import by_aten, lower_hermitian
from .._fallbacks.jitter import MOST_RUNGS, climb
from .._formulas.algebra import diagonal, eye, total
from .cholesky import CHOLESKY

_KERNEL = Kernel("cholesky_with_jitter")


def _trace(A: Tensor) -> Tensor:
    return diagonal(A).real.sum(-1)


def _slope(A: Tensor, jitter: Tensor) -> Tensor | None:
    """The jitter over A's trace, which is constant on a rung; None if no matrix needed any."""
    if is_free_to_read(jitter) and not jitter.any():
        return None
    return torch.where(jitter == 0, 0, jitter.detach() / _trace(A.detach()))


def _times_identity(x: Tensor, like: Tensor) -> Tensor:
    return per_matrix(x, 2) * eye(like, like.shape[-1])


class _CholeskyWithJitter(Fallible):
    """L is the factor of A + jitter I, and the jitter is proportional to A's trace."""

    schema = (
        "_linalg_cholesky_with_jitter(Tensor A, float first, float growth, int rungs, str caller, int mode)"
        " -> (Tensor, Tensor, Tensor)"
    )
    ranks = (2,)
    output_ranks = (2, 0)
    saved_ranks = (2, 2, 0)

    def specs(self, A: Tensor, *_: Any) -> list[Spec]:
        return _KERNEL.specs(0, A)

    def planned(self, flags: int, args: tuple[Any, ...]) -> Tensors:
        A, *ladder = args
        outputs = _KERNEL(flags, A, *(A.new_full((), x, dtype=A.dtype.to_real()) for x in ladder))
        return outputs or by_aten(lambda A: climb(A, *ladder), A, lower_hermitian)

    def cause(self, code: int) -> str:
        return (
            "the input is not positive-definite even with the largest jitter "
            f"(its leading minor of order {code} is not)"
        )

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return *operands, *outputs[:2]

    def jvp(self, call: Call, dA: Tensor) -> Tensors:
        A, L, jitter = call.saved
        slope = _slope(A, jitter)
        d_jitter = _trace(dA) * (0 if slope is None else slope)
        return *CHOLESKY.jvp(call._replace(saved=(L,)), dA + _times_identity(d_jitter, A)), d_jitter

    def vjp(self, call: Call, gL: Tensor | None, g_jitter: Tensor | None) -> Tensors:
        A, L, jitter = call.saved
        of_factor = call._replace(saved=(L,), options=QUIET)
        gA = None if gL is None else CHOLESKY.pull_back(of_factor, (gL, None))[0]
        if (slope := _slope(A, jitter)) is None:
            return (torch.zeros_like(A) if gA is None else gA,)
        g_trace = slope * total(g_jitter, None if gA is None else _trace(gA))
        return (total(gA, _times_identity(g_trace, A)),)


_CHOLESKY_WITH_JITTER = _CholeskyWithJitter()


def _count_rungs(op: str, smallest: float, largest: float, growth: float) -> int:
    if not 0 < smallest <= largest < math.inf:
        raise RuntimeError(
            f"{op}: the jitter's bounds must satisfy 0 < smallest <= largest < inf, "
            f"but got smallest={smallest} and largest={largest}"
        )
    if not 1 < growth < math.inf:
        raise RuntimeError(f"{op}: growth must be finite and greater than 1, but got {growth}")
    rungs = int((math.log(largest) - math.log(smallest)) / math.log(growth) + 1e-9) + 1
    if rungs > MOST_RUNGS:
        raise RuntimeError(
            f"{op}: the ladder may have {MOST_RUNGS} rungs, but growth={growth} gives it {rungs}"
        )
    return rungs


def _factor(
    run: Run,
    op: str,
    policy: Policy,
    A: Tensor,
    upper: bool,
    smallest: float | None,
    largest: float,
    growth: float,
) -> Tensors:
    check_square(op, A)
    if smallest is None:
        smallest = min(1e-6 if A.dtype.to_real() == torch.float32 else 1e-14, largest)
    ladder = float(smallest), float(growth), _count_rungs(op, smallest, largest, growth)
    L, jitter, info = run(_CHOLESKY_WITH_JITTER, A.mT if upper else A, *ladder, *policy)
    return unviewed(L.mT) if upper else L, jitter, info


_plain, _ex = fallible_operator(
    "linalg_cholesky_with_jitter(Tensor A, *, bool upper=False, float? smallest=None, float largest=0.01,"
    " float growth=10.0) -> (Tensor L, Tensor jitter)",
    _factor,
)


@result_type()
class CholeskyWithJitter(NamedTuple):
    L: Tensor
    jitter: Tensor


@result_type()
class CholeskyWithJitterEx(NamedTuple):
    L: Tensor
    jitter: Tensor
    info: Tensor


def cholesky_with_jitter(
    A: Tensor,
    *,
    upper: bool = False,
    smallest: float | None = None,
    largest: float = 0.01,
    growth: float = 10.0,
    out: Outs = None,
) -> CholeskyWithJitter:
    """`(L, jitter)`, where L is the `cholesky` factor of A + jitter I and each matrix has its own jitter.

    That is zero if it can be. Otherwise it is the first rung that works of a ladder with the ratio `growth`,
    from about `smallest` times the least positive entry of A's diagonal up to `largest` times its mean.
    `smallest` defaults to 1e-6 in single precision and 1e-14 in double. A matrix for which none works,
    or which is not finite, raises `LinAlgError`.
    """
    results = _plain(A, upper, smallest, largest, growth)
    return deliver_as(CholeskyWithJitter, "linalg.cholesky_with_jitter", results, out)


def cholesky_with_jitter_ex(
    A: Tensor,
    *,
    upper: bool = False,
    smallest: float | None = None,
    largest: float = 0.01,
    growth: float = 10.0,
    check_errors: bool = False,
    out: Outs = None,
) -> CholeskyWithJitterEx:
    """`cholesky_with_jitter` that returns `(L, jitter, info)` instead of raising."""
    results = _ex(A, upper, smallest, largest, growth, check_errors)
    return deliver_as(CholeskyWithJitterEx, "linalg.cholesky_with_jitter_ex", results, out)
