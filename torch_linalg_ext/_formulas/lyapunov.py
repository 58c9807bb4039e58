"""Linear maps that act entrywise in an eigenbasis: the derivatives of functions of matrices."""

from typing import Any

from torch import Tensor

from .._dispatch.autograd import Call
from .._dispatch.kernel import Spec, Tensors
from .._dispatch.primitive import Primitive
from .algebra import H, mm, total


def weighted_in_basis(V: Tensor, weights: Tensor, C: Tensor) -> Any:
    """V (weights * (V^H C V)) V^H, which is self-adjoint in C for real, symmetric weights."""
    return mm(V, weights * mm(H(V), C, V), H(V))


class _Lyapunov(Primitive):
    """Y with P Y + Y P = C, for Hermitian P, given its eigenvectors V and weights 1 / (p[i] + p[j]).

    V and the weights only say how to solve. The derivative is another such equation, in which they stay
    constants, so derivatives of every order are exact where eigenvalues are tied.
    """

    schema = "_linalg_lyapunov(Tensor P, Tensor C, Tensor V, Tensor weights) -> Tensor"
    ranks: tuple[int, ...] = (2, 2, 2, 2)
    spares_unused = False

    def specs(self, P: Tensor, *_: Tensor) -> list[Spec]:
        return [(P.shape[-2:], P.dtype)]

    def compute(self, P: Tensor, C: Tensor, V: Tensor, weights: Tensor) -> Tensors:
        return (weighted_in_basis(V, weights, C.expand(*self.batch_shape((P, C)), *C.shape[-2:])),)

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands[0], *operands[2:], *outputs

    def jvp(self, call: Call, dP: Tensor | None, dC: Tensor | None, *_: None) -> Tensors:
        P, *method, Y = call.saved
        return self(P, total(dC, mm(dP, -Y), mm(-Y, dP)), *method)

    def vjp(self, call: Call, gY: Tensor) -> Tensors:
        P, *method, Y = call.saved
        (gC,) = self(P, gY, *method)
        return -(mm(gC, H(Y)) + mm(H(Y), gC)) if call.needed[0] else None, gC


class _DiagonalLyapunov(_Lyapunov):
    """The same where P is diagonal, though its derivative need not be."""

    schema = "_linalg_diagonal_lyapunov(Tensor P, Tensor C, Tensor weights) -> Tensor"
    ranks = (2, 2, 2)

    def compute(self, *args: Tensor) -> Tensors:
        _, C, weights = args
        return (weights * C.expand(*self.batch_shape(args), *C.shape[-2:]),)


_LYAPUNOV, _DIAGONAL_LYAPUNOV = _Lyapunov(), _DiagonalLyapunov()


def solve_lyapunov(P: Tensor, C: Tensor, V: Tensor, weights: Tensor) -> Any:
    return _LYAPUNOV(P, C, V.detach(), weights.detach())[0]


def solve_diagonal_lyapunov(P: Tensor, C: Tensor, weights: Tensor) -> Any:
    return _DIAGONAL_LYAPUNOV(P, C, weights.detach())[0]
