"""The eigendecomposition of Hermitian matrices."""

from typing import Any

import torch
from torch import Tensor

from .._dispatch import native
from .._dispatch.autograd import Call
from .._dispatch.failure import ANY_PHASE, PLAIN, Fallible, ex_arguments
from .._dispatch.operator import Run, operator
from .._dispatch.ownership import owns
from .._dispatch.primitive import Spec, Tensors
from . import spectrum
from .algebra import H, diagonal, hermitian_part, mm, spare_unused, total
from .checks import check_choice, check_square
from .handover import by_aten, lower_hermitian, one_by_one_on_failure
from .results import EigenEx, Out, Outs, deliver, deliver_all, torch_types

_ONLY_VALUES = 1  # a flag of csrc/kernels/eigh.h


def _large_eigh(A: Tensor) -> Tensors:
    L, V, info = one_by_one_on_failure(torch.linalg.eigh, A)
    return L, spectrum.orient(V)[0], info


class _Eigh(Fallible):
    """With P = V^H dA V and F the inverse gaps: dL = diag P and dV = V (F * P) (Giles, "Collected matrix
    derivative results", 2008). Then the pivots are turned back to the real axis."""

    schema = "_linalg_eigh(Tensor A, str caller, int mode) -> (Tensor, Tensor, Tensor)"
    ranks = (2,)
    output_ranks = saved_ranks = (1, 2)

    def specs(self, A: Tensor, *_: Any) -> list[Spec]:
        return [(A.shape[-1:], A.dtype.to_real()), (A.shape[-2:], A.dtype), ((), torch.int32)]

    def attempt(self, flags: int, A: Tensor) -> Tensors:
        n = A.shape[-1]
        if owns(n, n) and (backend := native.backend_for(A)):
            L, V, _, info = native.run(backend, "eigh", flags, A)
            return L, V, info
        return by_aten(_large_eigh, A, lower_hermitian)

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return outputs[:2]

    def jvp(self, call: Call, dA: Tensor) -> Tensors:
        L, V = call.saved
        P = mm(H(V), hermitian_part(dA), V)
        dV = mm(V, spectrum.inverse_gaps(L) * P)
        if spectrum.has_phase(V):
            dV = dV - V * spectrum.phase_drift(V, dV)
        return diagonal(P).real.clone(), dV

    def vjp(self, call: Call, gL: Tensor | None, gV: Tensor | None) -> Tensors:
        (L, V), (caller, mode) = call.saved, call.options
        fused = spectrum.fused_backward("eigh_backward", caller if mode == PLAIN else "", (V, L), (gV, gL))
        if fused is not None:
            return (fused,)
        turning = None
        if gV is not None:
            if spectrum.has_phase(V):
                sensitivity = spectrum.phase_sensitivity(V, gV)
                if mode == PLAIN:
                    spectrum.check_phase(caller, sensitivity, gV)
                gV = gV + spectrum.pivot_cotangent(V, sensitivity)
            turning = mm(V, spectrum.inverse_gaps(L) * mm(H(V), gV))
        stretching = None if gL is None else V * gL.unsqueeze(-2)
        return (spare_unused(hermitian_part(mm(total(turning, stretching), H(V))), (gL, 1), (gV, 2)),)


class _Eigvalsh(spectrum.ValuesOnly):
    schema = "_linalg_eigvalsh(Tensor A, str caller, int mode) -> (Tensor, Tensor)"

    def attempt(self, flags: int, A: Tensor) -> Tensors:
        n = A.shape[-1]
        if owns(n, n) and (backend := native.backend_for(A)):
            L, _, _, info = native.run(backend, "eigh", flags | _ONLY_VALUES, A)
            return L, info
        return by_aten(
            lambda A: one_by_one_on_failure(lambda A: (torch.linalg.eigvalsh(A),), A), A, lower_hermitian
        )


EIGH = _Eigh()
_EIGVALSH = _Eigvalsh(EIGH)


def _lower(op: str, A: Tensor, UPLO: str) -> Tensor:
    """A view of A that holds the chosen triangle as its lower one."""
    check_square(op, A)
    if UPLO == "L":
        return A
    check_choice(op, "UPLO", UPLO if UPLO not in ("l", "u") else UPLO.upper(), ("L", "U"))
    return A if UPLO == "l" else H(A)


@operator('linalg_eigh(Tensor self, str UPLO="L") -> (Tensor eigenvalues, Tensor eigenvectors)')
def _eigh(run: Run, A: Tensor, UPLO: str) -> Tensors:
    return run(EIGH, _lower("linalg.eigh", A, UPLO), "linalg.eigh", PLAIN)[:2]


@operator(
    'linalg_eigh_ex(Tensor self, str UPLO="L", *, bool check_errors=False)'
    " -> (Tensor eigenvalues, Tensor eigenvectors, Tensor info)"
)
def _eigh_ex(run: Run, A: Tensor, UPLO: str, check_errors: bool) -> Tensors:
    return run(EIGH, _lower("linalg.eigh_ex", A, UPLO), *ex_arguments("linalg.eigh_ex", check_errors))


@operator('linalg_eigvalsh(Tensor self, str UPLO="L") -> Tensor')
def _eigvalsh(run: Run, A: Tensor, UPLO: str) -> Any:
    return _EIGVALSH.values(run, _lower("linalg.eigvalsh", A, UPLO), "linalg.eigvalsh", ANY_PHASE)


def eigh(input: Tensor, UPLO: str = "L", *, out: Outs = None) -> Any:
    """`(eigenvalues, eigenvectors)` of Hermitian matrices, of which only the triangle `UPLO` is read.

    The values ascend. Each vector has unit length and a real, positive pivot. A non-finite matrix raises
    `LinAlgError`. Derivatives hold the rotation among the vectors of tied values fixed.
    """
    return torch_types.linalg_eigh(deliver_all("linalg.eigh", _eigh(input, UPLO), out))


def eigh_ex(input: Tensor, UPLO: str = "L", *, check_errors: bool = False, out: Outs = None) -> EigenEx:
    """`eigh` that returns `(eigenvalues, eigenvectors, info)` instead of raising."""
    return EigenEx(*deliver_all("linalg.eigh_ex", _eigh_ex(input, UPLO, check_errors), out))


def eigvalsh(input: Tensor, UPLO: str = "L", *, out: Out = None) -> Tensor:
    """The eigenvalues of `eigh`, without the cost of the vectors."""
    return deliver("linalg.eigvalsh", _eigvalsh(input, UPLO), out)
