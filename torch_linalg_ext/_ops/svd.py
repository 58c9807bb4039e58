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
from .._dispatch.shortcut import shortcut
from .._fallbacks.handover import by_aten
from .._fallbacks.svd import large_svd, large_svdvals
from .._formulas import spectrum, ties
from .._formulas.algebra import H, conj, diagonal, mm, total
from .._formulas.decomposition import Decomposition, ValuesOnly, fused_backward, warns
from .._formulas.ties import Ties, gaps, involving, reciprocal_unless, shares_of, size_of, size_of_terms, sums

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


def _ties_with_zero_matter(left: _Side, right: _Side) -> bool:
    """Whether a vector divides by its own value: to leave its span, or to turn its phase."""
    return left.is_longer or right.is_longer or left.thin.is_complex()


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
    saved_ranks = (2, 1, 2)
    position = 1

    def by_aten(self, A: Tensor, full: bool, driver: str | None) -> Tensors:
        return by_aten(lambda A: large_svd(A, full, driver if A.is_cuda else None), A)

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return outputs[:3]

    def values_jvp(self, call: Call, dA: Tensor) -> Tensor:
        U, S, Vh = call.saved
        return involving(S, (conj(U) * mm(dA, H(Vh))).real.sum(-2))

    def jvp(self, call: Call, dA: Tensor) -> Tensors:
        U, S, Vh = call.saved
        V, k = H(Vh), S.shape[-1]
        left, right = _Side(U, k), _Side(V, k)
        P = mm(H(left.thin), dA, right.thin)
        gap, pair_sums, rounding = gaps(S), sums(S), Ties(S, shares_of(left.thin), shares_of(right.thin))
        if warns(call):
            with_zero = (
                diagonal(rounding.doubtful(pair_sums)) if _ties_with_zero_matter(left, right) else None
            )
            rounding.warn(ties.FORWARD["svd"], rounding.doubtful(gap), with_zero)
        G = reciprocal_unless(rounding.tied(pair_sums), pair_sums)
        together = reciprocal_unless(rounding.tied(gap), gap) * (P + H(P)) * 0.5
        apart = G * (P - H(P)) * 0.5

        def tangent(side: _Side, within: Tensor, dA: Tensor, other: _Side) -> Any:
            thin = mm(side.thin, within)
            if not side.is_longer:
                return thin
            Y = mm(dA, other.thin) * (2 * diagonal(G)).unsqueeze(-2)
            thin = thin + side.outside(Y)
            return thin if side.extra is None else torch.cat([thin, -mm(side.thin, mm(H(Y), side.extra))], -1)

        dU, dV = tangent(left, together + apart, dA, right), tangent(right, together - apart, H(dA), left)
        if spectrum.has_phase(U) and spectrum.has_phase(V):
            drift = spectrum.phase_drift(V, dV)
            dV = dV - V * drift
            drift = drift.narrow(-1, 0, k)  # a left vector turns with its right one
            if left.extra is not None:
                drift = torch.cat([drift, spectrum.phase_drift(left.extra, left.split(dU)[1])], -1)
            dU = dU - U * drift
        return dU, diagonal(P).real.clone(), H(dV).clone()

    def fused_vjp(
        self, call: Call, gU: Tensor | None, gS: Tensor | None, gVh: Tensor | None
    ) -> Tensors | None:
        full, _, caller, mode = call.options
        vectors = gU is not None or gVh is not None
        flags = _BACKWARD.bits["full"] * full | _BACKWARD.bits["vectors"] * vectors
        checked_op = caller if mode == PLAIN else ""
        warning = ties.BACKWARD["svd"] if vectors and gS is not None and warns(call) else ""
        return fused_backward(_BACKWARD, flags, checked_op, warning, call.saved, (gU, gS, gVh))

    def vjp(self, call: Call, gU: Tensor | None, gS: Tensor | None, gVh: Tensor | None) -> Tensors:
        U, S, Vh = call.saved
        V, gV, k = H(Vh), None if gVh is None else H(gVh), S.shape[-1]
        left, right = _Side(U, k), _Side(V, k)
        stretching = None if gS is None else left.thin * involving(S, gS).unsqueeze(-2)
        if gU is None and gV is None:
            return (mm(stretching, H(right.thin)),)
        if spectrum.has_phase(U) and spectrum.has_phase(V):
            gU, gV = _with_real_pivots(call, U, V, gU, gV, k)

        def skew(side: _Side, g: Tensor | None) -> Any:
            M = mm(H(side.thin), side.split(g)[0])
            return None if M is None else M - H(M)

        J, K = skew(left, gU), skew(right, gV)
        together, apart = total(J, K), total(J, None if K is None else -K)
        terms = total(
            size_of_terms(left.thin, left.split(gU)[0]), size_of_terms(right.thin, right.split(gV)[0])
        )
        gap, pair_sums, rounding = gaps(S), sums(S), Ties(S, shares_of(left.thin), shares_of(right.thin))
        of_gaps = rounding.dropped(gap, together, terms + terms.mT)
        of_sums = rounding.dropped(pair_sums, apart, terms + terms.mT)
        gP = (
            reciprocal_unless(of_gaps, gap) * together + reciprocal_unless(of_sums, pair_sums) * apart
        ) * 0.5
        gA = mm(total(mm(left.thin, gP), stretching), H(right.thin))

        with_zero = diagonal(of_sums) if U.is_complex() else None
        side, g, other = (left, gU, right) if left.is_longer else (right, gV, left)
        if side.is_longer and g is not None:
            g_thin, g_extra = side.split(g)
            gY = total(
                side.outside(g_thin), mm(side.extra, None if g_extra is None else -mm(H(g_extra), side.thin))
            )
            sizes = (size_of(x).sum(-2, keepdim=True) for x in (gY, g_thin))
            of_values = diagonal(rounding.dropped(pair_sums, *sizes))
            leaving = mm(gY * reciprocal_unless(of_values, S).unsqueeze(-2), H(other.thin))
            gA = gA + (leaving if side is left else H(leaving))
            with_zero = of_values if with_zero is None else with_zero | of_values

        if gS is not None and warns(call):
            near_zero = rounding.doubtful(pair_sums)
            pairs = (of_gaps & rounding.doubtful(gap)) | (of_sums & near_zero)
            rounding.warn(
                ties.BACKWARD["svd"], pairs, None if with_zero is None else with_zero & diagonal(near_zero)
            )
        return (gA,)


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


class _Svdvals(ValuesOnly):
    schema = "_linalg_svdvals(Tensor A, str caller, int mode) -> (Tensor, Tensor)"
    kernel = Kernel("svd")

    def whole_options(self, driver: str | None = None) -> tuple[Any, ...]:
        return False, driver

    def by_aten(self, A: Tensor, driver: str | None = None) -> Tensors:
        return by_aten(lambda A: large_svdvals(A, driver if A.is_cuda else None), A)


class _SvdvalsByDriver(_Svdvals):
    schema = "_linalg_svdvals_by_driver(Tensor A, str driver, str caller, int mode) -> (Tensor, Tensor)"


SVD = _Svd()
SVDVALS, _SVDVALS_BY_DRIVER = _Svdvals(SVD), _SvdvalsByDriver(SVD)


def values_of_one(A: Tensor) -> Tensor | None:
    """The singular values, if the shortcut for one real matrix finds any."""
    outputs = shortcut(_Svdvals.kernel, 0, A)
    return outputs[0] if outputs and outputs[0].numel() else None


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
    Derivatives hold the rotation among the vectors of tied values, and among the extra vectors, fixed, and
    issue `TieWarning` where that can be inexact. `driver` has no effect on our kernels.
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
