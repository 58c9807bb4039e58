"""The second look of csrc/algorithms/small_eigenvalues.h, for one matrix in double precision."""

import torch
from torch import Tensor

from .parts import diagonal, eye
from .precision import split_product


def _vectors(T: Tensor, places: Tensor, least_gaps: Tensor) -> Tensor:
    """The eigenvectors of a triangular T for the values at some places, as columns."""
    Z, values = eye(T, len(T))[:, places], diagonal(T)[places]
    for i in reversed(range(int(places.max()))):
        gaps = values - T[i, i]
        Z[i] += torch.where(gaps.abs() > least_gaps, T[i, i + 1 :] @ Z[i + 1 :] / gaps, 0)
    return Z


def refine_small_eigenvalues(
    A: Tensor, T: Tensor, Q: Tensor, noise: Tensor, ulp: float, as_given: bool
) -> None:
    """Given A = Q T Q^H, improves the values on T's diagonal that are within their noise of zero, and lowers
    that noise. `ulp` is the accuracy of A's entries."""
    values = diagonal(T)
    (places,) = (values.abs() < noise).nonzero(as_tuple=True)
    if len(places) == 0:
        return
    least = noise[places] / 64
    X = Q @ _vectors(T, places, least)
    Y = Q.conj() @ _vectors(T.mT.flip(0, 1), len(T) - 1 - places, least).flip(0)
    quotients = (Y * torch.add(*split_product(A.to(T.dtype), X))).sum(0)
    rounding = (Y.abs().square() * (A.abs().square() @ X.abs().square())).sum(0).sqrt()
    rounding *= 0.433 * max(len(T), 3) ** 0.5 * ulp * (len(places) - as_given)
    taken = ((quotients - values[places]).abs() < noise[places]) & rounding.isfinite()
    values[places[taken]] = quotients[taken]
    noise[places[taken]] = torch.maximum(rounding, least)[taken]
