"""The derivatives of the polar factors Q and H, in the basis V of the right singular vectors.

There the factors are Z = Q V and P = V^H H V, and P is diagonal. Each entry of a derivative then keeps the
scale of its two singular values; in another basis the small ones would be lost in the large ones' rounding.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch.autograd import Call
from .._dispatch.kernel import Spec, Tensors
from .._dispatch.primitive import Primitive
from .algebra import H, eye, lower_half, mm, total
from .lyapunov import solve_diagonal_lyapunov


class Frame(NamedTuple):
    """With M = Z^H dA V, the skew matrix K = Z^H dZ solves P K + K P = M - M^H. Then dP = M^H + P K, and
    dZ = Z K + (I - Z Z^H) dA V P^-1 (Higham, Functions of Matrices, section 8.2)."""

    Z: Tensor
    P: Tensor
    Vh: Tensor
    weights: Tensor  # 1 / (p[i] + p[j]), and zero where the rotation is held fixed

    def _half(self, X: Tensor) -> Tensor:
        """Y with X = Y + Y^H for a Hermitian X. P descends in modulus, so below the diagonal P K is the small
        term of dP and nothing cancels. Where the rotation is held fixed, dP is the Hermitian part."""
        return X * torch.where(self.weights == 0, 0.5, lower_half(self.weights.new_ones(X.shape[-2:])))

    def _turn(self, M: Tensor) -> Tensor:
        K: Tensor = solve_diagonal_lyapunov(self.P, M - H(M), self.weights)
        return (K - H(K)) * 0.5  # a small singular value magnifies the rounding off the skew part

    def _outside(self, X: Tensor | None, along: Tensor | None) -> Any:
        """(I - Z Z^H) X P^-1, given Z^H X."""
        m, n = self.Z.shape[-2:]
        if m == n or X is None:
            return None
        return mm(X - mm(self.Z, along), solve_diagonal_lyapunov(self.P, 2 * eye(X, n), self.weights))

    def tangents(self, dA: Tensor, of_stretch: bool = True) -> Tensors:
        """dZ, and dP or None."""
        moved = mm(dA, H(self.Vh))
        M = mm(H(self.Z), moved)
        K = self._turn(M)
        dZ = total(mm(self.Z, K), self._outside(moved, M))
        if not of_stretch:
            return dZ, None
        half = self._half(H(M) + mm(self.P, K))
        return dZ, half + H(half)

    def gradient(self, gZ: Tensor | None, gP: Tensor | None) -> Any:
        """The adjoint of `tangents`."""
        along, G = mm(H(self.Z), gZ), None if gP is None else self._half(gP + H(gP))
        gM = total(self._turn(total(along, mm(self.P, G))), None if G is None else H(G))
        return mm(total(mm(self.Z, gM), self._outside(gZ, along)), self.Vh)


class _FrameOf(Primitive):
    """Z = U and P = diag(S) for A = U diag(S) Vh, as functions of A while Vh stays as it is."""

    schema = (
        "_linalg_polar_frame(Tensor A, Tensor U, Tensor S, Tensor Vh, Tensor weights) -> (Tensor, Tensor)"
    )
    ranks = (2, 2, 1, 2, 2)

    def specs(self, A: Tensor, U: Tensor, S: Tensor, Vh: Tensor, _: Tensor) -> list[Spec]:
        return [(U.shape[-2:], A.dtype), (Vh.shape[-2:], A.dtype)]

    def compute(self, *args: Tensor) -> Tensors:
        (_, U, S, *_), batch = args, self.batch_shape(args)
        return U.expand(*batch, -1, -1).clone(), S.to(U.dtype).expand(*batch, -1).diag_embed()

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return *outputs, *operands[3:]

    def jvp(self, call: Call, dA: Tensor, *_: None) -> Tensors:
        return Frame(*call.saved).tangents(dA)

    def vjp(self, call: Call, gZ: Tensor | None, gP: Tensor | None) -> Tensors:
        return (Frame(*call.saved).gradient(gZ, gP),)


_FRAME_OF = _FrameOf()


def frame_of(A: Tensor, U: Tensor, S: Tensor, Vh: Tensor, weights: Tensor) -> Frame:
    Z, P = _FRAME_OF(A, U, S, Vh, weights)
    return Frame(Z, P, Vh, weights)
