"""The singular value decomposition."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch import routes
from .._dispatch.autograd import Call
from .._dispatch.checks import check_choice, check_matrix
from .._dispatch.failure import PLAIN, Policy
from .._dispatch.kernel import Kernel, Tensors
from .._dispatch.operator import Run, fallible_operator
from .._dispatch.results import Out, Outs, deliver, deliver_as, result_type
from .._fallbacks.gaps import gaps, largest_of, off_diagonal
from .._fallbacks.handover import by_aten
from .._fallbacks.svd import large_svd, large_svdvals
from .._formulas import spectrum, ties
from .._formulas.algebra import H, conj, diagonal, eye, mm, total
from .._formulas.decomposition import Decomposition, ValuesOnly, fused_backward, holds_ties
from .._formulas.higher_order import Basis, checked_gradient, checked_tangent, unknown_slope
from .._formulas.parting import parted, stirred_singular
from .._formulas.ties import Ties, reciprocal_unless, shares_of, size_of, size_of_terms, sums
from .._formulas.turns import gradient_in_basis, lost_divisors, tangent_in_basis

_BACKWARD = Kernel("svd_backward")
_DRIVERS = (None, "gesvd", "gesvdj", "gesvda")


class _Side:
    """The left or the right singular vectors: the k that have a singular value, then any extra ones."""

    def __init__(self, vectors: Tensor, k: int) -> None:
        self.k = k
        self.thin, self.extra = self.split(vectors)
        self.is_longer = vectors.shape[-2] > k

    def split(self, x: Tensor | None) -> Tensors:
        if x is None or x.shape[-1] == self.k:
            return x, None
        return x.narrow(-1, 0, self.k), x.narrow(-1, self.k, x.shape[-1] - self.k)

    def outside(self, x: Tensor) -> Tensor:
        """The part of x that is orthogonal to the thin vectors."""
        return x - mm(self.thin, mm(H(self.thin), x))


def _sides(call: Call) -> tuple[_Side, Tensor, _Side]:
    U, S, Vh, *_ = call.saved
    return _Side(U, S.shape[-1]), S, _Side(H(Vh), S.shape[-1])


def _basis(left: _Side, S: Tensor, right: _Side) -> Basis:
    return Basis("svd", S, H(left.thin), right.thin)


class _Svd(Decomposition):
    """With P = U^H dA V, F the inverse gaps and G the inverse sums: dS = Re diag P, and
    U^H dU, V^H dV = F * (P + P^H) / 2 +- G * (P - P^H) / 2 (Townsend, "Differentiating the singular value
    decomposition", 2016). On the longer side the vectors also leave their span, by Y = dA V S^-1 for U,
    and the extra ones follow as one cluster, by -U Y^H. Then the pivots are turned back to the real axis."""

    schema = (
        "_linalg_svd(Tensor A, bool full, str? driver, str caller, int mode)"
        " -> (Tensor, Tensor, Tensor, Tensor)"
    )
    kernel = Kernel("svd", "vectors")
    saved_ranks = (2, 1, 2, 2)
    name, position = "svd", 1

    def by_aten(self, A: Tensor, full: bool, driver: str | None) -> Tensors:
        return by_aten(lambda A: large_svd(A, full, driver if A.is_cuda else None), A)

    def _lost(self, call: Call) -> tuple[Tensor, Tensor]:
        """The gaps and the sums that are no divisors."""
        left, S, right = _sides(call)
        of_gaps, of_sums = lost_divisors(S, left.thin, right.thin, self.matrix(call), is_svd=True)
        # A smooth function's cotangent vanishes with the value, so their quotient keeps its digits.
        return of_gaps, sums(S) == 0 if holds_ties(call) else of_sums

    def held_pairs(self, call: Call) -> tuple[Tensor, Basis]:
        return self._lost(call)[0], _basis(*_sides(call))

    def values_jvp(self, call: Call, dA: Tensor) -> Any:
        U, _, Vh, *_ = call.saved
        return (conj(U) * mm(dA, H(Vh))).real.sum(-2)

    def jvp(self, call: Call, dA: Tensor) -> Tensors:
        (left, S, right), (of_gaps, of_sums) = _sides(call), self._lost(call)
        U, V, k, held = call.saved[0], H(call.saved[2]), S.shape[-1], holds_ties(call)
        P = mm(H(left.thin), dA, right.thin)
        together = tangent_in_basis("svd", (P + H(P)) * 0.5, gaps(S), of_gaps, held=held)
        of_turns = of_sums if P.is_complex() else off_diagonal(of_sums)
        apart = tangent_in_basis("svd", (P - H(P)) * 0.5, sums(S), of_turns, held=held)
        in_left, in_right = together + apart, together - apart
        if P.is_complex():  # The left vector takes the whole phase, which a zero value leaves unknown.
            is_phase = eye(S, k) > 0
            in_left, in_right = torch.where(is_phase, 2 * apart, in_left), torch.where(is_phase, 0, in_right)

        def tangent(side: _Side, within: Tensor, dA: Tensor, other: _Side) -> Any:
            thin = mm(side.thin, within)
            if not side.is_longer:
                return thin
            of_values = diagonal(of_sums).unsqueeze(-2)
            Y = tangent_in_basis("svd", mm(dA, other.thin), S.unsqueeze(-2), of_values, held=held)
            thin = thin + side.outside(Y)
            return thin if side.extra is None else torch.cat([thin, -mm(side.thin, mm(H(Y), side.extra))], -1)

        dU, dV = tangent(left, in_left, dA, right), tangent(right, in_right, H(dA), left)
        if spectrum.has_phase(U) and spectrum.has_phase(V):
            drift = spectrum.phase_drift(V, dV)
            dV = dV - V * drift
            drift = drift.narrow(-1, 0, k)  # a left vector turns with its right one
            if left.extra is not None:
                drift = torch.cat([drift, spectrum.phase_drift(left.extra, left.split(dU)[1])], -1)
            dU = dU - U * drift
        return dU, checked_tangent(diagonal(P).real.clone(), dA, _basis(left, S, right)), H(dV).clone()

    def fused_vjp(
        self, call: Call, gU: Tensor | None, gS: Tensor | None, gVh: Tensor | None
    ) -> Tensors | None:
        full, _, caller, mode = call.options
        vectors = gU is not None or gVh is not None
        flags = _BACKWARD.bits["full"] * full | _BACKWARD.bits["vectors"] * vectors
        flags |= _BACKWARD.bits["both_sides"] * (gU is not None and gVh is not None)
        checked_op, operands = caller if mode == PLAIN else "", (*call.saved[:3], gU, gS, gVh)
        return fused_backward(_BACKWARD, flags, "svd", checked_op, vectors and gS is not None, operands)

    def values_vjp(self, call: Call, g: Tensor) -> Any:
        left, S, right = _sides(call)
        return checked_gradient(mm(left.thin * g.unsqueeze(-2), H(right.thin)), g, _basis(left, S, right))

    def vjp(self, call: Call, gU: Tensor | None, gS: Any, gVh: Tensor | None) -> Tensors:
        if gU is None and gVh is None:
            return self.vjp_of_values(call, gS)
        (left, S, right), both_sides = _sides(call), gU is not None and gVh is not None
        U, V, gV = call.saved[0], H(call.saved[2]), None if gVh is None else H(gVh)
        if spectrum.has_phase(U) and spectrum.has_phase(V):
            gU, gV = _with_real_pivots(call, U, V, gU, gV, S.shape[-1])

        g_left, g_right = left.split(gU)[0], right.split(gV)[0]
        J, K = mm(H(left.thin), g_left), mm(H(right.thin), g_right)
        sizes = size_of_terms(left.thin, g_left), size_of_terms(right.thin, g_right)
        terms, rounding = total(*sizes), Ties(S, shares_of(left.thin), shares_of(right.thin))
        if gS is not None and both_sides:
            unused = diagonal(sizes[1] if right.is_longer else sizes[0]) == 0
            gS = _unless_hidden(rounding, _basis(left, S, right), gS, unused)

        apart = total(J, None if K is None else -K)
        apart = apart - H(apart)
        lost, dropped = _at_zero(rounding, S, gS, apart, terms + terms.mT)
        apart = reciprocal_unless(dropped, sums(S)) * (apart * 0.5)
        apart = unknown_slope(apart, lost if U.is_complex() else off_diagonal(lost), "svd")
        gP = gradient_in_basis("svd", rounding, total(J, K), terms, S, gS) + apart
        gA = mm(left.thin, gP, H(right.thin))

        side, g, other = (left, gU, right) if left.is_longer else (right, gV, left)
        if side.is_longer and g is not None:
            g_thin, g_extra = side.split(g)
            gY = total(
                side.outside(g_thin), mm(side.extra, None if g_extra is None else -mm(H(g_extra), side.thin))
            )
            after, before = (size_of(x).sum(-2, keepdim=True) for x in (gY, g_thin))
            lost, dropped = (diagonal(x).unsqueeze(-2) for x in _at_zero(rounding, S, gS, after, before))
            gY = unknown_slope(gY * reciprocal_unless(dropped, S.unsqueeze(-2)), lost, "svd")
            leaving = mm(gY, H(other.thin))
            gA = gA + (leaving if side is left else H(leaving))
        return (gA,)


def _at_zero(rounding: Ties, S: Tensor, gS: Tensor | None, torque: Tensor, terms: Tensor) -> Tensors:
    """The sums of values that are tied with zero, and those by which the torque is not divided. A function
    of the values that vanishes at zero keeps its quotient."""
    pair_sums = sums(S)
    dropped = rounding.dropped(pair_sums, torque, terms)
    lost = dropped & rounding.doubtful(pair_sums)
    if gS is None:
        return lost, dropped
    steepest = largest_of(size_of(gS)).unsqueeze(-1) * torch.finfo(S.dtype).eps ** -0.5
    return lost, dropped & (rounding.is_noise(torque, terms) | ~(size_of(torque) < steepest * pair_sums))


def _unless_hidden(rounding: Ties, basis: Basis, gS: Tensor, unused: Tensor) -> Tensor:
    """gS, with NaN for a value of exactly zero whose vector is `unused`: U f(S) Vh with f(0) = 0 looks like
    that. But if a positive value is used just so, the loss is taken for one of their sum."""
    zero = basis.L == 0
    unseen = zero & unused
    if not basis.zeros_are_tied():
        unseen = unseen & (zero.sum(-1, keepdim=True) > 1)
    is_summed = ((gaps(gS) == 0) & (unused & ~zero).unsqueeze(-2)).any(-1)
    is_hidden = unseen & (gS != 0) & ~is_summed
    rounding.warn(ties.BACKWARD["svd"], is_hidden.any(-1))
    return gS + torch.where(is_hidden, torch.nan, gS.new_zeros(()))


def _with_real_pivots(
    call: Call, U: Tensor, V: Tensor, gU: Tensor | None, gV: Tensor | None, k: int
) -> Tensors:
    """Checks that the loss ignores the vectors' phases, and adds what it gains from the pivots' rule."""
    m, n = U.shape[-1], V.shape[-1]
    of_left = None if gU is None else spectrum.phase_sensitivity(U, gU)
    of_pairs = None if of_left is None else torch.nn.functional.pad(of_left.narrow(-1, 0, k), (0, n - k))
    of_right = total(of_pairs, None if gV is None else spectrum.phase_sensitivity(V, gV))
    of_extra = None
    if of_left is not None and m > k:
        of_extra = torch.nn.functional.pad(of_left.narrow(-1, k, m - k), (k, 0))
    caller, mode = call.options[-2:]
    for sensitivity in (of_right, of_extra):
        if mode == PLAIN and sensitivity is not None:
            spectrum.check_phase(caller, sensitivity, gU, gV)
    if of_extra is not None:
        gU = total(gU, spectrum.pivot_cotangent(U, of_extra))
    return gU, total(gV, spectrum.pivot_cotangent(V, of_right))


class _PartedSvd(_Svd):
    schema = (
        "_linalg_parted_svd(Tensor A, bool full, str? driver, str caller, int mode)"
        " -> (Tensor, Tensor, Tensor, Tensor)"
    )
    kernel = Kernel("svd", "vectors", "parted")

    def by_aten(self, A: Tensor, full: bool, driver: str | None) -> Tensors:
        U, S, Vh, info = super().by_aten(A, full, driver)
        U, Vh = stirred_singular(U, S, Vh)
        return U, parted(S, ascending=False), Vh, info


class _Svdvals(ValuesOnly):
    schema = "_linalg_svdvals(Tensor A, str caller, int mode) -> (Tensor, Tensor)"
    kernel = Kernel("svd")

    def whole_options(self, driver: str | None = None) -> tuple[Any, ...]:
        return False, driver

    def by_aten(self, A: Tensor, driver: str | None = None) -> Tensors:
        return by_aten(lambda A: large_svdvals(A, driver if A.is_cuda else None), A)


class _SvdvalsByDriver(_Svdvals):
    schema = "_linalg_svdvals_by_driver(Tensor A, str driver, str caller, int mode) -> (Tensor, Tensor)"


SVD = _Svd(_PartedSvd())
SVDVALS, _SVDVALS_BY_DRIVER = _Svdvals(SVD), _SvdvalsByDriver(SVD)


def _check(op: str, A: Tensor, driver: str | None) -> None:
    check_matrix(op, A)
    check_choice(op, "driver", driver, _DRIVERS)


def _decompose(run: Run, op: str, policy: Policy, A: Tensor, full: bool, driver: str | None) -> Tensors:
    _check(op, A, driver)
    return run(SVD, A, full, driver, *policy)


_svd, _svd_ex = fallible_operator(
    "linalg_svd(Tensor A, bool full_matrices=True, *, str? driver=None) -> (Tensor U, Tensor S, Tensor Vh)",
    _decompose,
)


def _values(run: Run, op: str, policy: Policy, A: Tensor, driver: str | None) -> Tensors:
    _check(op, A, driver)
    if driver:
        return _SVDVALS_BY_DRIVER.with_info(run, A, policy, driver)
    return SVDVALS.with_info(run, A, policy)


_svdvals, _svdvals_ex = fallible_operator(
    "linalg_svdvals(Tensor A, *, str? driver=None) -> (Tensor S)", _values
)


@result_type("linalg_svd")
class Svd(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


@result_type()
class SvdEx(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor
    info: Tensor


@result_type()
class SvdvalsEx(NamedTuple):
    S: Tensor
    info: Tensor


def svd(A: Tensor, full_matrices: bool = True, *, driver: str | None = None, out: Outs = None) -> Svd:
    """`(U, S, Vh)` with A = U diag(S) Vh; U and Vh are square if `full_matrices`.

    S descends, and each right vector has a real, positive pivot. A non-finite matrix raises `LinAlgError`.
    Derivatives hold the rotation among the extra vectors fixed. At tied values they are right, or NaN with a
    `TieWarning`. `driver` has no effect on our kernels.
    """
    return deliver_as(Svd, "linalg.svd", _svd(A, full_matrices, driver), out)


def svd_ex(
    A: Tensor,
    full_matrices: bool = True,
    *,
    driver: str | None = None,
    check_errors: bool = False,
    out: Outs = None,
) -> SvdEx:
    """`svd` that returns `(U, S, Vh, info)` instead of raising."""
    return deliver_as(SvdEx, "linalg.svd_ex", _svd_ex(A, full_matrices, driver, check_errors), out)


def svdvals(A: Tensor, *, driver: str | None = None, out: Out = None) -> Tensor:
    """The singular values of `svd`, without the cost of the vectors."""
    return deliver("linalg.svdvals", _svdvals(A, driver), out)


def svdvals_ex(
    A: Tensor, *, driver: str | None = None, check_errors: bool = False, out: Outs = None
) -> SvdvalsEx:
    """`svdvals` that returns `(S, info)` instead of raising."""
    return deliver_as(SvdvalsEx, "linalg.svdvals_ex", _svdvals_ex(A, driver, check_errors), out)


@routes.alias("svd")
def _older_svd(run: Run, A: Tensor, some: bool, compute_uv: bool) -> Tensors:
    if not compute_uv:
        S = _svdvals.body(run, A, None)
        *batch, m, n = A.shape
        return A.new_zeros((*batch, m, m)), S, A.new_zeros((*batch, n, n)).mT
    U, S, Vh = _svd.body(run, A, not some, None)
    return U.mT.contiguous().mT, S, Vh.mH.contiguous()  # as torch's are, so that callers can view them


routes.column_major(_svd)
routes.left_to_torch(_svd, _svdvals, why="it names a driver", when=lambda *args: args[-1] is not None)
