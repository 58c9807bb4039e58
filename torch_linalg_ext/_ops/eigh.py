"""The eigendecomposition of Hermitian matrices."""

from typing import Any, NamedTuple

from torch import Tensor

from .._dispatch import routes
from .._dispatch.autograd import Call
from .._dispatch.checks import (
    check_choice,
    check_square,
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
from .._fallbacks.eigh import large_eigh, large_eigvalsh
from .._fallbacks.handover import by_aten, lower_hermitian
from .._formulas import spectrum
from .._formulas.algebra import H, diagonal, hermitian_part, mm, total

_BACKWARD = Kernel("eigh_backward")


class _Eigh(Fallible):
    """With P = V^H dA V and F the inverse gaps: dL = diag P and dV = V (F * P) (Giles, "Collected matrix
    derivative results", 2008). Then the pivots are turned back to the real axis."""

    schema = "_linalg_eigh(Tensor A, str caller, int mode) -> (Tensor, Tensor, Tensor)"
    kernel = Kernel("eigh", "vectors")
    saved_ranks = (1, 2)

    def by_aten(self, A: Tensor) -> Tensors:
        return by_aten(large_eigh, A, lower_hermitian)

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return outputs[:2]

    def jvp(self, call: Call, dA: Tensor) -> Tensors:
        L, V = call.saved
        P = mm(H(V), hermitian_part(dA), V)
        dV = mm(V, spectrum.inverse_gaps(L) * P)
        if spectrum.has_phase(V):
            dV = dV - V * spectrum.phase_drift(V, dV)
        return diagonal(P).real.clone(), dV

    def fused_vjp(self, call: Call, gL: Tensor | None, gV: Tensor | None) -> Tensors | None:
        (L, V), (caller, mode) = call.saved, call.options
        return spectrum.fused_backward(_BACKWARD, caller if mode == PLAIN else "", (V, L), (gV, gL))

    def vjp(self, call: Call, gL: Tensor | None, gV: Tensor | None) -> Tensors:
        (L, V), (caller, mode) = call.saved, call.options
        turning = None
        if gV is not None:
            if spectrum.has_phase(V):
                sensitivity = spectrum.phase_sensitivity(V, gV)
                if mode == PLAIN:
                    spectrum.check_phase(caller, sensitivity, gV)
                gV = gV + spectrum.pivot_cotangent(V, sensitivity)
            turning = mm(V, spectrum.inverse_gaps(L) * mm(H(V), gV))
        stretching = None if gL is None else V * gL.unsqueeze(-2)
        return (hermitian_part(mm(total(turning, stretching), H(V))),)


class _Eigvalsh(spectrum.ValuesOnly):
    schema = "_linalg_eigvalsh(Tensor A, str caller, int mode) -> (Tensor, Tensor)"
    kernel = Kernel("eigh")

    def by_aten(self, A: Tensor) -> Tensors:
        return by_aten(large_eigvalsh, A, lower_hermitian)


EIGH = _Eigh()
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


@operator('linalg_eigvalsh(Tensor self, str UPLO="L") -> Tensor')
def _eigvalsh(run: Run, A: Tensor, UPLO: str) -> Any:
    return EIGVALSH.values(run, _lower("linalg.eigvalsh", A, UPLO), ("linalg.eigvalsh", ANY_PHASE))


@result_type("linalg_eigh")
class Eigh(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


@result_type()
class EigenEx(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor
    info: Tensor


def eigh(input: Tensor, UPLO: str = "L", *, out: Outs = None) -> Eigh:
    """`(eigenvalues, eigenvectors)` of Hermitian matrices, of which only the triangle `UPLO` is read.

    The values ascend. Each vector has unit length and a real, positive pivot. A non-finite matrix raises
    `LinAlgError`. Derivatives hold the rotation among the vectors of tied values fixed.
    """
    return deliver_as(Eigh, "linalg.eigh", _eigh(input, UPLO), out)


def eigh_ex(input: Tensor, UPLO: str = "L", *, check_errors: bool = False, out: Outs = None) -> EigenEx:
    """`eigh` that returns `(eigenvalues, eigenvectors, info)` instead of raising."""
    return deliver_as(EigenEx, "linalg.eigh_ex", _eigh_ex(input, UPLO, check_errors), out)


def eigvalsh(input: Tensor, UPLO: str = "L", *, out: Out = None) -> Tensor:
    """The eigenvalues of `eigh`, without the cost of the vectors."""
    return deliver("linalg.eigvalsh", _eigvalsh(input, UPLO), out)


routes.column_major(_eigh)
