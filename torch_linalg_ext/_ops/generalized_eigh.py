"""The Hermitian-definite eigenproblem A v = lambda B v."""

import torch
from torch import Tensor

from .._dispatch.autograd import Call
from .._dispatch.checks import check_alike, check_broadcast, check_square
from .._dispatch.failure import PLAIN, Fallible, Policy
from .._dispatch.kernel import Kernel, Tensors
from .._dispatch.operator import Run, fallible_operator
from .._dispatch.results import Outs, deliver_as
from .._fallbacks.generalized_eigh import by_reduction
from .._formulas import spectrum
from .._formulas.algebra import H, diagonal, eye, hermitian_part, mm, total
from .._formulas.decomposition import fused_backward, warns
from .._formulas.ties import Ties, gaps, involving, reciprocal_unless, shares_of, size_of_terms, sums
from .eigh import EIGH, EigenEx, Eigh

_BACKWARD = Kernel("generalized_eigh_backward")
_WARNING = (
    "linalg.generalized_eigh: some values are tied to within rounding, so a second derivative, the forward "
    "derivative of the vectors, or the gradient of a loss of both values and vectors, may be inexact. For "
    "V f(L) V^H, whiten A with B's Cholesky factor and use apply_spectral, which is exact at ties."
)


class _PencilTies(Ties):
    """Those of the reduced matrix, widened by the rounding that A and B themselves leave in each value."""

    def __init__(self, L: Tensor, V: Tensor, A: Tensor, B: Tensor) -> None:
        shares = shares_of(V)
        row_norms = shares.sum(-1, keepdim=True)
        super().__init__(L, shares / torch.where(row_norms == 0, 1, row_norms))
        of_a, of_b = ((diagonal(x.detach()).real.abs().unsqueeze(-1) * shares).sum(-2) for x in (A, B))
        self.widen((of_a + L.detach().abs() * of_b) * (2 * torch.finfo(L.dtype).eps))


def _means(L: Tensor) -> Tensor:
    return sums(L * 0.5)


class _GeneralizedEigh(Fallible):
    """With Q = V^H dB V, P = V^H dA V - M * Q, M the means of pairs of values and F their inverse gaps:
    dL = diag P and dV = V (F * P - Q / 2) (de Leeuw, "Derivatives of generalized eigensystems", 2007). The
    last term keeps V^H B V = I, in a tied cluster too. Then the pivots are turned back to the real axis."""

    schema = "_linalg_generalized_eigh(Tensor A, Tensor B, str caller, int mode) -> (Tensor, Tensor, Tensor)"
    kernel = Kernel("generalized_eigh")
    saved_ranks = (1, 2, 2, 2)

    def by_aten(self, A: Tensor, B: Tensor) -> Tensors:
        return by_reduction(A, B, lambda C: EIGH.planned(0, (C,)))

    def explain(self, code: int, A: Tensor) -> str:
        if code <= A.shape[-1]:
            return self.cause(code)
        return f"B is not positive-definite (its leading minor of order {code - A.shape[-1]} is not)"

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return *outputs[:2], *operands

    def jvp(self, call: Call, dA: Tensor | None, dB: Tensor | None) -> Tensors:
        L, V, *_ = call.saved
        gap, rounding = gaps(L), _PencilTies(*call.saved)
        if warns(call):
            rounding.warn(_WARNING, rounding.doubtful(gap))
        P, Q = (None if d is None else mm(H(V), hermitian_part(d), V) for d in (dA, dB))
        P = total(P, None if Q is None else -_means(L) * Q)
        dV = mm(V, total(reciprocal_unless(rounding.tied(gap), gap) * P, None if Q is None else -0.5 * Q))
        if spectrum.has_phase(V):
            dV = dV - V * spectrum.phase_drift(V, dV)
        return diagonal(P).real.clone(), dV

    def fused_vjp(self, call: Call, gL: Tensor | None, gV: Tensor | None) -> Tensors | None:
        (L, V, A, B), (caller, mode) = call.saved, call.options
        warning = _WARNING if gL is not None and gV is not None and warns(call) else ""
        given = V, L, diagonal(A), diagonal(B)
        return fused_backward(_BACKWARD, 0, caller if mode == PLAIN else "", warning, given, (gV, gL))

    def vjp(self, call: Call, gL: Tensor | None, gV: Tensor | None) -> Tensors:
        (L, V, *_), (caller, mode) = call.saved, call.options
        G = turning = None
        if gV is not None:
            if spectrum.has_phase(V):
                sensitivity = spectrum.phase_sensitivity(V, gV)
                if mode == PLAIN:
                    lengths = shares_of(V).sum(-2, keepdim=True).sqrt().clamp(min=1)
                    spectrum.check_phase(caller, sensitivity, gV * lengths)
                gV = gV + spectrum.pivot_cotangent(V, sensitivity)
            G, terms, gap, rounding = mm(H(V), gV), size_of_terms(V, gV), gaps(L), _PencilTies(*call.saved)
            torque = G - H(G)
            dropped = rounding.dropped(gap, torque, terms + terms.mT)
            if gL is not None and warns(call):
                rounding.warn(_WARNING, dropped & rounding.doubtful(gap))
            turning = reciprocal_unless(dropped, gap) * (torque * 0.5)
        gP = total(turning, None if gL is None else involving(L, gL).unsqueeze(-2) * eye(V, V.shape[-1]))
        gQ = total(-_means(L) * gP, None if G is None else -0.5 * G)
        pairs = zip((gP, gQ), call.needed, strict=True)
        return tuple(hermitian_part(mm(V, g, H(V))) if needed else None for g, needed in pairs)


_GENERALIZED_EIGH = _GeneralizedEigh()


def _decompose(run: Run, op: str, policy: Policy, A: Tensor, B: Tensor) -> Tensors:
    check_square(op, A)
    check_alike(op, "A", A, "B", B)
    if B.shape[-2:] != A.shape[-2:]:
        n = A.shape[-1]
        raise RuntimeError(f"{op}: B must be a batch of {n}x{n} matrices, but got shape {tuple(B.shape)}")
    check_broadcast(op, "batch shapes", A=A.shape[:-2], B=B.shape[:-2])
    return run(_GENERALIZED_EIGH, A, B, *policy)


_plain, _ex = fallible_operator(
    "linalg_generalized_eigh(Tensor A, Tensor B) -> (Tensor eigenvalues, Tensor eigenvectors)",
    _decompose,
    ("A", "B"),
)


def generalized_eigh(A: Tensor, B: Tensor, *, out: Outs = None) -> Eigh:
    """`(eigenvalues, eigenvectors)` with A V = B V diag(eigenvalues) and V^H B V = I. The batches broadcast.

    A is Hermitian and B positive definite; their lower triangles are read. The values ascend, and each vector
    has a real, positive pivot. A B that is not positive definite raises `LinAlgError`, as does a non-finite
    matrix. Ties are treated as in `eigh`.
    """
    return deliver_as(Eigh, "linalg.generalized_eigh", _plain(A, B), out)


def generalized_eigh_ex(A: Tensor, B: Tensor, *, check_errors: bool = False, out: Outs = None) -> EigenEx:
    """`generalized_eigh` that returns `(eigenvalues, eigenvectors, info)` instead of raising.

    As in LAPACK, `info` is n + k if B, n x n, has a leading minor of order k that is not positive definite.
    """
    return deliver_as(EigenEx, "linalg.generalized_eigh_ex", _ex(A, B, check_errors), out)
