"""The Schur form, in which functions of general matrices and Sylvester's equations become triangular.

It is never differentiated: a primitive takes A beside its form, and sends the whole derivative to A.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._dispatch.inspection import is_free_to_read
from .._dispatch.kernel import Kernel, Tensors
from .._dispatch.operator import Run
from .._dispatch.primitive import Primitive
from .._fallbacks.grading import is_single
from .._fallbacks.precision import widened
from .._fallbacks.schur import complex_schur
from .algebra import H, diagonal, mm

_FRAGILE_ULPS, _GRADED = 2**11, 2**8


class Form(NamedTuple):
    """A = V T W^H, with W^H V = I and a triangular T. All three are complex."""

    T: Tensor
    V: Tensor
    W: Tensor

    def adjoint(self) -> "Form":
        """That of A^H, whose T is the other triangle."""
        return Form(H(self.T), self.W, self.V)


def _moduli(x: Tensor) -> Tensor:
    """Roughly, and without the cost of a root."""
    return x.real.abs() + x.imag.abs() if x.is_complex() else x.abs()


def is_from_double(A: Tensor) -> bool:
    """Whether A's form, if fragile, is found in a higher precision than its own."""
    return A.is_cpu and is_single(A)


def fragile_forms(A: Tensor, T: Tensor, ulp: float) -> Tensor | None:
    """Marks the graded matrices that have an eigenvalue within some thousand `ulp` of the largest. The QR
    iteration keeps such values in a dense matrix. In a sparse one it can mix large and small coordinates,
    and lose them and their vectors. None stands for no matrix, where that is free to know."""
    if A.shape[-1] < 3:
        return None
    values = _moduli(diagonal(T))
    fragile = values.amin(-1) < values.amax(-1) * (_FRAGILE_ULPS * ulp)
    if is_free_to_read(fragile) and not fragile.any():
        return None
    roots = _moduli(A).sqrt()
    sizes = (roots * roots.mT).amax(-1)  # which no change of units alters
    fragile = fragile & (sizes.amin(-1) < sizes.amax(-1) / _GRADED)
    return None if fragile.is_cpu and not fragile.any() else fragile


class _ComplexSchur(Primitive):
    schema = (
        "_linalg_complex_schur(Tensor A, bool balanced, bool beside_identity, bool as_given=False)"
        " -> (Tensor, Tensor, Tensor)"
    )
    kernel: Kernel = Kernel("complex_schur")
    differentiable = False

    def compute(self, A: Tensor, balanced: bool, beside_identity: bool, as_given: bool = False) -> Tensors:
        args = A, balanced, beside_identity, as_given
        form = self.planned(0, args)
        if beside_identity or not is_from_double(A):
            return form
        fragile = fragile_forms(A, form[0], torch.finfo(A.dtype).eps)
        if fragile is not None and self.kernel.scheme(self.flags(args), A):  # ATen's is in double already
            wide, flags = widened(A[fragile]), self.flags(args) | self.kernel.bits["single"]
            better = self.kernel(flags, wide) or complex_schur(A[fragile], *args[1:])
            for factor, part in zip(form, better, strict=True):
                factor[fragile] = part.to(factor.dtype)
        return form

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
