"""Newton's step for an inverse (the Newton-Schulz iteration).

A factorization can leave an ulp of an inverse's large entries in the place of its small ones and its zeros,
and a derivative multiplies those by the matrix's large entries. The step squares that error.
"""

from typing import Any

import torch
from torch import Tensor

from .._dispatch.kernel import Spec, Tensors
from .._dispatch.primitive import Primitive
from .algebra import eye, mm

_NOISE_ULPS = 16  # as in csrc/kernels/pinv_backward.h


def newton_step(A: Tensor, X: Tensor) -> Any:
    """(I - X A) X, which is zero but for rounding if X is the inverse or the pseudoinverse of A."""
    return mm(eye(A, A.shape[-1]) - mm(X, A), X)


class _NoiseStep(Primitive):
    """The step for the entries of X that are, and stay, a few ulps of the largest. The whole step would
    multiply the error of A X by the condition number."""

    schema = "_linalg_noise_step(Tensor A, Tensor X) -> Tensor"
    ranks = (2, 2)
    differentiable = False

    def specs(self, A: Tensor, X: Tensor) -> list[Spec]:
        return [(X.shape[-2:], X.dtype)]

    def compute(self, A: Tensor, X: Tensor) -> Tensors:
        step = newton_step(A, X)
        if step.numel() == 0:
            return (step,)
        sizes = X.abs()
        noise = sizes.amax((-2, -1), keepdim=True) * (_NOISE_ULPS * torch.finfo(X.dtype).eps)
        return (torch.where(sizes + step.abs() < noise, step, 0),)


_NOISE_STEP = _NoiseStep()


def without_noise(A: Tensor, X: Tensor) -> Any:
    """The pseudoinverse X of A, with its smallest entries refined."""
    return X + _NOISE_STEP(A.detach(), X.detach())[0]
