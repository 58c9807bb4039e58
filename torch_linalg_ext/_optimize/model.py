"""The Gauss-Newton model of the cost around a point, in a form that has no units."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .factors import completed, gram_schmidt, inverted, norm, reciprocal
from .losses import Loss

Bounds = tuple[Tensor, Tensor] | None


class Model(NamedTuple):
    """A step p of the free variables multiplies the cost, size^2 / 2, by about 1 + |R z + c|^2 - |c|^2, where
    z = norms p / size."""

    x: Tensor
    size: Tensor
    norms: Tensor  # of the Jacobian's columns
    is_free: Tensor  # all variables but those that the gradient presses against a bound
    R: Tensor  # of the free columns, normalized; any other, or a dependent one, has a row of zeros
    c: Tensor
    whole_R: Tensor  # of all the columns; empty if there are no bounds
    slopes: Tensor  # the cosines between the columns and the residuals
    slope_noise: Tensor  # how much of each is rounding
    cost_noise: Tensor  # and which share of the cost
    grips: Tensor  # about 1, but less for a column whose residuals are dwarfed by ones that it hardly moves

    @staticmethod
    def unknown(x: Tensor, bounds: Bounds) -> "Model":
        nan, zeros = x.new_full((), torch.nan), torch.zeros_like(x)
        R = zeros.diag()
        return Model(
            x, nan, zeros, ~zeros.bool(), R, zeros, R[:0] if bounds is None else R, zeros, zeros, nan, zeros
        )

    def is_finite(self) -> Tensor:
        return (self.size + self.norms.sum() + self.x.abs().sum() + self.slopes.abs().sum()) < torch.inf


def model_at(
    x: Tensor, r: Tensor, J: Tensor, bounds: Bounds = None, loss: Loss | None = None, f_scale: float = 1
) -> Model:
    """J holds the Jacobian's columns in its rows."""
    if loss is not None:
        r, J, roots = loss.reweighted(r, J, f_scale)
    columns = torch.cat([J, r[None]])
    moduli = columns.abs()
    sums = moduli @ torch.ones_like(r)
    scales = reciprocal(sums)
    columns = columns * scales[:, None]  # so that squares stay in range
    lengths = (columns[:, None] @ columns[:, :, None]).flatten().sqrt()
    norms = sums * lengths
    size = norms[-1] if loss is None else norm(roots)
    rounding = (4 + math.sqrt(len(r))) * torch.finfo(x.dtype).eps  # what is left of a dependent column
    factor = gram_schmidt(columns, lengths * rounding)
    R, c = factor[:, :-1] * reciprocal(lengths[:-1]), factor[:, -1] * (sums[-1] * reciprocal(size))

    # Rounding x and r changes residual i by about eps (|r_i| + sum of |J_ij x_j|).
    weights = torch.cat([x.abs(), torch.ones_like(size)[None]])
    total = weights @ sums
    errors = (weights * reciprocal(total)) @ moduli
    noise = (moduli @ errors) * reciprocal(norms) * (torch.finfo(x.dtype).eps * total * reciprocal(size))
    slopes, whole_R, is_free = c @ R, R[:0] if bounds is None else R, torch.ones_like(x, dtype=torch.bool)
    if bounds is not None:
        is_free = ~(((x <= bounds[0]) & (slopes >= 0)) | ((x >= bounds[1]) & (slopes <= 0)))
        columns = torch.cat([torch.where(is_free[:, None], R.mT, 0), c[None]])
        factor = gram_schmidt(columns, torch.full_like(c, rounding))
        R, c = factor[:, :-1], factor[:, -1]
    cost_noise = noise[-1] * norms[-1] * reciprocal(size)
    # What the slopes would be if none of their terms cancelled.
    terms = (moduli[:-1] @ (moduli[-1] * reciprocal(size))) * reciprocal(norms[:-1])
    grips = (4 * terms).clamp_max(1)
    return Model(x, size, norms[:-1], is_free, R, c, whole_R, slopes, noise[:-1], cost_noise, grips)


def covariance_of(model: Model, freedom: Tensor, is_fixed: Tensor) -> Tensor:
    """s^2 (J^T J)^-1, as in SciPy's `curve_fit`. It is infinite for what the data do not determine."""
    R = (model.whole_R if len(model.whole_R) else model.R).triu()
    inverse, is_dependent = inverted(completed(R)), R.diagonal() == 0
    # A dependent column's column of the inverse is a null vector.
    is_unknown = (is_dependent & (inverse.abs() > torch.finfo(inverse.dtype).eps ** 0.5)).any(1) | (
        freedom <= 0
    )
    root = (
        torch.where(is_dependent, 0, inverse)
        * (model.size * reciprocal(model.norms) * freedom.rsqrt())[:, None]
    )
    covariance = torch.where(is_unknown | is_unknown[:, None], torch.inf, root @ root.mT)
    return torch.where(is_fixed | is_fixed[:, None], 0, covariance)
