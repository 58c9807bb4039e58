"""The notation of the derivative formulas. None stands for a derivative that is zero."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor

from .._dispatch import private
from .._dispatch.autograd import Call
from .._dispatch.inspection import PLAIN_TYPES, has_tangent, is_plain
from .._dispatch.kernel import Kernel, Tensors
from .._dispatch.primitive import Primitive, on_batches
from .._fallbacks.parts import diagonal as diagonal
from .._fallbacks.parts import eye as eye
from .._fallbacks.precision import exact_product


def conj(x: Tensor) -> Tensor:
    """The conjugate, as a view where that is safe. A wrapper subclass can lose a view's conjugate bit, and
    in plain forward mode torch cannot batch its tangent."""
    if x.is_complex() and (
        type(x) not in PLAIN_TYPES or (private.in_dual_level() and is_plain(x) and has_tangent(x))
    ):
        return on_batches(Tensor.conj_physical, (0,), x)
    return x.conj()


def H(A: Tensor) -> Tensor:
    """The conjugate transpose."""
    return conj(A.mT)


def hermitian_part(A: Tensor) -> Tensor:
    half = A * 0.5
    return half + H(half)


def lower_half(A: Tensor) -> Tensor:
    """The strictly lower triangle and half the diagonal."""
    n = A.shape[-1]
    ones = torch.ones(n, n, dtype=A.dtype.to_real(), device=A.device)
    return A * ((ones.tril() + ones.tril(-1)) * 0.5)


def only_derivatives(x: Tensor) -> Tensor:
    """Zeros, with the derivatives of x where that is finite."""
    return torch.where(x.isfinite(), x - x.detach(), 0)


def total(*terms: Tensor | None) -> Any:
    present = [term for term in terms if term is not None]
    return functools.reduce(operator.add, present) if present else None


class _Matmul(Primitive):
    schema = "_linalg_matmul(Tensor A, Tensor B) -> Tensor"
    kernel = Kernel("matmul")
    spares_unused = False

    def by_aten(self, A: Tensor, B: Tensor) -> Tensors:
        return (exact_product(A, B),)

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands

    def fused_vjp(self, call: Call, g: Tensor) -> Tensors:
        (A, B), (for_A, for_B) = call.saved, call.needed
        return self.compute(g, B.mH)[0] if for_A else None, self.compute(A.mH, g)[0] if for_B else None

    def vjp(self, call: Call, g: Tensor) -> Tensors:
        A, B = call.saved
        return mm(g, H(B)) if call.needed[0] else None, mm(H(A), g) if call.needed[1] else None

    def jvp(self, call: Call, dA: Tensor | None, dB: Tensor | None) -> Tensors:
        A, B = call.saved
        return (total(mm(dA, B), mm(A, dB)),)


MATMUL = _Matmul()


def mm(*factors: Tensor | None) -> Any:
    """The product of batches of matrices, from left to right."""
    if any(factor is None for factor in factors):
        return None
    return functools.reduce(lambda A, B: MATMUL(A, B)[0], factors)
