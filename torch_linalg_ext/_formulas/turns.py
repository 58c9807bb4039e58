"""How vectors turn into each other: the quotients by the gaps, in a derivative of eigh, svd or eig.

A backward pass has the loss to consult. With X = V^H gV, the gradient in the vectors' basis is the *torque*
(X - X^H) / 2, or X for `eig`, over the gaps, with the values' cotangents g on its diagonal. At a tie that is
rounding over rounding. For a loss of V f(L) V^H with the cotangent G in that basis, X[i, j] = 2 G[i, j] f[j]
and g[j] = G[j, j] f'[j], so the lost entry G[i, j] f' is X[i, j] g[j] / X[j, j]. The cluster's other values
check that, and what fails the check is NaN. csrc/algorithms/hermitian_turns.h has the whole rule. `eig`
has X[i, j] = G[i, j] (f[j] - f[i]), and reads G from the cotangent Y of its tap instead (taps.py).

Forward mode has no loss, so there the tangents of tied vectors are NaN.
"""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from .._dispatch.autograd import Call
from .._dispatch.inspection import is_free_to_read
from .._dispatch.kernel import Kernel, Spec, Tensors
from .._dispatch.primitive import Primitive
from .._fallbacks.gaps import CLOSE_ULPS, gaps, largest_of, off_diagonal, tie_ratio
from .._fallbacks.turns import turns_by_aten
from . import ties
from .algebra import H, conj, diagonal, eye, total
from .higher_order import is_moving, unknown_slope, warned_nan
from .ties import Ties, larger_of_pairs, reciprocal_unless, shares_of, size_of, sums, too_close, unresolved

_OPERANDS = "Tensor X, Tensor terms, Tensor L, Tensor g, Tensor tolerance"


def _cancels(X: Tensor, L: Tensor, lost: Tensor) -> Tensor:
    """The near pairs whose torque is so small that a second quotient would find no digit left in it. Among
    many pairs some are so by chance, but then their rounding is slight beside their vectors' other turns."""
    ulp = torch.finfo(L.dtype).eps
    gap, size, torque = size_of(gaps(L)), size_of(X), size_of(X - H(X))
    near = gap <= ulp**0.5 * largest_of(size_of(L)).unsqueeze(-1)
    # Square roots of the second quotients, which stay in range.
    sound = torch.where(lost | (gap == 0) | (4 * torque <= size), 0, torque.sqrt() / gap)
    is_slight = (1000 * ulp * size).sqrt() < gap * larger_of_pairs(largest_of(sound).squeeze(-1))
    return off_diagonal(near & (torque < ulp**0.5 * size) & ~is_slight)


def _is_wanted(X: Tensor, L: Tensor, tolerance: Tensor, M: Tensor) -> Tensor:
    """The pairs whose gap may be a stray's, but whose quotient M has a torque with nearly all its digits. A
    loss that is smooth at a tie gives no such torque, so this one takes the gap to be real."""
    gap = size_of(gaps(L))
    is_apart = (gap > larger_of_pairs(tolerance)) & ~too_close(L)
    return is_apart & (64 * size_of(M) * gap > size_of(X) + size_of(X).mT)


class _Turns(Primitive):
    """The gradient in the vectors' basis, and whether to warn of it. Its own derivative is that of the
    quotient, and NaN where the quotient is not to be trusted."""

    schema = f"_linalg_hermitian_turns({_OPERANDS}, bool with_values, str op) -> (Tensor, Tensor)"
    kernel = Kernel("hermitian_turns")
    spares_unused = False
    is_hermitian: ClassVar[bool] = True

    def by_aten(self, *args: Any) -> Tensors:
        batch, n = self.batch_shape(args), args[0].shape[-1]
        operands = [
            x.expand(*batch, *(n,) * rank).reshape(math.prod(batch), *(n,) * rank)
            for x, rank in zip(args, self.ranks, strict=False)
        ]
        M, due = turns_by_aten(*operands, with_values=args[-2])
        return M.view(*batch, n, n), due.view(batch)

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands[0], operands[2], operands[4], outputs[0]

    def _torque(self, X: Tensor) -> Tensor:
        return (X - H(X)) * 0.5 if self.is_hermitian else X

    def _parts(self, call: Call) -> Tensors:
        """The inverse gaps, the pairs whose derivative is lost, and the output without them."""
        X, L, tolerance, M = call.saved
        gap, lost = gaps(L), unresolved(L, tolerance)
        if self.is_hermitian:
            lost = lost & ~_is_wanted(X, L, tolerance, M)
            lost = lost | _cancels(X, L, lost)
        dropped = lost | (eye(tolerance, L.shape[-1]) > 0)
        return conj(reciprocal_unless(dropped, gap)), lost, torch.where(dropped, 0, M)

    def _is_idle(self, call: Call, change: Tensor | None) -> Tensor:
        """The pairs with a real gap that neither the loss nor the direction couples, as across blocks."""
        X, L, tolerance, _ = call.saved
        is_zero = X == 0 if change is None else (X == 0) & (change == 0)
        return is_zero & is_zero.mT & (size_of(gaps(L)) > larger_of_pairs(tolerance))

    def jvp(self, call: Call, *tangents: Tensor | None) -> Tensors:
        (F, lost, M), (dX, _, dL, dg, *_) = self._parts(call), tangents
        change = total(None if dX is None else self._torque(dX), None if dL is None else -M * conj(gaps(dL)))
        dM = total(
            None if change is None else F * change,
            None if dg is None else dg.unsqueeze(-2) * eye(M, M.shape[-1]),
        )
        moving = is_moving((dX, 2), (dL, 1), (dg, 1)) & ~self._is_idle(call, dX)
        return (warned_nan(dM, lost & moving, ties.HIGHER[call.options[1]]),)

    def vjp(self, call: Call, g: Tensor, _: None = None) -> Tensors:
        F, lost, M = self._parts(call)
        lost = lost & is_moving((g, 2)) & ~self._is_idle(call, g)
        scaled = warned_nan(conj(F) * g, lost, ties.HIGHER[call.options[1]])
        of_gaps = conj(scaled) * M
        gL, gg = of_gaps.sum(-1) - of_gaps.sum(-2), diagonal(g)
        if self.is_hermitian:
            gL, gg = gL.real, gg.real
        return self._torque(scaled), None, gL, gg


class _GeneralTurns(_Turns):
    schema = f"_linalg_tapped_turns({_OPERANDS}, Tensor Y, Tensor overlaps, bool with_values, str op)"
    schema += " -> (Tensor, Tensor)"
    kernel = Kernel("general_turns")
    is_hermitian = False


_HERMITIAN_TURNS, GENERAL_TURNS = _Turns(), _GeneralTurns()


def gradient_in_basis(
    op: str, rounding: Ties, X: Tensor, terms: Tensor, L: Tensor, g: Tensor | None, *tap: Tensor
) -> Any:
    """`terms` is the size of what was summed to X, and g is None if the loss does not use the values. `eig`
    adds its tap's cotangent."""
    M, due = (GENERAL_TURNS if tap else _HERMITIAN_TURNS)(
        X, terms, L, torch.zeros_like(L) if g is None else g, rounding.tolerance, *tap, g is not None, op
    )
    if g is not None:
        rounding.warn(ties.BACKWARD[op], due != 0)
    return M


def _of_dead_coordinates(shares: Tensor, is_live: Tensor) -> Tensor:
    """The pairs of vectors that lie where a matrix's rows are all zero. Those have no level, yet a reduction
    can leave different roundings of zero as their values."""
    dead = (shares * ~is_live.unsqueeze(-1)).sum(-2) > 0.5
    return dead.unsqueeze(-1) & dead.unsqueeze(-2)


def lost_in_hermitian(L: Tensor, rounding: Ties, A: Tensor, *shares: Tensor) -> Tensor:
    """The gaps that are no divisors in forward mode. A's lower triangle is read."""
    filled = (A != 0).tril()
    dead = _of_dead_coordinates(rounding.shares, filled.any(-1) | filled.any(-2))
    return unresolved(L, rounding.tolerance, *shares) | off_diagonal(dead)


class _LostDivisors(Primitive):
    """Those gaps, and for an SVD those sums. It is an op so that it sees the values beneath any transform,
    and can spare the work where none are close."""

    schema = "_linalg_lost_divisors(Tensor L, Tensor U, Tensor V, Tensor A, bool is_svd) -> (Tensor, Tensor)"
    ranks = (1, 2, 2, 2)
    differentiable = False

    def specs(self, L: Tensor, *_: Any) -> list[Spec]:
        return [((L.shape[-1],) * 2, torch.bool)] * 2

    def compute(self, L: Tensor, U: Tensor, V: Tensor, A: Tensor, is_svd: bool) -> Tensors:
        none = L.new_zeros((*self.batch_shape((L, U, V, A)), *(L.shape[-1],) * 2), dtype=torch.bool)
        if is_free_to_read(L):
            steps = torch.cat([L.diff(), L[..., -1:]], -1) if is_svd else L.diff()
            if not (
                steps.abs() <= largest_of(L.abs()) * (tie_ratio(L) + CLOSE_ULPS * torch.finfo(L.dtype).eps)
            ).any():
                return none, none.clone()
        if not is_svd:
            shares = shares_of(V)
            return none | lost_in_hermitian(L, Ties(L, shares), A, shares), none
        left, right, filled = shares_of(U), shares_of(V), A != 0
        rounding = Ties(L, left, right)
        dead = none | _of_dead_coordinates(left, filled.any(-1)) | _of_dead_coordinates(right, filled.any(-2))
        of_gaps = unresolved(L, rounding.tolerance, left, right) | off_diagonal(dead)
        return of_gaps, rounding.doubtful(sums(L)) | dead


_LOST_DIVISORS = _LostDivisors()


def lost_divisors(L: Tensor, U: Tensor, V: Tensor, A: Tensor | None, *, is_svd: bool) -> Tensors:
    """Without A, no coordinate is known to be dead."""
    A = U.new_ones((U.shape[-2], V.shape[-2])) if A is None else A
    return _LOST_DIVISORS(L.detach(), U.detach(), V.detach(), A.detach(), is_svd)


def tangent_in_basis(op: str, P: Tensor, divisors: Tensor, lost: Tensor, *, held: bool) -> Any:
    """P / divisors. Where a divisor is `lost` that is NaN, or zero if the vectors are to be `held`."""
    quotient = reciprocal_unless(lost | (divisors == 0), divisors) * P
    return unknown_slope(quotient, lost, "") if held else unknown_slope(quotient, lost, op, P)
