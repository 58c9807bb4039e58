"""Least squares."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .._dispatch import routes
from .._dispatch.autograd import Call
from .._dispatch.checks import as_number, check_alike, check_broadcast, check_choice, check_matrix
from .._dispatch.failure import MASKED, QUIET, Fallible, Policy
from .._dispatch.inspection import is_free_to_read
from .._dispatch.kernel import Kernel, Tensors
from .._dispatch.operator import Run, fallible_operator, unviewed
from .._dispatch.replay import then
from .._dispatch.results import Outs, deliver_as, result_type
from .._dispatch.shapes import per_matrix
from .._fallbacks.handover import by_aten
from .._fallbacks.lstsq import large_lstsq, large_lstsq_in_any_units, of_residues
from .._formulas.algebra import MATMUL, H, conj, mm, total
from .pseudoinverse import exceeds_rounding, of_kept_part
from .svd import SVDVALS

_DRIVERS = (None, "gels", "gelsy", "gelsd", "gelss")
_PROJECTIONS = 3


class _Solved:
    """A solved system, in the terms of its derivatives."""

    def __init__(self, solve: Fallible, call: Call) -> None:
        self.A, self._B, *self._rcond, self.X, self._rank = call.saved
        self._solve = solve
        (self._by_rows,) = call.options[:1]
        if solve is LSTSQ_IN_ANY_UNITS and not self._by_rows:
            self._drop_residues()

    def _drop_residues(self) -> None:
        """A column that the solution has left out is zero in its derivatives too."""
        if self.X.numel() == 0 or (is_free_to_read(self.X) and self.X.all()):
            return
        dropped = of_residues(self.A.detach(), self._B.detach(), self.X.detach()).all(-1)
        self.A = self.A - torch.where(dropped.unsqueeze(-2), self.A.detach(), 0)
        self._rank = self._rank - dropped.sum(-1)

    def divide(self, Y: Tensor) -> Any:
        """A^+ Y."""
        return self._solve(self.A, Y, *self._rcond, self._by_rows, *QUIET)[0]

    def divide_by_adjoint(self, Y: Tensor) -> Any:
        """(A^H)^+ Y."""
        return self._solve(H(self.A), Y, *self._rcond, not self._by_rows, *QUIET)[0]

    # At full rank these two are zero, and their rounding errors would be magnified by the condition number.

    def residual(self) -> Tensor:
        return torch.where(per_matrix(self._rank < self.A.shape[-2], 2), self._B - mm(self.A, self.X), 0)

    def has_null_space(self) -> bool:
        """False only where that is free to know."""
        return not is_free_to_read(self._rank) or bool((self._rank < self.A.shape[-1]).any())

    def null_part(self, Y: Tensor) -> Tensor:
        """(I - A^+ A) Y. Where no cut-off bounds the condition number, one projection leaves an error that
        may be far larger than Y. It lies in the space that the next one removes."""
        for _ in range(1 if self._rcond else _PROJECTIONS):
            Y = Y - self.divide(mm(self.A, Y))
        return torch.where(per_matrix(self._rank < self.A.shape[-1], 2), Y, 0)


class _Lstsq(Fallible):
    """At constant rank, dX = A^+ (dB - dA X + (A^H)^+ dA^H (B - A X)) + (I - A^+ A) dA^H (A^H)^+ X (Golub and
    Pereyra, "The differentiation of pseudo-inverses...", 1973)."""

    schema = (
        "_linalg_lstsq(Tensor A, Tensor B, Tensor rcond, bool by_rows, str caller, int mode)"
        " -> (Tensor, Tensor, Tensor)"
    )
    kernel = Kernel("lstsq")
    raises_on_non_finite = False
    saved_ranks: ClassVar[tuple[int, ...]] = (2, 2, 0, 2, 0)
    large: Callable[..., Tensors] = staticmethod(large_lstsq)

    def by_aten(self, A: Tensor, *others: Any) -> Tensors:
        X, rank, info = by_aten(lambda A: self.large(A, *others), A)
        return X, rank.nan_to_num().int(), info  # a failed matrix has rank 0

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return *operands, *outputs[:2]

    def jvp(self, call: Call, dA: Tensor | None, dB: Tensor | None, *_: None) -> Tensors:
        system = _Solved(self, call)
        if dA is None:
            return (system.divide(total(dB)),)
        moved = system.divide_by_adjoint(mm(H(dA), system.residual())) - mm(dA, system.X)
        turned = system.null_part(mm(H(dA), system.divide_by_adjoint(system.X)))
        return (system.divide(total(dB, moved)) + turned,)

    def vjp(self, call: Call, gX: Tensor, _: None) -> Tensors:
        system = _Solved(self, call)
        gB = system.divide_by_adjoint(gX)
        if not call.needed[0]:
            return None, gB
        moved = mm(system.residual(), H(system.divide(gB))) - mm(gB, H(system.X))
        if not system.has_null_space():
            return moved, gB
        return moved + mm(system.divide_by_adjoint(system.X), H(system.null_part(gX))), gB


class _TruncatedLstsq(_Lstsq):
    """What is cut off is more than rounding, so it is the kept part of A that has a constant rank."""

    schema = _Lstsq.schema.replace("lstsq", "lstsq_truncated")

    def jvp(self, call: Call, dA: Tensor | None, *others: Any) -> Tensors:
        return super().jvp(
            call, dA if dA is None else of_kept_part(call.saved[0], dA, call.saved[-1]), *others
        )

    def vjp(self, call: Call, gX: Tensor, _: None) -> Tensors:
        gA, gB = super().vjp(call, gX, None)
        return gA if gA is None else of_kept_part(call.saved[0], gA, call.saved[-1]), gB


class _LstsqInAnyUnits(_Lstsq):
    """The default: a column is dependent if rounding the entries could make it so."""

    schema = (
        "_linalg_lstsq_in_any_units(Tensor A, Tensor B, bool by_rows, str caller, int mode)"
        " -> (Tensor, Tensor, Tensor)"
    )
    kernel = Kernel("lstsq_in_any_units")
    saved_ranks = (2, 2, 2, 0)
    large = staticmethod(large_lstsq_in_any_units)


class _RoutedLstsq(_LstsqInAnyUnits):
    """With torch's default cut-off, because a program may count on it to drop a column of noise."""

    schema = _LstsqInAnyUnits.schema.replace("in_any_units", "routed")
    kernel = Kernel("lstsq_in_any_units", "beside_largest")

    @staticmethod
    def large(A: Tensor, B: Tensor, by_rows: bool) -> Tensors:
        return large_lstsq(A, B, A.real.new_full((), _torchs_rcond(A)), by_rows)


def _torchs_rcond(A: Tensor) -> float:
    return max(A.shape[-2:], default=0) * torch.finfo(A.dtype).eps


class _LstsqOfFullRank(_LstsqInAnyUnits):
    """For routed calls of the driver "gels". A deficient matrix fails, so torch decides whether to raise."""

    schema = _LstsqInAnyUnits.schema.replace("in_any_units", "of_full_rank")

    def planned(self, flags: int, args: tuple[Any, ...]) -> Tensors:
        X, rank, info = super().planned(0, args)
        return X, rank, torch.maximum(info, (rank < min(args[0].shape[-2:])).int())


LSTSQ, LSTSQ_IN_ANY_UNITS, _OF_FULL_RANK = _Lstsq(), _LstsqInAnyUnits(), _LstsqOfFullRank()
_TRUNCATED = _TruncatedLstsq()
routes.substitute(LSTSQ_IN_ANY_UNITS, _RoutedLstsq())


def _holds_vectors(op: str, A: Tensor, B: Tensor) -> bool:
    """Checks B's shape, and tells vectors from matrices as `solve` does."""
    vectors = B.ndim == 1 or (B.ndim == A.ndim - 1 and B.shape == A.shape[:-1])
    if B.ndim == 0 or B.shape[-1 if vectors else -2] != A.shape[-2]:
        raise RuntimeError(
            f"{op}: incompatible shapes of A {tuple(A.shape)} and B {tuple(B.shape)} for the equation AX = B"
        )
    if not vectors:
        check_broadcast(op, "batch shapes", A=A.shape[:-2], B=B.shape[:-2])
    return vectors


def _divide(
    run: Run, policy: Policy, A: Tensor, B: Tensor, rcond: float | None, driver: str | None
) -> Tensors:
    if driver == "gels":  # which takes the rank to be full
        rcond = 0.0
    elif rcond is None:
        return run(LSTSQ_IN_ANY_UNITS, A, B, False, *policy)
    elif rcond < 0:  # as in LAPACK
        rcond = torch.finfo(A.dtype).eps / 2
    solve = _TRUNCATED if exceeds_rounding(A, rcond) else LSTSQ
    return run(solve, A, B, torch.full((), rcond, dtype=A.dtype.to_real(), device=A.device), False, *policy)


def _residuals(run: Run, policy: Policy, A: Tensor, B: Tensor, X: Tensor, info: Tensor) -> Tensor:
    """The squared norms of the columns of A X - B."""
    if policy[1] == MASKED:
        failed = per_matrix(info != 0, 2)
        A, B, X = (torch.where(failed, 0, x) for x in (A, B, X))
    difference = run(MATMUL, A, X)[0] - B
    squares = (difference * conj(difference)).real.sum(-2)
    return torch.where(per_matrix(info != 0, 1), torch.nan, squares) if policy[1] == MASKED else squares


def _with_rank_alone(X: Tensor, rank: Tensor) -> Tensors:
    real = X.dtype.to_real()
    return X, X.new_empty(0, dtype=real), rank.long(), X.new_empty(0, dtype=real)


def _fit(
    run: Run, op: str, policy: Policy, A: Tensor, B: Tensor, rcond: float | None, driver: str | None
) -> Tensors:
    check_matrix(op, A)
    check_alike(op, "A", A, "B", B)
    vectors = _holds_vectors(op, A, B)
    driver = driver and driver.lower()
    check_choice(op, "driver", driver, _DRIVERS)
    B = B.unsqueeze(-1) if vectors else B
    X, rank, info = _divide(run, policy, A, B, rcond, driver)
    if X.shape[:-2] != A.shape[:-2]:  # the rank and `info` describe A alone
        _, rank, info = _divide(run, policy, A.detach(), A.detach().narrow(-1, 0, 0), rcond, driver)

    # The driver says only which outputs are wanted. torch's default is "gelsy" on the CPU, else "gels".
    if driver == "gelsy" or not (driver or A.is_cuda):
        return *then(_with_rank_alone, unviewed(X.squeeze(-1)) if vectors else X, rank), info
    real = A.dtype.to_real()
    if A.shape[-2] > A.shape[-1]:
        residuals = _residuals(run, policy, A, B, X, info)
    else:
        residuals = A.new_empty(0, dtype=real)
    values = (
        run(SVDVALS, A.detach(), *QUIET)[0] if driver in ("gelsd", "gelss") else A.new_empty(0, dtype=real)
    )
    rank = A.new_empty(0, dtype=torch.int64) if driver == "gels" else rank.long()
    return unviewed(X.squeeze(-1)) if vectors else X, residuals, rank, values, info


_lstsq, _lstsq_ex = fallible_operator(
    "linalg_lstsq(Tensor self, Tensor b, float? rcond=None, *, str? driver=None)"
    " -> (Tensor solution, Tensor residuals, Tensor rank, Tensor singular_values)",
    _fit,
    ("A", "B"),
)


@result_type("linalg_lstsq")
class Lstsq(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


@result_type()
class LstsqEx(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor
    info: Tensor


def lstsq(
    input: Tensor, b: Tensor, rcond: float | None = None, *, driver: str | None = None, out: Outs = None
) -> Lstsq:
    """`(solution, residuals, rank, singular_values)`: the X of least norm that minimizes |A X - B|.

    A column counts as dependent if rounding could make it so, whatever its units. Given `rcond`, singular
    values at or below that share of the largest count as zero instead. B holds vectors or matrices as in
    `solve`. `driver` chooses which of the other outputs are filled, as in torch, and "gels" also sets `rcond`
    to zero. A non-finite matrix gives NaN.
    """
    return deliver_as(Lstsq, "linalg.lstsq", _lstsq(input, b, as_number(rcond), driver), out)


def lstsq_ex(
    input: Tensor,
    b: Tensor,
    rcond: float | None = None,
    *,
    driver: str | None = None,
    check_errors: bool = False,
    out: Outs = None,
) -> LstsqEx:
    """`lstsq` that also returns `info`, instead of raising."""
    results = _lstsq_ex(input, b, as_number(rcond), driver, check_errors)
    return deliver_as(LstsqEx, "linalg.lstsq_ex", results, out)


@routes.alias("linalg_lstsq", level="above autograd")
def _routed_lstsq(run: Run, A: Tensor, B: Tensor, rcond: float | None, driver: str | None) -> Any:
    name = (driver or ("gels" if A.is_cuda else "gelsy")).lower()
    if A.is_cuda and name != "gels":
        raise routes.Declined("torch has no such driver on a GPU")
    if B.ndim != A.ndim and B.shape != A.shape[:-1]:
        raise routes.Declined("torch does not broadcast such a B")
    # Their rank must agree with the singular values. No one column of a wide matrix shows the least of those.
    if rcond is None and (name in ("gelsd", "gelss") or (A.ndim > 1 and A.shape[-2] < A.shape[-1])):
        rcond = _torchs_rcond(A)

    def strictly(primitive: Fallible, *args: Any) -> Tensors:
        return run(_OF_FULL_RANK, *args[:2], *args[3:]) if primitive is LSTSQ else run(primitive, *args)

    X, residuals, rank, values = _lstsq.body(strictly if name == "gels" else run, A, B, rcond, name)
    if residuals.numel() and is_free_to_read(rank) and (rank < A.shape[-1]).any():
        residuals = residuals.new_empty(0)  # as in torch, for the whole batch
    return X, residuals, rank, values


routes.column_major(_routed_lstsq)
