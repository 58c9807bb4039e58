"""The exponential of a square matrix."""

from typing import Any

import torch
from torch import Tensor

from .._dispatch import routes
from .._dispatch.autograd import Call
from .._dispatch.checks import check_square
from .._dispatch.kernel import Kernel, Tensors
from .._dispatch.operator import Run, operator
from .._dispatch.primitive import Primitive
from .._dispatch.results import Out, deliver
from .._dispatch.shapes import broadcast_shapes
from .._fallbacks.exponential import large_exp
from .._fallbacks.handover import by_aten, no_failures
from .._formulas.algebra import H, total


def _block_triangle(A: Tensor, E: Tensor) -> Tensor:
    """[[A, E], [0, A]]. A function of it holds the derivative at A in the direction E in the place of E
    (Higham, Functions of Matrices, theorem 3.6)."""
    shape = broadcast_shapes(A.shape, E.shape)
    A, E = A.expand(shape), E.expand(shape)
    return torch.cat([torch.cat([A, E], -1), torch.cat([torch.zeros_like(A), A], -1)], -2)


def _corner(X: Tensor) -> Tensor:
    n = X.shape[-1] // 2
    return X.narrow(-2, 0, n).narrow(-1, n, n)


def _size(E: Tensor) -> Tensor:
    """What to divide a direction by, so that its scale does not choose the number of squarings."""
    size = E.detach().abs().sum((-2, -1), keepdim=True)
    return torch.where(size == 0, 1, size)


def _by_products(A: Tensor, *direction: Tensor) -> Tensors:
    return by_aten(lambda A: (large_exp(A, *direction), no_failures(A)), A)[:1]


class _Frechet(Primitive):
    """The derivative of the exponential at A in the direction E."""

    schema = "_linalg_matrix_exp_frechet(Tensor A, Tensor E) -> Tensor"
    kernel = Kernel("matrix_exp_frechet")

    def by_aten(self, A: Tensor, E: Tensor) -> Tensors:
        return _by_products(torch.where((E == 0).flatten(-2).all(-1)[..., None, None], 0, A), E)

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands

    def _second(self, A: Tensor, E: Tensor, F: Tensor) -> Tensor:
        """The second derivative at A in the directions E and F."""
        size = _size(E)
        return _corner(self(_block_triangle(A, E / size), _block_triangle(F, torch.zeros_like(F)))[0]) * size

    def jvp(self, call: Call, dA: Tensor | None, dE: Tensor | None) -> Tensors:
        A, E = call.saved
        return (
            total(None if dA is None else self._second(A, E, dA), None if dE is None else self(A, dE)[0]),
        )

    def vjp(self, call: Call, g: Tensor) -> Tensors:
        A, E = call.saved
        return self._second(H(A), H(E), g) if call.needed[0] else None, self(H(A), g)[0] if call.needed[
            1
        ] else None


class _MatrixExp(Primitive):
    schema = "_linalg_matrix_exp(Tensor A) -> Tensor"
    kernel = Kernel("matrix_exp")
    spares_unused = False  # the derivative's primitive does

    def by_aten(self, A: Tensor) -> Tensors:
        return _by_products(A)

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands

    def jvp(self, call: Call, dA: Tensor) -> Tensors:
        return _FRECHET(*call.saved, dA)

    def vjp(self, call: Call, g: Tensor) -> Tensors:
        return _FRECHET(H(*call.saved), g)


_FRECHET, MATRIX_EXP = _Frechet(), _MatrixExp()


@operator("linalg_matrix_exp(Tensor self) -> Tensor")
def _matrix_exp(run: Run, A: Tensor) -> Any:
    check_square("linalg.matrix_exp", A)
    return run(MATRIX_EXP, A)[0]


def matrix_exp(input: Tensor, *, out: Out = None) -> Tensor:
    """The exponential of each square matrix. A non-finite matrix gives NaN."""
    return deliver("linalg.matrix_exp", _matrix_exp(input), out)


routes.alias("matrix_exp")(_matrix_exp.body)
