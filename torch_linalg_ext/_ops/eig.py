"""The eigendecomposition of general matrices."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch import routes, thread
from .._dispatch.autograd import Call
from .._dispatch.checks import check_alike, check_square
from .._dispatch.failure import PLAIN, Policy
from .._dispatch.inspection import are_unwatched
from .._dispatch.kernel import Kernel, Tensors
from .._dispatch.operator import Run, fallible_operator, operator
from .._dispatch.primitive import on_batches
from .._dispatch.private import is_subclass_like
from .._dispatch.replay import then
from .._dispatch.results import Out, Outs, deliver, deliver_as, result_type
from .._dispatch.unused import spare_unused
from .._fallbacks.eig import large_eig, large_eigvals
from .._fallbacks.gaps import gaps
from .._fallbacks.handover import by_aten, nan_of
from .._formulas import spectrum
from .._formulas.algebra import H, conj, diagonal, eye, mm
from .._formulas.decomposition import Decomposition, ValuesOnly, fused_backward, holds_ties
from .._formulas.higher_order import Basis, checked_gradient, checked_tangent
from .._formulas.left_vectors import judge
from .._formulas.parting import parted_in_the_plane, stirred_general
from .._formulas.refinement import newton_step
from .._formulas.taps import keep_tap, tap_operands
from .._formulas.ties import Ties, size_of_terms, unresolved
from .._formulas.turns import gradient_in_basis, tangent_in_basis
from .eigh import EigenEx, EigenvaluesEx
from .solve import invert_quietly

_BACKWARD = Kernel("eig_backward")


def _real_inner_products(V: Tensor, X: Tensor) -> Tensor:
    return (conj(V) * X).real.sum(-2, keepdim=True)


def _left_vectors(L: Tensor, V: Tensor) -> tuple[Tensor, Ties]:
    """V^-1 and the ties. Sorting has shuffled V's columns, so elimination fills the inverse's zero blocks.
    Left in, that noise would lend the large values' level to the small ones, and so tie them. No number of
    Newton's steps removes it, but only noise still shrinks in the second."""
    inverse = invert_quietly(V)
    inverse = inverse + newton_step(V, inverse)
    known = inverse.detach()
    step = newton_step(V.detach(), known)
    return judge(L, V, inverse + torch.where(2 * (known + step).abs() < known.abs(), -known, step))


@operator(
    "linalg_eig_backward(Tensor? gL, Tensor? gV, Tensor L, Tensor V, bool check_phase=True) -> Tensor",
    widened=(),
)
def _eig_backward(
    _: Run, gL: Tensor | None, gV: Tensor | None, L: Tensor, V: Tensor, check_phase: bool
) -> Any:
    _check_backward(gL, gV, L, V)
    return _adjoint_of_any(check_phase, gL, gV, L, V, None)


def _adjoint_of_any(check_phase: bool, *operands: Tensor | None) -> Any:
    check_phase = check_phase and not any(x is not None and is_subclass_like(x) for x in operands)
    return on_batches(lambda *parts: _adjoint(check_phase, *parts), (1, 2, 1, 2, 2), *operands)


def _adjoint(check_phase: bool, gL: Any, gV: Tensor | None, L: Tensor, V: Tensor, Y: Tensor | None) -> Any:
    """The adjoint of `_Eig.jvp`: gA = V^-H (diag gL + conj(F) * V^H gV) V^H, once gV has lost what the
    vectors' length and pivots hold fixed. Y is the cotangent of the tap."""
    if gL is None and gV is None:
        return torch.zeros_like(V, memory_format=torch.contiguous_format)
    checked_op, with_values = "linalg.eig" if check_phase else "", gL is not None and gV is not None
    if are_unwatched(gL, gV, L, V, Y) and (
        fused := fused_backward(_BACKWARD, 0, "eig", checked_op, with_values, (V, L, gV, gL, Y))
    ):
        return fused[0]
    left, rounding = _left_vectors(L, V)
    if gV is None:
        gA = checked_gradient(mm(H(left), gL.unsqueeze(-1) * H(V)), gL, Basis("eig", L, left, V))
    else:
        along = (conj(V) * gV).sum(-2, keepdim=True)
        free = gV - V * along.real
        if spectrum.has_phase(V):
            if check_phase:
                spectrum.check_phase("linalg.eig", along.imag, gV)
            free = free + spectrum.pivot_cotangent(V, along.imag)
        X = torch.where(eye(L.real, L.shape[-1]) > 0, along, mm(H(V), free))
        M = gradient_in_basis("eig", rounding, X, size_of_terms(V, free), L, gL, *tap_operands(Y, V, left))
        gA = mm(H(left), mm(M, H(V)))
    given = [(g, rank) for g, rank in ((gL, 1), (gV, 2)) if g is not None]
    return spare_unused(gA, 2, given)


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


class _Eig(Decomposition):
    """With P = V^-1 dA V and F the inverse gaps: dL = diag P and dV = V (F * P) (Boeddeker et al., "On the
    computation of complex-valued gradients...", 2017). Then the vectors are brought back to unit length,
    and their pivots to the real axis."""

    schema = "_linalg_eig(Tensor A, str caller, int mode) -> (Tensor, Tensor, Tensor)"
    kernel = Kernel("eig", "vectors")
    saved_ranks = (1, 2, 2)
    name = "eig"
    spares_unused = False  # `_adjoint` does

    def by_aten(self, A: Tensor) -> Tensors:
        return by_aten(large_eig, A)

    def held_pairs(self, call: Call) -> tuple[Tensor, Basis]:
        L, V, *_ = call.saved
        left, rounding = _left_vectors(L, V)
        return unresolved(L, rounding.tolerance), Basis("eig", L, left, V)

    def values_jvp(self, call: Call, dA: Tensor) -> Any:
        L, V, *_ = call.saved
        left, _ = _left_vectors(L, V)
        return (left.mT * mm(dA.to(V.dtype), V)).sum(-2)

    def jvp(self, call: Call, dA: Tensor) -> Tensors:
        (L, V, *_), (lost, basis) = call.saved, self.held_pairs(call)
        dA = dA.to(V.dtype)
        P = mm(basis.left, dA, V)
        dV = mm(V, tangent_in_basis("eig", P, gaps(L), lost, held=holds_ties(call)))
        dV = dV - V * _real_inner_products(V, dV)
        if spectrum.has_phase(V):
            dV = dV - V * spectrum.phase_drift(V, dV)
        return checked_tangent(diagonal(P).clone(), dA, basis), dV

    def values_vjp(self, call: Call, g: Tensor) -> Any:
        return self._gradient(call, g, None)

    def vjp(self, call: Call, gL: Any, gV: Tensor | None, Y: Tensor | None = None) -> Tensors:
        return self.vjp_of_values(call, gL) if gV is None else (self._gradient(call, gL, gV, Y),)

    def _gradient(self, call: Call, gL: Tensor | None, gV: Tensor | None, Y: Tensor | None = None) -> Any:
        adjoint: Any = _adjoint if call.unwatched else _adjoint_of_any
        gA = adjoint(call.options[-1] == PLAIN, gL, gV, *call.saved[:2], Y)
        return gA if call.dtypes[0].is_complex else gA.real


class _PartedEig(_Eig):
    schema = "_linalg_parted_eig(Tensor A, str caller, int mode) -> (Tensor, Tensor, Tensor)"
    kernel = Kernel("eig", "vectors", "parted")

    def by_aten(self, A: Tensor) -> Tensors:
        L, V, info = super().by_aten(A)
        return parted_in_the_plane(L), stirred_general(L, V, A.dtype), info


class _TappedEig(_Eig):
    """Its third output is the tap. The derivatives are those of the primitive without it."""

    schema = "_linalg_tapped_eig(Tensor A, str caller, int mode) -> (Tensor, Tensor, Tensor, Tensor)"
    kernel = Kernel("eig", "vectors", "tap")

    def __init__(self, untapped: _Eig, parted: "_TappedEig | None" = None) -> None:
        self._untapped = untapped
        super().__init__(parted)

    def by_aten(self, A: Tensor) -> Tensors:
        L, V, info = self._untapped.by_aten(A)
        return L, V, torch.zeros_like(V), info

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return super().save(operands, (*outputs[:2], outputs[-1]))

    def jvp(self, call: Call, dA: Tensor) -> Tensors:
        dL, dV = self._untapped.jvp(call, dA)
        return dL, dV, torch.zeros_like(dV)

    def vjp(self, call: Call, gL: Any, gV: Tensor | None, Y: Tensor | None = None) -> Tensors:
        return self._untapped.vjp(call, gL, gV, Y)


class _PartedTappedEig(_TappedEig):
    schema = _TappedEig.schema.replace("tapped", "parted_tapped")
    kernel = Kernel("eig", "vectors", "tap", "parted")


class _Eigvals(ValuesOnly):
    schema = "_linalg_eigvals(Tensor A, str caller, int mode) -> (Tensor, Tensor)"
    kernel = Kernel("eig")

    def by_aten(self, A: Tensor) -> Tensors:
        return by_aten(large_eigvals, A)


_PARTED = _PartedEig()
_EIG = _Eig(_PARTED)
_TAPPED = _TappedEig(_EIG, _PartedTappedEig(_PARTED))
_EIGVALS = _Eigvals(_EIG)


def _decompose(run: Run, op: str, policy: Policy, A: Tensor) -> Tensors:
    check_square(op, A)
    if not torch.is_grad_enabled() or torch.is_inference_mode_enabled() or are_unwatched(A):
        return run(_EIG, A, *policy)
    L, V, tap, info = run(_TAPPED, A, *policy)
    then(keep_tap, V, tap)
    return L, V, info


_eig, _eig_ex = fallible_operator(
    "linalg_eig(Tensor self) -> (Tensor eigenvalues, Tensor eigenvectors)", _decompose
)


def _values(run: Run, op: str, policy: Policy, A: Tensor) -> Tensors:
    check_square(op, A)
    return _EIGVALS.with_info(run, A, policy)


_eigvals, _eigvals_ex = fallible_operator("linalg_eigvals(Tensor self) -> (Tensor eigenvalues)", _values)


@result_type("linalg_eig")
class Eig(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


def eig(input: Tensor, *, out: Outs = None) -> Eig:
    """`(eigenvalues, eigenvectors)` of square matrices; both are complex.

    The values ascend by real part, and a conjugate pair is adjacent with the positive imaginary part first.
    Each vector has unit length and a real, positive pivot. A non-finite matrix raises `LinAlgError`.
    A defective matrix has NaN derivatives, unless its cotangent is zero. A derivative at tied values is
    right, or NaN with a `TieWarning`. For that of `V f(L) V^-1`, pass V itself to our `inv` or `solve`.
    """
    return deliver_as(Eig, "linalg.eig", _eig(input), out)


def eig_ex(input: Tensor, *, check_errors: bool = False, out: Outs = None) -> EigenEx:
    """`eig` that returns `(eigenvalues, eigenvectors, info)` instead of raising."""
    return deliver_as(EigenEx, "linalg.eig_ex", _eig_ex(input, check_errors), out)


def eigvals(input: Tensor, *, out: Out = None) -> Tensor:
    """The eigenvalues of `eig`, without the cost of the vectors."""
    return deliver("linalg.eigvals", _eigvals(input), out)


def eigvals_ex(input: Tensor, *, check_errors: bool = False, out: Outs = None) -> EigenvaluesEx:
    """`eigvals` that returns `(eigenvalues, info)` instead of raising."""
    return deliver_as(EigenvaluesEx, "linalg.eigvals_ex", _eigvals_ex(input, check_errors), out)


def eigvals_by_torch(A: Tensor) -> Tensor:
    """Torch's, which is given no NaN: it would corrupt memory. Such a matrix has NaN for its values."""
    finite = A.isfinite().flatten(-2).all(-1, keepdim=True)
    with thread.on_torch():
        values = torch.linalg.eigvals(torch.where(finite.unsqueeze(-1), A, 0))
    return torch.where(finite, values, nan_of(values))


@routes.alias("linalg_eigvals", level="above autograd")
def _routed_eigvals(run: Run, A: Tensor) -> Any:
    try:
        return _eigvals.body(run, A)
    except routes.Failed:
        return eigvals_by_torch(A)


routes.column_major(_eig)
