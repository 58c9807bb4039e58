"""The eigendecomposition of Hermitian matrices."""

from typing import Any, NamedTuple

from torch import Tensor

from .._dispatch import routes
from .._dispatch.autograd import Call
from .._dispatch.checks import check_choice, check_square
from .._dispatch.failure import PLAIN, Policy
from .._dispatch.kernel import Kernel, Tensors
from .._dispatch.operator import Run, fallible_operator
from .._dispatch.results import Out, Outs, deliver, deliver_as, result_type
from .._fallbacks.eigh import large_eigh, large_eigvalsh
from .._fallbacks.gaps import gaps
from .._fallbacks.handover import by_aten, lower_hermitian
from .._formulas import spectrum
from .._formulas.algebra import H, conj, diagonal, hermitian_part, mm
from .._formulas.congruence import CONGRUENCE
from .._formulas.decomposition import Decomposition, ValuesOnly, fused_backward, holds_ties
from .._formulas.higher_order import Basis, checked_gradient, checked_tangent
from .._formulas.parting import parted, stirred_hermitian
from .._formulas.ties import Ties, shares_of, size_of_terms
from .._formulas.turns import gradient_in_basis, lost_divisors, tangent_in_basis

_BACKWARD = Kernel("eigh_backward")


class _Eigh(Decomposition):
    """With P = V^H dA V and F the inverse gaps: dL = diag P and dV = V (F * P) (Giles, "Collected matrix
    derivative results", 2008). Then the pivots are turned back to the real axis."""

    schema = "_linalg_eigh(Tensor A, str caller, int mode) -> (Tensor, Tensor, Tensor)"
    kernel = Kernel("eigh", "vectors")
    saved_ranks = (1, 2, 2)
    name = "eigh"

    def by_aten(self, A: Tensor) -> Tensors:
        return by_aten(large_eigh, A, lower_hermitian)

    def held_pairs(self, call: Call) -> tuple[Tensor, Basis]:
        L, V, *_ = call.saved
        return lost_divisors(L, V, V, self.matrix(call), is_svd=False)[0], _basis(L, V)

    def values_jvp(self, call: Call, dA: Tensor) -> Any:
        V = call.saved[1]
        return (conj(V) * mm(dA, V)).real.sum(-2)

    def jvp(self, call: Call, dA: Tensor) -> Tensors:
        (L, V, *_), dA = call.saved, hermitian_part(dA)
        P, (lost, basis) = mm(H(V), dA, V), self.held_pairs(call)
        dV = mm(V, tangent_in_basis("eigh", P, gaps(L), lost, held=holds_ties(call)))
        if spectrum.has_phase(V):
            dV = dV - V * spectrum.phase_drift(V, dV)
        return checked_tangent(diagonal(P).real.clone(), dA, basis), dV

    def fused_vjp(self, call: Call, gL: Tensor | None, gV: Tensor | None) -> Tensors | None:
        (L, V, *_), (caller, mode) = call.saved, call.options
        if gV is None:
            return CONGRUENCE(0, V, gL)
        return fused_backward(
            _BACKWARD, 0, "eigh", caller if mode == PLAIN else "", gL is not None, (V, L, gV, gL)
        )

    def values_vjp(self, call: Call, g: Tensor) -> Tensor:
        L, V, *_ = call.saved
        return hermitian_part(checked_gradient(mm(V * g.unsqueeze(-2), H(V)), g, _basis(L, V)))

    def vjp(self, call: Call, gL: Any, gV: Tensor | None) -> Tensors:
        (L, V, *_), (caller, mode) = call.saved, call.options
        if gV is None:
            return self.vjp_of_values(call, gL)
        if spectrum.has_phase(V):
            sensitivity = spectrum.phase_sensitivity(V, gV)
            if mode == PLAIN:
                spectrum.check_phase(caller, sensitivity, gV)
            gV = gV + spectrum.pivot_cotangent(V, sensitivity)
        M = gradient_in_basis("eigh", Ties(L, shares_of(V)), mm(H(V), gV), size_of_terms(V, gV), L, gL)
        return (hermitian_part(mm(V, M, H(V))),)


def _basis(L: Tensor, V: Tensor) -> Basis:
    return Basis("eigh", L, H(V), V)


class _PartedEigh(_Eigh):
    schema = "_linalg_parted_eigh(Tensor A, str caller, int mode) -> (Tensor, Tensor, Tensor)"
    kernel = Kernel("eigh", "vectors", "parted")

    def by_aten(self, A: Tensor) -> Tensors:
        L, V, info = super().by_aten(A)
        return parted(L), stirred_hermitian(L, V), info


class _Eigvalsh(ValuesOnly):
    schema = "_linalg_eigvalsh(Tensor A, str caller, int mode) -> (Tensor, Tensor)"
    kernel = Kernel("eigh")

    def by_aten(self, A: Tensor) -> Tensors:
        return by_aten(large_eigvalsh, A, lower_hermitian)


PARTED_EIGH = _PartedEigh()
EIGH = _Eigh(PARTED_EIGH)
EIGVALSH = _Eigvalsh(EIGH)


def _lower(op: str, A: Tensor, UPLO: str) -> Tensor:
    """A view of A that holds the chosen triangle as its lower one."""
    check_square(op, A)
    if UPLO == "L":
        return A
    check_choice(op, "UPLO", UPLO if UPLO not in ("l", "u") else UPLO.upper(), ("L", "U"))
    return A if UPLO == "l" else H(A)


def _decompose(run: Run, op: str, policy: Policy, A: Tensor, UPLO: str) -> Tensors:
    return run(EIGH, _lower(op, A, UPLO), *policy)


_eigh, _eigh_ex = fallible_operator(
    'linalg_eigh(Tensor self, str UPLO="L") -> (Tensor eigenvalues, Tensor eigenvectors)', _decompose
)


def _values(run: Run, op: str, policy: Policy, A: Tensor, UPLO: str) -> Tensors:
    return EIGVALSH.with_info(run, _lower(op, A, UPLO), policy)


_eigvalsh, _eigvalsh_ex = fallible_operator(
    'linalg_eigvalsh(Tensor self, str UPLO="L") -> (Tensor eigenvalues)', _values
)


@result_type("linalg_eigh")
class Eigh(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


@result_type()
class EigenEx(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor
    info: Tensor


@result_type()
class EigenvaluesEx(NamedTuple):
    eigenvalues: Tensor
    info: Tensor


def eigh(input: Tensor, UPLO: str = "L", *, out: Outs = None) -> Eigh:
    """`(eigenvalues, eigenvectors)` of Hermitian matrices, of which only the triangle `UPLO` is read.

    The values ascend. Each vector has unit length and a real, positive pivot. A non-finite matrix raises
    `LinAlgError`. A derivative at tied values is right, or NaN with a `TieWarning`.
    """
    return deliver_as(Eigh, "linalg.eigh", _eigh(input, UPLO), out)


def eigh_ex(input: Tensor, UPLO: str = "L", *, check_errors: bool = False, out: Outs = None) -> EigenEx:
    """`eigh` that returns `(eigenvalues, eigenvectors, info)` instead of raising."""
    return deliver_as(EigenEx, "linalg.eigh_ex", _eigh_ex(input, UPLO, check_errors), out)


def eigvalsh(input: Tensor, UPLO: str = "L", *, out: Out = None) -> Tensor:
    """The eigenvalues of `eigh`, without the cost of the vectors."""
    return deliver("linalg.eigvalsh", _eigvalsh(input, UPLO), out)


def eigvalsh_ex(
    input: Tensor, UPLO: str = "L", *, check_errors: bool = False, out: Outs = None
) -> EigenvaluesEx:
    """`eigvalsh` that returns `(eigenvalues, info)` instead of raising."""
    return deliver_as(EigenvaluesEx, "linalg.eigvalsh_ex", _eigvalsh_ex(input, UPLO, check_errors), out)


routes.column_major(_eigh)
