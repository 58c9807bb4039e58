"""The Schur form, in which functions of general matrices and Sylvester's equations become triangular.

It is never differentiated: a primitive takes A beside its form, and sends the whole derivative to A.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch.kernel import Kernel, Tensors
from .._dispatch.operator import Run
from .._dispatch.primitive import Primitive
from .._fallbacks.schur import complex_schur
from .algebra import H, mm


class Form(NamedTuple):
    """A = V T W^H, with W^H V = I and a triangular T. All three are complex."""

    T: Tensor
    V: Tensor
    W: Tensor

    def adjoint(self) -> "Form":
        """That of A^H, whose T is the other triangle."""
        return Form(H(self.T), self.W, self.V)


class _ComplexSchur(Primitive):
    schema = (
        "_linalg_complex_schur(Tensor A, bool balanced, bool beside_identity, bool as_given=False)"
        " -> (Tensor, Tensor, Tensor)"
    )
    kernel = Kernel("complex_schur")
    differentiable = False

    def by_aten(self, A: Tensor, *options: bool) -> Tensors:
        if A.is_cpu:
            return complex_schur(A, *options)
        return tuple(factor.to(A.device) for factor in self.compute(A.cpu(), *options))


_COMPLEX_SCHUR = _ComplexSchur()


def form_of(run: Run, A: Tensor, *, beside_identity: bool = False, as_given: bool = False) -> Form:
    """Balancing is safe only down to the size of what stands beside A in the problem: A itself, or I too.

    An eigenvalue that the rounding of A's entries could account for is zero, unless they count `as_given`.
    """
    return Form(*run(_COMPLEX_SCHUR, A.detach(), True, beside_identity, as_given))


def from_basis(left: Form, Y: Tensor, right: Form, dtype: torch.dtype) -> Any:
    """The matrix that is Y between the two bases. If `dtype` is real, its imaginary part is rounding."""
    X = mm(left.V, Y, H(right.W))
    return X if dtype.is_complex else X.real.clone(memory_format=torch.contiguous_format)


def in_basis(left: Form, C: Tensor, right: Form, function: Callable[[Tensor], Tensors]) -> Tensors:
    """Applies a linear map, which also returns `info`, to what C is between the two bases."""
    Y, info = function(mm(H(left.W), C.to(left.T.dtype), right.V))
    return from_basis(left, Y, right, C.dtype), info
