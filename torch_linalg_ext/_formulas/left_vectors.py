"""Whether the eigenvectors of a general matrix are independent enough to have a derivative.

Neither test depends on the units of the coordinates, so they judge the matrix as balancing leaves it.
"""

import torch
from torch import Tensor

from .._dispatch.shapes import per_matrix
from .._fallbacks.gaps import gaps
from .algebra import conj, diagonal, mm
from .ties import Ties


def judge(L: Tensor, V: Tensor, inverse: Tensor) -> tuple[Tensor, Ties]:
    """Given V^-1, that matrix or NaN where the vectors are numerically dependent; and the ties among L.

    With w a row of V^-1 and v its column of V, sum |w[k] v[k]| is the least condition number that a change
    of units can give the eigenvalue. It must not be near 1 / ulp.

    Units can also shrink the coupling in a triangular Jordan block at will, so a tie has a second test. The
    terms v w of a defective cluster's projector cancel, and they must not exceed it by 1 / sqrt(ulp).
    """
    V, W, ulp = V.detach(), inverse.detach(), torch.finfo(V.dtype).eps
    shares = (V * W.mT).abs()
    ties = Ties(L, shares)
    ill_conditioned = ~(shares.sum(-2) * (8 * ulp) < 1)

    scale = W.abs().sum(-1, keepdim=True).reciprocal()
    overlaps = torch.where(ties.doubtful(gaps(L.detach())), mm(conj(W * scale), W.mT) * scale, 0)
    projected = mm(overlaps, V.mT).abs().square().sum(-1)  # the projector, applied to w^H
    defective = projected < diagonal(overlaps).abs().square() * ulp

    dependent = (ill_conditioned | defective).any(-1)
    return inverse * per_matrix(torch.where(dependent, torch.nan, scale.new_ones(())), 2), ties
