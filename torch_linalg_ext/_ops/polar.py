"""The polar decomposition and the nearest rotation."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .._dispatch.autograd import Call
from .._dispatch.checks import check_matrix, check_square
from .._dispatch.failure import INFO_NON_FINITE, Fallible, Policy
from .._dispatch.kernel import Kernel, Spec, Tensors
from .._dispatch.operator import Run, fallible_operator
from .._dispatch.results import Out, Outs, deliver, deliver_as, result_type
from .._formulas.algebra import H, hermitian_part, mm
from .._formulas.congruence import congruence
from .._formulas.decomposition import first_info
from .._formulas.polar_frame import Frame, frame_of
from .._formulas.ties import Ties, reciprocal_unless, shares_of, sums
from .det import DET
from .svd import SVD
from .sylvester import ResultEx

_FORWARD, _BACKWARD = Kernel("polar_factors"), Kernel("polar_backward")


def signs_of_values(U: Tensor, Vh: Tensor, Q: Tensor) -> Any:
    """Those of the eigenvalues of Q^T A for a nearest rotation Q: the last is negative where det A < 0."""
    return (mm(Q.detach(), Vh.mT) * U).sum(-2).sign()


class _Polar(Fallible):
    """Q = U Vh and P = V S Vh for A = U S Vh, differentiated whole, so that equal singular values do no harm.

    Where two eigenvalues of P sum to zero within rounding, Q is not unique, and its free part is held fixed.
    """

    schema = (
        "_linalg_polar(Tensor A, Tensor U, Tensor S, Tensor Vh, str caller, int mode)"
        " -> (Tensor, Tensor, Tensor)"
    )
    ranks, saved_ranks = (2, 2, 1, 2), (2, 2, 1, 2, 2)
    output_ranks: tuple[int, ...] = (2, 2)
    option: ClassVar[str] = "stretch"  # of the kernels

    def specs(self, A: Tensor, U: Tensor, S: Tensor, Vh: Tensor, *_: Any) -> list[Spec]:
        return _FORWARD.specs(_FORWARD.bits[self.option], U, S, Vh)

    def planned(self, flags: int, args: tuple[Any, ...]) -> Tensors:
        _, U, S, Vh = args
        if outputs := _FORWARD(flags | _FORWARD.bits[self.option], U, S, Vh):
            return outputs
        return *self.by_aten(U, S, Vh), S.isnan().any(-1).int() * INFO_NON_FINITE

    def by_aten(self, U: Tensor, S: Tensor, Vh: Tensor) -> Tensors:
        return mm(U, Vh), congruence(H(Vh), S)

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return *operands, outputs[0]

    def _signed(self, U: Tensor, S: Tensor, Vh: Tensor, Q: Tensor) -> Tensors:
        """Q V, and the eigenvalues of P."""
        return U, S

    def _frame(self, call: Call) -> Frame:
        A, U, S, Vh, Q = call.saved
        Z, stretches = self._signed(U, S, Vh, Q)
        divisors = sums(stretches)
        tied = Ties(S, shares_of(U), shares_of(Vh.mT)).tied(divisors)
        return frame_of(A, Z, stretches, Vh, reciprocal_unless(tied, divisors))

    def jvp(self, call: Call, dA: Tensor, *_: None) -> Tensors:
        Vh = call.saved[3]
        dZ, dP = self._frame(call).tangents(dA, len(self.output_ranks) == 2)
        return (mm(dZ, Vh),) if dP is None else (mm(dZ, Vh), hermitian_part(mm(H(Vh), dP, Vh)))

    def fused_vjp(self, call: Call, gQ: Tensor | None, gP: Tensor | None = None) -> Tensors | None:
        flags = _BACKWARD.bits[self.option] if gP is not None or self.option == "proper" else 0
        return _BACKWARD(flags, *call.saved[1:4], gQ, gP)

    def vjp(self, call: Call, gQ: Tensor | None, gP: Tensor | None = None) -> Tensors:
        Vh = call.saved[3]
        return (self._frame(call).gradient(mm(gQ, H(Vh)), mm(Vh, gP, H(Vh))),)


class _NearestRotation(_Polar):
    """Q alone, with the last singular value and its left vector negated wherever det Q would be -1."""

    schema = (
        "_linalg_nearest_rotation(Tensor A, Tensor U, Tensor S, Tensor Vh, str caller, int mode)"
        " -> (Tensor, Tensor)"
    )
    output_ranks = (2,)
    option = "proper"

    def by_aten(self, U: Tensor, S: Tensor, Vh: Tensor) -> Tensors:
        sign = DET(mm(U, Vh))[0].sign().unsqueeze(-1).unsqueeze(-1)
        return (mm(torch.cat([U[..., :-1], U[..., -1:] * sign], -1), Vh),)

    def _signed(self, U: Tensor, S: Tensor, Vh: Tensor, Q: Tensor) -> Tensors:
        signs = signs_of_values(U, Vh, Q)
        return U * signs.unsqueeze(-2), S * signs


POLAR, NEAREST_ROTATION = _Polar(), _NearestRotation()


def _factor(run: Run, primitive: _Polar, policy: Policy, A: Tensor) -> Tensors:
    U, S, Vh, status = run(SVD, A.detach(), False, None, *policy)
    *factors, info = run(primitive, A, U, S, Vh, "", policy[1])
    return *factors, first_info(policy, status, info)


def _decompose(run: Run, op: str, policy: Policy, A: Tensor) -> Tensors:
    check_matrix(op, A)
    if A.shape[-2] < A.shape[-1]:
        raise RuntimeError(
            f"{op}: A must have at least as many rows as columns, but got shape {tuple(A.shape)}"
        )
    return _factor(run, POLAR, policy, A)


def _rotate(run: Run, op: str, policy: Policy, A: Tensor) -> Tensors:
    check_square(op, A)
    if A.is_complex():
        raise RuntimeError(f"{op}: A must be real, but got {A.dtype}")
    return _factor(run, NEAREST_ROTATION, policy, A)


_polar, _polar_ex = fallible_operator("linalg_polar(Tensor A) -> (Tensor U, Tensor H)", _decompose)
_rotation, _rotation_ex = fallible_operator("linalg_nearest_rotation(Tensor A) -> (Tensor result)", _rotate)


@result_type()
class Polar(NamedTuple):
    U: Tensor
    H: Tensor


@result_type()
class PolarEx(NamedTuple):
    U: Tensor
    H: Tensor
    info: Tensor


def polar(A: Tensor, *, out: Outs = None) -> Polar:
    """`(U, H)` with A = U H, for m >= n: U has orthonormal columns, and H is positive semidefinite.

    Derivatives of every order are exact at equal singular values. A non-finite matrix raises `LinAlgError`.
    """
    return deliver_as(Polar, "linalg.polar", _polar(A), out)


def polar_ex(A: Tensor, *, check_errors: bool = False, out: Outs = None) -> PolarEx:
    """`polar` that returns `(U, H, info)` instead of raising."""
    return deliver_as(PolarEx, "linalg.polar_ex", _polar_ex(A, check_errors), out)


def nearest_rotation(A: Tensor, *, out: Out = None) -> Tensor:
    """The rotation (determinant +1) nearest to real square matrices in the Frobenius norm.

    For A = sum of y x^T over centred pairs of points, it is the one that best takes x to y (Kabsch,
    Procrustes). Derivatives of every order are exact wherever it is unique.
    """
    return deliver("linalg.nearest_rotation", _rotation(A), out)


def nearest_rotation_ex(A: Tensor, *, check_errors: bool = False, out: Outs = None) -> ResultEx:
    """`nearest_rotation` that returns `(result, info)` instead of raising."""
    return deliver_as(ResultEx, "linalg.nearest_rotation_ex", _rotation_ex(A, check_errors), out)
