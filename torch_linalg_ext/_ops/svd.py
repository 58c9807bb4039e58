"""The singular value decomposition."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch import routes
from .._dispatch.autograd import Call
from .._dispatch.checks import (
    check_choice,
    check_matrix,
)
from .._dispatch.failure import (
    ANY_PHASE,
    PLAIN,
    Fallible,
    Policy,
)
from .._dispatch.kernel import Kernel, Tensors
from .._dispatch.operator import Run, fallible_operator, operator
from .._dispatch.results import Out, Outs, deliver, deliver_as, result_type
from .._fallbacks.handover import by_aten
from .._fallbacks.svd import large_svd, large_svdvals
from .._formulas import spectrum
from .._formulas.algebra import H, diagonal, mm, total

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


def _inverse_values(S: Tensor) -> Tensor:
    return spectrum.reciprocal_unless(S.detach() <= spectrum.tie_tolerance(S), S).unsqueeze(-2)


class _Svd(Fallible):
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

    def by_aten(self, A: Tensor, full: bool, driver: str | None) -> Tensors:
        return by_aten(lambda A: large_svd(A, full, driver if A.is_cuda else None), A)

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return outputs[:3]

    def jvp(self, call: Call, dA: Tensor) -> Tensors:
        U, S, Vh = call.saved
        V, k = H(Vh), S.shape[-1]
        left, right = _Side(U, k), _Side(V, k)
        P = mm(H(left.thin), dA, right.thin)
        together = spectrum.inverse_gaps(S) * (P + H(P)) * 0.5
        apart = spectrum.inverse_sums(S) * (P - H(P)) * 0.5

        def tangent(side: _Side, within: Tensor, dA: Tensor, other: _Side) -> Any:
            thin = mm(side.thin, within)
            if not side.is_longer:
                return thin
            Y = mm(dA, other.thin) * _inverse_values(S)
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

    def fused_vjp(self, call: Call, *cotangents: Tensor | None) -> Tensors | None:
        (U, _, Vh), (caller, mode) = call.saved, call.options[-2:]
        if U.shape[-2] != Vh.shape[-1]:
            return None
        return spectrum.fused_backward(_BACKWARD, caller if mode == PLAIN else "", call.saved, cotangents)

    def vjp(self, call: Call, gU: Tensor | None, gS: Tensor | None, gVh: Tensor | None) -> Tensors:
        U, S, Vh = call.saved
        V, gV, k = H(Vh), None if gVh is None else H(gVh), S.shape[-1]
        left, right = _Side(U, k), _Side(V, k)
        stretching = None if gS is None else left.thin * gS.unsqueeze(-2)
        if gU is None and gV is None:
            return (mm(stretching, H(right.thin)),)
        if spectrum.has_phase(U) and spectrum.has_phase(V):
            gU, gV = _with_real_pivots(call, U, V, gU, gV, k)

        def skew(side: _Side, g: Tensor | None) -> Any:
            M = mm(H(side.thin), side.split(g)[0])
            return None if M is None else M - H(M)

        def leaving(side: _Side, g: Tensor | None, other: _Side) -> Any:
            if g is None or not side.is_longer:
                return None
            g_thin, g_extra = side.split(g)
            gY = total(
                side.outside(g_thin), mm(side.extra, None if g_extra is None else -mm(H(g_extra), side.thin))
            )
            return mm(gY * _inverse_values(S), H(other.thin))

        J, K = skew(left, gU), skew(right, gV)
        F, G = spectrum.inverse_gaps(S), spectrum.inverse_sums(S)
        gP = total(None if J is None else (F + G) * J, None if K is None else (F - G) * K) * 0.5
        within = mm(total(mm(left.thin, gP), stretching), H(right.thin))
        from_right = leaving(right, gV, left)
        gA = total(within, leaving(left, gU, right), None if from_right is None else H(from_right))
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


class _Svdvals(spectrum.ValuesOnly):
    schema = "_linalg_svdvals(Tensor A, str caller, int mode) -> (Tensor, Tensor)"
    whole_options = (False, None)
    position = 1
    kernel = Kernel("svd")

    def by_aten(self, A: Tensor) -> Tensors:
        return by_aten(large_svdvals, A)


SVD = _Svd()
SVDVALS = _Svdvals(SVD)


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


@operator("linalg_svdvals(Tensor A, *, str? driver=None) -> Tensor")
def _svdvals(run: Run, A: Tensor, driver: str | None) -> Any:
    _check("linalg.svdvals", A, driver)
    return SVDVALS.values(run, A, ("linalg.svdvals", ANY_PHASE))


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


def svd(A: Tensor, full_matrices: bool = True, *, driver: str | None = None, out: Outs = None) -> Svd:
    """`(U, S, Vh)` with A = U diag(S) Vh; U and Vh are square if `full_matrices`.

    S descends, and each right vector has a real, positive pivot. A non-finite matrix raises `LinAlgError`.
    Derivatives hold the rotation among the vectors of tied values, and among the extra vectors, fixed.
    `driver` has no effect on our kernels.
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


@routes.alias("svd")
def _older_svd(run: Run, A: Tensor, some: bool, compute_uv: bool) -> Tensors:
    if not compute_uv:
        S = _svdvals.body(run, A, None)
        *batch, m, n = A.shape
        return A.new_zeros((*batch, m, m)), S, A.new_zeros((*batch, n, n))
    U, S, Vh = _svd.body(run, A, not some, None)
    return U, S, Vh.mH.contiguous()  # as torch's is, so that callers can view it


routes.column_major(_svd)
routes.left_to_torch(_svd, _svdvals, why="it names a driver", when=lambda *args: args[-1] is not None)
