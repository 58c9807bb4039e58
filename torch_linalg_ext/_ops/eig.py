"""The eigendecomposition of general matrices."""

from typing import Any

import torch
from torch import Tensor

from .._dispatch import native
from .._dispatch.autograd import Call
from .._dispatch.failure import ANY_PHASE, PLAIN, Fallible, ex_arguments, per_matrix
from .._dispatch.operator import Run, operator
from .._dispatch.ownership import owns
from .._dispatch.primitive import Spec, Tensors, on_batches
from .._dispatch.private import is_subclass_like
from . import spectrum
from .algebra import H, conj, diagonal, eye, mm, spare_unused, total
from .checks import check_alike, check_square
from .eig_by_aten import large_eig, large_eigvals
from .handover import by_aten
from .results import EigenEx, Out, Outs, deliver, deliver_all, torch_types
from .solve import invert_quietly

_ONLY_VALUES = 1  # a flag of csrc/kernels/eig.h


def _left_vectors(L: Tensor, V: Tensor) -> Any:
    """V^-1, or NaN where the eigenvectors are numerically dependent and so have no derivative.

    The norm of a row of V^-1 is its eigenvalue's condition number. The vectors are dependent if that is
    near 1 / ulp, or if it exceeds 1 / sqrt(ulp) at a tie, as it does for a Jordan block of any scale.
    """
    inverse = invert_quietly(V)
    ulp = torch.finfo(V.dtype).eps
    condition = spectrum.squared_modulus(inverse.detach()).sum(-1).sqrt()
    tied = ((spectrum.inverse_gaps(L.detach()) == 0) & (eye(condition, L.shape[-1]) == 0)).any(-1)
    dependent = (condition * spectrum.tie_ratio(L) >= 1) | (tied & (condition > ulp**-0.5))
    return inverse * per_matrix(torch.where(dependent.any(-1), torch.nan, condition.new_ones(())), 2)


def _real_inner_products(V: Tensor, X: Tensor) -> Tensor:
    return (conj(V) * X).real.sum(-2, keepdim=True)


@operator(
    "linalg_eig_backward(Tensor? gL, Tensor? gV, Tensor L, Tensor V, bool check_phase=True) -> Tensor",
    widened=(),
)
def _eig_backward(
    _: Run, gL: Tensor | None, gV: Tensor | None, L: Tensor, V: Tensor, check_phase: bool
) -> Any:
    _check_backward(gL, gV, L, V)
    operands = (gL, gV, L, V)
    check_phase = check_phase and not any(x is not None and is_subclass_like(x) for x in operands)
    return on_batches(lambda *parts: _adjoint(check_phase, *parts), (1, 2, 1, 2), *operands)


def _adjoint(check_phase: bool, gL: Tensor | None, gV: Tensor | None, L: Tensor, V: Tensor) -> Any:
    """The adjoint of `_Eig.jvp`: gA = V^-H (diag gL + conj(F) * V^H gV) V^H, once gV has lost what the
    vectors' length and pivots hold fixed."""
    if gL is None and gV is None:
        return torch.zeros_like(V, memory_format=torch.contiguous_format)
    fused = spectrum.fused_backward("eig_backward", "linalg.eig" if check_phase else "", (V, L), (gV, gL))
    if fused is not None:
        return fused
    turning = None
    if gV is not None:
        free = gV - V * _real_inner_products(V, gV)
        if spectrum.has_phase(V):
            sensitivity = spectrum.phase_sensitivity(V, gV)
            if check_phase:
                spectrum.check_phase("linalg.eig", sensitivity, gV)
            free = free + spectrum.pivot_cotangent(V, sensitivity)
        turning = mm(conj(spectrum.inverse_gaps(L)) * mm(H(V), free), H(V))
    stretching = None if gL is None else gL.unsqueeze(-1) * H(V)
    return spare_unused(mm(H(_left_vectors(L, V)), total(turning, stretching)), (gL, 1), (gV, 2))


def _check_backward(gL: Tensor | None, gV: Tensor | None, L: Tensor, V: Tensor) -> None:
    op = "linalg.eig_backward"
    check_square(op, V, "V")
    if not V.is_complex():
        raise RuntimeError(f"{op}: V must be complex, but got {V.dtype}")
    for name, x, shape in (("L", L, V.shape[:-1]), ("gL", gL, V.shape[:-1]), ("gV", gV, V.shape)):
        if x is not None:
            check_alike(op, "V", V, name, x)
            if x.shape != shape:
                raise RuntimeError(f"{op}: {name} must have shape {tuple(shape)}, but got {tuple(x.shape)}")


class _Eig(Fallible):
    """With P = V^-1 dA V and F the inverse gaps: dL = diag P and dV = V (F * P) (Boeddeker et al., "On the
    computation of complex-valued gradients...", 2017). Then the vectors are brought back to unit length,
    and their pivots to the real axis."""

    schema = "_linalg_eig(Tensor A, str caller, int mode) -> (Tensor, Tensor, Tensor)"
    ranks = (2,)
    output_ranks = saved_ranks = (1, 2)

    def specs(self, A: Tensor, *_: Any) -> list[Spec]:
        dtype = A.dtype.to_complex()
        return [(A.shape[-1:], dtype), (A.shape[-2:], dtype), ((), torch.int32)]

    def attempt(self, flags: int, A: Tensor) -> Tensors:
        n = A.shape[-1]
        if owns(n, n) and (backend := native.backend_for(A)):
            L, V, _, info = native.run(backend, "eig", flags, A)
            return L, V, info
        return by_aten(large_eig, A)

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return outputs[:2]

    def jvp(self, call: Call, dA: Tensor) -> Tensors:
        L, V = call.saved
        P = mm(_left_vectors(L, V), dA.to(V.dtype), V)
        dV = mm(V, spectrum.inverse_gaps(L) * P)
        dV = dV - V * _real_inner_products(V, dV)
        if spectrum.has_phase(V):
            dV = dV - V * spectrum.phase_drift(V, dV)
        return diagonal(P).clone(), dV

    def vjp(self, call: Call, gL: Tensor | None, gV: Tensor | None) -> Tensors:
        gA = _eig_backward.op(gL, gV, *call.saved, call.options[-1] == PLAIN)
        return (gA if call.dtypes[0].is_complex else gA.real,)


class _Eigvals(spectrum.ValuesOnly):
    schema = "_linalg_eigvals(Tensor A, str caller, int mode) -> (Tensor, Tensor)"

    def attempt(self, flags: int, A: Tensor) -> Tensors:
        n = A.shape[-1]
        if owns(n, n) and (backend := native.backend_for(A)):
            L, _, _, info = native.run(backend, "eig", flags | _ONLY_VALUES, A)
            return L, info
        return by_aten(large_eigvals, A)


_EIG = _Eig()
_EIGVALS = _Eigvals(_EIG)


@operator("linalg_eig(Tensor self) -> (Tensor eigenvalues, Tensor eigenvectors)")
def _eig(run: Run, A: Tensor) -> Tensors:
    check_square("linalg.eig", A)
    return run(_EIG, A, "linalg.eig", PLAIN)[:2]


@operator(
    "linalg_eig_ex(Tensor self, *, bool check_errors=False)"
    " -> (Tensor eigenvalues, Tensor eigenvectors, Tensor info)"
)
def _eig_ex(run: Run, A: Tensor, check_errors: bool) -> Tensors:
    check_square("linalg.eig_ex", A)
    return run(_EIG, A, *ex_arguments("linalg.eig_ex", check_errors))


@operator("linalg_eigvals(Tensor self) -> Tensor")
def _eigvals(run: Run, A: Tensor) -> Any:
    check_square("linalg.eigvals", A)
    return _EIGVALS.values(run, A, "linalg.eigvals", ANY_PHASE)


def eig(input: Tensor, *, out: Outs = None) -> Any:
    """`(eigenvalues, eigenvectors)` of square matrices; both are complex.

    The values ascend by real part, and a conjugate pair is adjacent with the positive imaginary part first.
    Each vector has unit length and a real, positive pivot. A non-finite matrix raises `LinAlgError`.
    A defective matrix has NaN derivatives, unless its cotangent is zero.
    """
    return torch_types.linalg_eig(deliver_all("linalg.eig", _eig(input), out))


def eig_ex(input: Tensor, *, check_errors: bool = False, out: Outs = None) -> EigenEx:
    """`eig` that returns `(eigenvalues, eigenvectors, info)` instead of raising."""
    return EigenEx(*deliver_all("linalg.eig_ex", _eig_ex(input, check_errors), out))


def eigvals(input: Tensor, *, out: Out = None) -> Tensor:
    """The eigenvalues of `eig`, without the cost of the vectors."""
    return deliver("linalg.eigvals", _eigvals(input), out)
