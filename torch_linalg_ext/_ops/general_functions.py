"""The principal square root and logarithm of general matrices, f(A) = V f(T) W^H.

Both commute with the conjugate transpose, so the adjoint of a derivative D is G -> D(G^H)^H (Higham and
Relton, "Estimating the condition number of the Frechet derivative of a matrix function", 2014).
"""

from typing import Any

import torch
from torch import Tensor

from .._dispatch.autograd import Call
from .._dispatch.checks import check_square
from .._dispatch.failure import INFO_OUTSIDE_DOMAIN, QUIET, QUIET_EX, Fallible, Policy
from .._dispatch.kernel import Kernel, Spec, Tensors
from .._dispatch.operator import Run, fallible_operator
from .._dispatch.primitive import Primitive
from .._dispatch.results import Out, Outs, deliver, deliver_as
from .._dispatch.shapes import per_matrix
from .._fallbacks import schur_factor
from .._fallbacks.grading import can_widen, is_single
from .._fallbacks.handover import nan_of
from .._fallbacks.precision import widened
from .._formulas.algebra import H, diagonal, mm, total
from .._formulas.schur import Form, form_of, fragile_forms, from_basis, in_basis, is_from_double
from .._formulas.singular_equations import refusing_singular, residual_of, solve_triangular
from .sylvester import SYLVESTER, ResultEx

_LOG, _LOG_DERIVATIVE = Kernel("schur_log"), Kernel("schur_log", "derivative")
_WORST_ERROR = 2**-8


class _SchurRoot(Primitive):
    schema = "_linalg_schur_root(Tensor T, Tensor V, Tensor W, bool real) -> (Tensor, Tensor)"
    kernel = Kernel("schur_sqrt")
    differentiable = False

    def by_aten(self, T: Tensor, V: Tensor, W: Tensor, real: bool) -> Tensors:
        return schur_factor.sqrt(T, V, W, real)


SCHUR_ROOT = _SchurRoot()


def _blocks(diagonal: Tensor, corner: Tensor | None = None) -> Tensor:
    """[[diagonal, corner], [0, diagonal]]."""
    if corner is not None:
        diagonal = diagonal.expand(corner.shape)
    zeros = torch.zeros_like(diagonal)
    top = torch.cat([diagonal, zeros if corner is None else corner], -1)
    return torch.cat([top, torch.cat([zeros, diagonal], -1)], -2)


def _adjoint(x: Tensor) -> Tensor:
    """x^H as a gradient, which must not be a lazy conjugate: vmap cannot take its imaginary part."""
    return H(x).clone() if x.is_complex() else x.mT


class _DoubledForm(Primitive):
    """The Schur form of [[A, F / ratio], [0, A]], given A's, and the ratio that brings F to A's scale."""

    schema = (
        "_linalg_doubled_form(Tensor F, Tensor T, Tensor V, Tensor W) -> (Tensor, Tensor, Tensor, Tensor)"
    )
    ranks = (2,) * 4
    differentiable = False

    def specs(self, F: Tensor, T: Tensor, *_: Tensor) -> list[Spec]:
        doubled: Spec = [2 * size for size in T.shape[-2:]], T.dtype
        return [doubled, doubled, doubled, ((1, 1), T.dtype.to_real())]

    def compute(self, *operands: Tensor) -> Tensors:
        F, T, V, W = torch.broadcast_tensors(*operands)
        corner = mm(H(W), F.to(T.dtype), V)
        ratio = corner.abs().sum((-2, -1), keepdim=True) / T.abs().sum((-2, -1), keepdim=True)
        ratio = torch.where((ratio > 0) & ratio.isfinite(), ratio, 1)
        return _blocks(T, corner / ratio), _blocks(V), _blocks(W), ratio


_DOUBLED_FORM = _DoubledForm()


def _derivative_of_log(T: Tensor, E: Tensor) -> Tensors:
    return _LOG_DERIVATIVE(0, T, E) or schur_factor.log(T, E)


class _LogDerivative(Primitive):
    """The derivative of log at A in the direction E."""

    schema = "_linalg_log_derivative(Tensor A, Tensor E, Tensor T, Tensor V, Tensor W) -> Tensor"
    ranks = (2,) * 5

    def specs(self, A: Tensor, *_: Any) -> list[Spec]:
        return [(A.shape[-2:], A.dtype)]

    def compute(self, A: Tensor, E: Tensor, *factors: Tensor) -> Tensors:
        form, E = Form(*factors), E.expand(*self.batch_shape((A, E)), *E.shape[-2:])
        return in_basis(form, E, form, lambda E: _derivative_of_log(form.T, E))[:1]

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands

    def second(self, A: Tensor, E: Tensor, F: Tensor, *factors: Tensor) -> Tensor:
        """The second derivative in the directions E and F: a corner of the first at [[A, F], [0, A]]
        (Higham and Relton, "Higher order Frechet derivatives of matrix functions...", 2014)."""
        n, (*doubled, ratio) = A.shape[-1], _DOUBLED_FORM(F, *factors)
        (D,) = self(_blocks(A, F / ratio), _blocks(E), *doubled)
        return D.narrow(-2, 0, n).narrow(-1, n, n) * ratio

    def jvp(self, call: Call, dA: Tensor | None, dE: Tensor | None, *_: None) -> Tensors:
        A, E, *factors = call.saved
        bending = None if dA is None else self.second(A, E, dA, *factors)
        return (total(bending, None if dE is None else self(A, dE, *factors)[0]),)

    def vjp(self, call: Call, g: Tensor) -> Tensors:
        A, E, *factors = call.saved
        gA = _adjoint(self.second(A, E, H(g), *factors)) if call.needed[0] else None
        return gA, _adjoint(self(A, H(g), *factors)[0]) if call.needed[1] else None


_DERIVATIVE_OF_LOG = _LogDerivative()


class _OfSchurForm(Fallible):
    """f(A), given A and its Schur form."""

    ranks = saved_ranks = (2,) * 4
    output_ranks = (2,)
    excluded: str
    defined_at_zero = False  # if so, a tiny eigenvalue need not be refused, and is kept

    def specs(self, A: Tensor, *_: Any) -> list[Spec]:
        return [(A.shape[-2:], A.dtype), ((), torch.int32)]

    def of_factor(self, flags: int, form: Form, real: bool) -> Tensors:
        raise NotImplementedError

    def planned(self, flags: int, args: tuple[Any, ...]) -> Tensors:
        form = Form(*args[1:])
        F, info = self.of_factor(flags, form, not args[0].is_complex())
        return from_basis(form, F, form, args[0].dtype), info

    def moved_by(self, T: Tensor, F: Tensor, E: Tensor) -> Any:
        """About how far F = f(T) moves when E is added to T."""
        raise NotImplementedError

    def _is_lost(self, X: Tensor, A: Tensor, *factors: Tensor) -> Tensor:
        """The form is exact for a matrix that differs from A by its residual, so the derivative in that
        direction is X's error. Terms that cancel in V f(T) W^H add their rounding."""
        T, V, W = form = Form(*factors)
        F = self.of_factor(0, form, False)[0]
        error = from_basis(form, self.moved_by(T, F, residual_of(A, form)), form, X.dtype).abs()
        error = error + torch.finfo(X.dtype).eps * mm(V.abs(), F.abs(), W.abs().mT)
        return error.amax((-2, -1)) > _WORST_ERROR * X.abs().amax((-2, -1))

    def checked(self, outputs: Tensors, args: tuple[Any, ...], may_wait: bool) -> Tensors:
        """Where a fragile form has spoiled the result, finds it again in double precision, or fails it."""
        (X, info), (A, T, V, W) = outputs, args
        fragile = fragile_forms(A, T, torch.finfo(A.dtype).eps)
        if fragile is None or (may_wait and not fragile.any()):
            return outputs
        info = torch.zeros_like(fragile, dtype=torch.int32) if info is None else info
        if not (A.is_cpu or may_wait):
            lost = fragile & (info == 0) & self._is_lost(X, *args)
            return X.masked_fill(per_matrix(lost, 2), nan_of(X)), info + lost
        if is_from_double(A):  # then only balancing can magnify its rounding, unless that was too little too
            beyond = fragile_forms(A, T, torch.finfo(torch.float64).eps)
            fragile = fragile & ((V != W).any((-2, -1)) | (False if beyond is None else beyond))
        lost = fragile & (info == 0)
        if not (A.is_cuda and is_single(A)):  # which has had no second try yet
            lost = lost.masked_scatter(lost, self._is_lost(*(x[lost] for x in (X, *args))))
        if not lost.any():
            return outputs
        better, codes = X[lost].fill_(nan_of(X)), info[lost] + 1
        if is_single(A) and can_widen(A):
            better, codes = self.body(lambda op, *args: op.compute(*args), "", QUIET_EX, widened(A[lost]))
        return X.masked_scatter(per_matrix(lost, 2), better.to(X.dtype)), info.masked_scatter(lost, codes)

    def explain(self, code: int, A: Tensor) -> str:
        if code == INFO_OUTSIDE_DOMAIN:
            negative = "" if A.is_complex() else ", or real and negative"
            return f"the input matrix has an eigenvalue that is {self.excluded}{negative}"
        return self.cause(code)

    def vjp(self, call: Call, g: Tensor) -> Tensors:
        return (_adjoint(self.jvp(call, H(g))[0]),)

    def body(self, run: Run, op: str, policy: Policy, A: Tensor) -> Tensors:
        check_square(op, A)
        return run(self, A, *form_of(run, A, as_given=self.defined_at_zero), *policy)


class _Sqrt(_OfSchurForm):
    schema = (
        "_linalg_matrix_sqrt(Tensor A, Tensor T, Tensor V, Tensor W, str caller, int mode)"
        " -> (Tensor, Tensor)"
    )
    excluded = "zero and defective"
    defined_at_zero = True

    def of_factor(self, flags: int, form: Form, real: bool) -> Tensors:
        return SCHUR_ROOT.planned(flags, (*form, real))

    def moved_by(self, T: Tensor, F: Tensor, E: Tensor) -> Any:
        # An eigenvalue that is less than its own error moves the root by the root of that error.
        U = F + ((diagonal(E).abs() + diagonal(T).abs()).sqrt() - diagonal(F).abs()).diag_embed()
        return solve_triangular(U, U, E, (False,) * 3)[0]

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return outputs[0], *operands[1:]

    def jvp(self, call: Call, dA: Tensor, *_: None) -> Tensors:
        # X X = A, so X dX + dX X = dA.
        X, T, V, W = call.saved
        form = Form(SCHUR_ROOT(T, V, W, False)[0], V, W)
        return SYLVESTER(X, X, dA, *form, *form, False, False, False, *QUIET)[:1]


class _Log(_OfSchurForm):
    schema = (
        "_linalg_matrix_log(Tensor A, Tensor T, Tensor V, Tensor W, str caller, int mode) -> (Tensor, Tensor)"
    )
    excluded = "zero"

    def of_factor(self, flags: int, form: Form, real: bool) -> Tensors:
        return _LOG(flags | _LOG.bits["real"] * real, form.T, None) or schur_factor.log(form.T, None, real)

    def moved_by(self, T: Tensor, F: Tensor, E: Tensor) -> Any:
        return _derivative_of_log(T, E)[0]

    def checked(self, outputs: Tensors, args: tuple[Any, ...], may_wait: bool) -> Tensors:
        """A is singular if the equation A x + x 0 = c is."""
        A, form = args[0], Form(*args[1:])
        zero, one = form.T.new_zeros(1, 1), form.T.new_ones(1, 1)
        outputs = refusing_singular(outputs, A, zero, form, Form(zero, one, one), (False,) * 3, may_wait)
        return super().checked(outputs, args, may_wait)

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands

    def jvp(self, call: Call, dA: Tensor, *_: None) -> Tensors:
        A, *factors = call.saved
        return _DERIVATIVE_OF_LOG(A, dA, *factors)


_sqrt, _sqrt_ex = fallible_operator("linalg_matrix_sqrt(Tensor A) -> Tensor result", _Sqrt().body)
_log, _log_ex = fallible_operator("linalg_matrix_log(Tensor A) -> Tensor result", _Log().body)


def matrix_sqrt(A: Tensor, *, out: Out = None) -> Tensor:
    """The principal square root of square matrices: the one whose eigenvalues have real parts of at least 0.

    It is real if A is. A negative eigenvalue has a positive imaginary root; in a real matrix it raises
    `LinAlgError`, unless it is only rounding. So does one that is zero and defective, and a non-finite
    matrix. A singular matrix has NaN derivatives.
    """
    return deliver("linalg.matrix_sqrt", _sqrt(A), out)


def matrix_sqrt_ex(A: Tensor, *, check_errors: bool = False, out: Outs = None) -> ResultEx:
    """`matrix_sqrt` that returns `(result, info)` instead of raising."""
    return deliver_as(ResultEx, "linalg.matrix_sqrt_ex", _sqrt_ex(A, check_errors), out)


def matrix_log(A: Tensor, *, out: Out = None) -> Tensor:
    """The principal logarithm of square matrices: the one whose eigenvalues have imaginary parts within pi.

    It is real if A is. A negative eigenvalue gets the imaginary part pi; in a real matrix it raises
    `LinAlgError`. So does a singular or non-finite matrix. Derivatives of every order are exact at repeated
    and defective eigenvalues.
    """
    return deliver("linalg.matrix_log", _log(A), out)


def matrix_log_ex(A: Tensor, *, check_errors: bool = False, out: Outs = None) -> ResultEx:
    """`matrix_log` that returns `(result, info)` instead of raising."""
    return deliver_as(ResultEx, "linalg.matrix_log_ex", _log_ex(A, check_errors), out)
