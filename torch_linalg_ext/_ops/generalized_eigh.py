"""The Hermitian-definite eigenproblem A v = lambda B v."""

from typing import Any

import torch
from torch import Tensor

from .._dispatch.autograd import Call
from .._dispatch.checks import check_alike, check_broadcast, check_square
from .._dispatch.failure import PLAIN, Policy
from .._dispatch.kernel import Kernel, Tensors
from .._dispatch.operator import Run, fallible_operator
from .._dispatch.results import Outs, deliver_as
from .._fallbacks.gaps import gaps
from .._fallbacks.generalized_eigh import by_reduction
from .._formulas import spectrum
from .._formulas.algebra import H, diagonal, eye, hermitian_part, mm, total
from .._formulas.decomposition import Partable, fused_backward
from .._formulas.higher_order import Basis, checked_gradient, checked_tangent
from .._formulas.ties import Ties, shares_of, size_of_terms, sums
from .._formulas.turns import gradient_in_basis, lost_in_hermitian, tangent_in_basis
from .eigh import EIGH, PARTED_EIGH, EigenEx, Eigh

_BACKWARD = Kernel("generalized_eigh_backward")
_OP = "generalized_eigh"


class _PencilTies(Ties):
    """Those of the reduced matrix, widened by the rounding that A and B themselves leave in each value."""

    def __init__(self, L: Tensor, V: Tensor, A: Tensor, B: Tensor) -> None:
        shares = shares_of(V)
        row_norms = shares.sum(-1, keepdim=True)
        super().__init__(L, shares / torch.where(row_norms == 0, 1, row_norms))
        of_a, of_b = ((diagonal(x.detach()).real.abs().unsqueeze(-1) * shares).sum(-2) for x in (A, B))
        noise = (of_a + L.detach().abs() * of_b) * (2 * torch.finfo(L.dtype).eps)
        self.tolerance = torch.maximum(self.tolerance, noise)


def _means(L: Tensor) -> Tensor:
    return sums(L * 0.5)


def _own_basis(L: Tensor, V: Tensor) -> Basis:
    identity = eye(V, V.shape[-1])
    return Basis(_OP, L, identity, identity)


class _GeneralizedEigh(Partable):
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
        L, V, A, _ = call.saved
        lost = lost_in_hermitian(L, _PencilTies(*call.saved), A)
        P, Q = (None if d is None else mm(H(V), hermitian_part(d), V) for d in (dA, dB))
        P = total(P, None if Q is None else -_means(L) * Q)
        turns = tangent_in_basis(_OP, P, gaps(L), lost, held=False)
        dV = mm(V, total(turns, None if Q is None else -0.5 * Q))
        if spectrum.has_phase(V):
            dV = dV - V * spectrum.phase_drift(V, dV)
        return checked_tangent(diagonal(P).real.clone(), P, _own_basis(L, V)), dV

    def fused_vjp(self, call: Call, gL: Tensor | None, gV: Tensor | None) -> Tensors | None:
        (L, V, A, B), (caller, mode) = call.saved, call.options
        operands, with_values = (V, L, diagonal(A), diagonal(B), gV, gL), gL is not None and gV is not None
        return fused_backward(_BACKWARD, 0, _OP, caller if mode == PLAIN else "", with_values, operands)

    def vjp(self, call: Call, gL: Any, gV: Tensor | None) -> Tensors:
        (L, V, *_), (caller, mode) = call.saved, call.options
        if gV is None:
            G, gP = None, checked_gradient(gL.unsqueeze(-2) * eye(V, V.shape[-1]), gL, _own_basis(L, V))
        else:
            lengths = shares_of(V).sum(-2, keepdim=True).sqrt()
            if spectrum.has_phase(V):
                sensitivity = spectrum.phase_sensitivity(V, gV)
                if mode == PLAIN:
                    spectrum.check_phase(caller, sensitivity, gV * lengths.clamp(min=1))
                gV = gV + spectrum.pivot_cotangent(V, sensitivity)
            G = mm(H(V), gV)
            gP = gradient_in_basis(_OP, _PencilTies(*call.saved), G, size_of_terms(V, gV, lengths), L, gL)
        gQ = total(-_means(L) * gP, None if G is None else -0.5 * G)
        pairs = zip((gP, gQ), call.needed, strict=True)
        return tuple(hermitian_part(mm(V, g, H(V))) if needed else None for g, needed in pairs)


class _PartedGeneralizedEigh(_GeneralizedEigh):
    schema = (
        "_linalg_parted_generalized_eigh(Tensor A, Tensor B, str caller, int mode)"
        " -> (Tensor, Tensor, Tensor)"
    )
    kernel = Kernel("generalized_eigh", "parted")

    def by_aten(self, A: Tensor, B: Tensor) -> Tensors:
        return by_reduction(A, B, lambda C: PARTED_EIGH.planned(0, (C,)))


_GENERALIZED_EIGH = _GeneralizedEigh(_PartedGeneralizedEigh())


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
