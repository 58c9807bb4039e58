"""The notation of the derivative formulas. None stands for a derivative that is zero."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor

from .._dispatch import native, private
from .._dispatch.autograd import Call
from .._dispatch.failure import per_matrix
from .._dispatch.inspection import has_tangent, is_free_to_read, is_plain
from .._dispatch.ownership import owns_product
from .._dispatch.primitive import Primitive, Spec, Tensors, on_batches


def conj(x: Tensor) -> Tensor:
    """The conjugate, as a view where that is safe. A wrapper subclass can lose a view's conjugate bit, and
    in plain forward mode torch cannot batch its tangent."""
    if x.is_complex() and (
        type(x) is not Tensor or (private.in_dual_level() and is_plain(x) and has_tangent(x))
    ):
        return on_batches(Tensor.conj_physical, (0,), x)
    return x.conj()


def H(A: Tensor) -> Tensor:
    """The conjugate transpose."""
    return conj(A.mT)


def hermitian_part(A: Tensor) -> Tensor:
    half = A * 0.5
    return half + H(half)


def diagonal(A: Tensor) -> Tensor:
    return A.diagonal(0, -2, -1)


def eye(like: Tensor, n: int) -> Tensor:
    return torch.eye(n, dtype=like.dtype, device=like.device)


def lower_half(A: Tensor) -> Tensor:
    """The strictly lower triangle and half the diagonal."""
    n = A.shape[-1]
    ones = torch.ones(n, n, dtype=A.dtype.to_real(), device=A.device)
    return A * ((ones.tril() + ones.tril(-1)) * 0.5)


def total(*terms: Tensor | None) -> Any:
    present = [term for term in terms if term is not None]
    return functools.reduce(operator.add, present) if present else None


def _any_nonzero(x: Tensor, rank: int) -> Tensor:
    flags = x != 0
    for _ in range(rank):
        flags = flags.any(-1)
    return flags


def spare_unused(gradient: Tensor | None, *cotangents: tuple[Tensor | None, int]) -> Tensor | None:
    """Gives a zero gradient to a singular matrix whose cotangents, each given with its rank, are all zero.

    Finite entries are left alone: their derivative with respect to the cotangent is not zero.
    """
    if gradient is None or (is_free_to_read(gradient) and gradient.detach().sum().isfinite()):
        return gradient
    used = [_any_nonzero(g, rank) for g, rank in cotangents if g is not None]
    return torch.where(per_matrix(functools.reduce(operator.or_, used), 2) | gradient.isfinite(), gradient, 0)


class _Matmul(Primitive):
    schema = "_linalg_matmul(Tensor A, Tensor B) -> Tensor"
    ranks = (2, 2)

    def specs(self, A: Tensor, B: Tensor) -> list[Spec]:
        return [((A.shape[-2], B.shape[-1]), A.dtype)]

    def compute(self, A: Tensor, B: Tensor) -> Tensors:
        if owns_product(A.shape[-2], A.shape[-1], B.shape[-1]) and (backend := native.backend_for(A)):
            return tuple(native.run(backend, "matmul", 0, A, B)[:1])
        with private.disable_autocast():
            return (A @ B,)

    def save(self, operands: Tensors, outputs: Tensors) -> Tensors:
        return operands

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
