"""Second derivatives at ties. A first derivative's formula holds tied vectors fixed, so differentiating it
again would lose the terms that couple them. These primitives change no value: they make that part NaN or,
for a function of the values, supply it.
"""

import functools
import operator
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .._dispatch import private
from .._dispatch.autograd import Call
from .._dispatch.inspection import is_free_to_read
from .._dispatch.kernel import Spec, Tensors
from .._dispatch.primitive import Primitive
from .._dispatch.shapes import per_matrix
from .._fallbacks.gaps import CLOSE_ULPS, gaps, off_diagonal
from . import ties
from .algebra import H, conj, diagonal, hermitian_part, mm
from .ties import WARN_IF_TIED, Ties, reciprocal_unless, shares_of, size_of, sums, too_close, unresolved


def may_be_differentiated() -> bool:
    return torch.is_grad_enabled() or private.in_dual_level()


def is_moving(*derivatives: tuple[Tensor | None, int]) -> Tensor:
    """Whether a matrix has any tangent or cotangent, each given with its rank. The shape is (..., 1, 1)."""
    flags = [
        (x != 0).any(-1) if rank == 1 else (x != 0).any(-1).any(-1)
        for x, rank in derivatives
        if x is not None
    ]
    return per_matrix(functools.reduce(operator.or_, flags), 2)


def warned_nan(x: Tensor, where: Tensor, message: str) -> Tensor:
    if message:
        WARN_IF_TIED(where.any(-1).any(-1), message)
    return x + torch.where(where, torch.nan, x.new_zeros(()))


class Identity(Primitive):
    """Its first operand."""

    spares_unused = False

    def specs(self, x: Tensor, *_: Any) -> list[Spec]:
        return [(x.shape[x.ndim - self.ranks[0] :], x.dtype)]

    def compute(self, *args: Any) -> Tensors:
        return (args[0].expand(*self.batch_shape(args), *self.specs(*args)[0][0]).clone(),)

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands

    def jvp(self, call: Call, dx: Tensor | None, *_: Any) -> Tensors:
        return (torch.zeros_like(call.saved[0]) if dx is None else dx,)


class _UnknownSlope(Identity):
    schema = "_linalg_unknown_slope(Tensor x, Tensor where, Tensor dividend, bool spoils, str op) -> Tensor"
    ranks = (2, 2, 2)

    def compute(self, *args: Any) -> Tensors:
        (y,), (_, where, dividend, spoils, op) = super().compute(*args), args
        if not spoils or (is_free_to_read(where) and not where.any()):
            return (y,)
        return (warned_nan(y, where & (dividend != 0), ties.FORWARD[op]),)

    def vjp(self, call: Call, g: Tensor) -> Tensors:
        return (warned_nan(g, call.saved[1] & is_moving((g, 2)), ties.HIGHER.get(call.options[1], "")),)

    def jvp(self, call: Call, dx: Any, *_: Any) -> Tensors:
        return (warned_nan(dx, call.saved[1], ties.HIGHER.get(call.options[1], "")),)


_UNKNOWN_SLOPE = _UnknownSlope()


def unknown_slope(x: Tensor, where: Tensor, op: str, dividend: Tensor | None = None) -> Any:
    """x, with a derivative of NaN at these entries. It is NaN itself where a `dividend` is not zero there.
    If `op` has no name, nothing warns."""
    if (dividend is None and not may_be_differentiated()) or (is_free_to_read(where) and not where.any()):
        return x
    return _UNKNOWN_SLOPE(x, where, where if dividend is None else dividend, dividend is not None, op)[0]


class _UnknownCurvature(Identity):
    """x, in a formula whose backward pass cannot be inferred. That sends NaN to those of the values L that
    are tied, with each other or, if `with_zero`, with zero. V holds their vectors."""

    schema = "_linalg_unknown_curvature(Tensor x, Tensor L, Tensor V, bool with_zero, str op) -> Tensor"
    ranks = (1, 1, 2)

    def vjp(self, call: Call, g: Tensor) -> Tensors:
        (_, L, V), (with_zero, op) = call.saved, call.options
        if not (call.needed[0] and call.needed[1]):
            return (g,)
        tolerance = Ties(L, shares_of(V)).tolerance
        lost = unresolved(L, tolerance).any(-1)
        if with_zero:
            lost = lost | (L <= tolerance)
        return g, _nan_at(L, lost & (V != 0).any(-2), op)  # a failed matrix's vectors have been cleared


_UNKNOWN_CURVATURE = _UnknownCurvature()


def _nan_at(L: Tensor, where: Tensor, op: str) -> Tensor:
    return warned_nan(torch.zeros_like(L).unsqueeze(-1), where.unsqueeze(-1), ties.HIGHER[op]).squeeze(-1)


def unknown_curvature(x: Tensor, L: Tensor, V: Tensor, op: str, with_zero: bool = False) -> Any:
    return _UNKNOWN_CURVATURE(x, L, V, with_zero, op)[0] if torch.is_grad_enabled() else x


class Basis(NamedTuple):
    """The values L of a decomposition, whose tangent is the diagonal of left dA right."""

    op: str
    L: Tensor
    left: Tensor
    right: Tensor

    def zeros_are_tied(self) -> bool:
        """Whether a singular vector divides by its own value: to leave its span, or to turn its phase."""
        return self.op == "svd" and (self.left.shape[-1] != self.right.shape[-2] or self.left.is_complex())


class _CheckedGradient(Identity):
    """The gradient y of a function of the values, whose cotangent is `given`.

    Its backward pass in a direction E is that of a matrix function with the cotangent E, which the turns
    infer from E's diagonal in the vectors' basis. If that has equal entries or zeros, they can mistake the
    function for another, so this sends NaN to the values. A constant `given` loses nothing.
    """

    schema = (
        "_linalg_checked_gradient(Tensor y, Tensor given, Tensor L, Tensor left, Tensor right, str op)"
        " -> Tensor"
    )
    ranks: tuple[int, ...] = (2, 1, 1, 2, 2)
    is_tangent: ClassVar[bool] = False

    def vjp(self, call: Call, g: Tensor) -> Tensors:
        given, basis = call.saved[1], Basis(call.options[0], *call.saved[2:])
        if not call.needed[2] or not (self.is_tangent or call.needed[1]):
            return (g,)
        E = given if self.is_tangent else g
        P = mm(basis.left, E, basis.right)
        d, root = diagonal(P), torch.finfo(P.dtype).eps ** 0.5
        on, silent = sums(size_of(d)), d == 0
        is_plain = (size_of(gaps(d)) <= root * size_of(P)) | silent.unsqueeze(-1) | silent.unsqueeze(-2)
        lost = off_diagonal(too_close(basis.L) & is_plain & (size_of(P) > root * on))
        if basis.zeros_are_tied():
            lost = lost | ((silent & (basis.L == 0)).unsqueeze(-1) & is_moving((E, 2)))
        return g, None, _nan_at(basis.L, lost.any(-1), basis.op)


class _CheckedTangent(_CheckedGradient):
    """Likewise the tangent y of the values, in the direction `given`."""

    schema = (
        "_linalg_checked_tangent(Tensor y, Tensor given, Tensor L, Tensor left, Tensor right, str op)"
        " -> Tensor"
    )
    ranks = (1, 2, 1, 2, 2)
    is_tangent = True


_CHECKED_GRADIENT, _CHECKED_TANGENT = _CheckedGradient(), _CheckedTangent()


def checked_gradient(gA: Tensor, g: Tensor, basis: Basis) -> Any:
    return _CHECKED_GRADIENT(gA, g, *basis[1:], basis.op)[0] if torch.is_grad_enabled() else gA


def checked_tangent(dL: Tensor, dA: Tensor, basis: Basis) -> Any:
    return _CHECKED_TANGENT(dL, dA, *basis[1:], basis.op)[0] if torch.is_grad_enabled() else dL


class _Coupling(Identity):
    """The gradient y of a function of A's values, with the cotangent g, whose `held` pairs of vectors do not
    turn. This adds to its tangent what they lose: P[i, j] (g[j] - g[i]) / (L[j] - L[i]), P being dA in their
    basis (Lewis and Sendov, "Twice differentiable spectral functions", 2001). At a tie, the ratio of the
    tangents of those two differences stands in for the quotient."""

    schema = (
        "_linalg_coupling(Tensor y, Tensor A, Tensor g, Tensor held, Tensor L, Tensor left, Tensor right, "
        "str op) -> Tensor"
    )
    ranks = (2, 2, 1, 2, 1, 2, 2)

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands[2:]

    def vjp(self, call: Call, g: Tensor) -> Tensors:
        return (g,)

    def jvp(self, call: Call, *tangents: Any) -> Tensors:
        dy, dA, dg, *_ = tangents
        if dA is None:
            return (dy,)
        (g, held), basis = call.saved[:2], Basis(call.options[0], *call.saved[2:])
        P = mm(basis.left, dA.to(basis.left.dtype), basis.right)
        d, ulp = diagonal(P), torch.finfo(P.dtype).eps
        if basis.op != "eig":
            P, d = hermitian_part(P), d.real
        gap, change, slopes = gaps(basis.L), gaps(conj(g)), gaps(d)

        on = sums(size_of(d))
        unknown = size_of(slopes) <= ulp**0.5 * (on + size_of(P))
        if dg is None:
            unknown, ratio = torch.zeros_like(unknown), torch.zeros_like(change)
        else:
            ratio = gaps(conj(dg)) * reciprocal_unless(unknown, slopes)
        is_steep = ~unknown & (size_of(change) > 256 * size_of(ratio * gap))
        divides = (size_of(change) > CLOSE_ULPS * ulp * sums(size_of(g))) & (is_steep | ~too_close(basis.L))
        weights = torch.where(divides, change * reciprocal_unless(~divides | (gap == 0), gap), ratio)
        lost = held & unknown & ~divides & (size_of(P) > ulp**0.5 * on)
        if basis.op == "svd" and dg is not None:
            zero = basis.L == 0
            if not basis.zeros_are_tied():
                zero = zero & (zero.sum(-1, keepdim=True) > 1)
            lost = lost | ((zero & ((dg != 0) | (d == 0))).unsqueeze(-1) & is_moving((dA, 2)))
        part = warned_nan(torch.where(held, weights * P, 0), lost, ties.HIGHER[basis.op])
        part = H(mm(basis.right, unknown_slope(part, held, basis.op), basis.left))
        return (dy + (part if dy.is_complex() else part.real),)


_COUPLING = _Coupling()


def coupled(gA: Tensor, A: Tensor, g: Tensor, held: Tensor, basis: Basis) -> Any:
    return _COUPLING(gA, A, g, held, *basis[1:], basis.op)[0]
