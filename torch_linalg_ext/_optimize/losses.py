"""SciPy's robust losses. With z = (r / f_scale)^2, a residual r costs f_scale^2 rho(z) / 2."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# Where the loss is straight or concave, the Gauss-Newton model keeps this share of the curvature that
# reweighted least squares would give it. With none, a fit whose residuals are all outliers has no model.
_LEAST_CURVATURE = 0.1


class Loss(NamedTuple):
    rho: Callable[[Tensor], Tensor]
    slope: Callable[[Tensor], Tensor]  # rho'
    bend: Callable[[Tensor], Tensor]  # 1 + 2 z rho'' / rho'

    def reweighted(self, r: Tensor, J: Tensor, f_scale: float) -> tuple[Tensor, Tensor, Tensor]:
        """Residuals and a Jacobian whose squares have the gradient and curvature of the cost (Triggs et al.,
        Bundle adjustment, section 4.3); and numbers whose squares add up to twice the cost."""
        z = (r / f_scale).square()
        slope, bend = self.slope(z), self.bend(z).clamp_min(_LEAST_CURVATURE)
        shrinking = torch.where(z < torch.finfo(z.dtype).eps, 1, self.rho(z) / z)
        return r * (slope / bend).sqrt(), J * (slope * bend).sqrt(), r * shrinking.sqrt()


LOSSES: dict[str, Loss | None] = {
    "linear": None,
    "soft_l1": Loss(lambda z: 2 * z / ((1 + z).sqrt() + 1), lambda z: (1 + z).rsqrt(), lambda z: 1 / (1 + z)),
    "huber": Loss(
        lambda z: torch.where(z <= 1, z, 2 * z.clamp_min(1).sqrt() - 1),
        lambda z: z.clamp_min(1).rsqrt(),
        lambda z: (z <= 1).to(z.dtype),
    ),
    "cauchy": Loss(lambda z: z.log1p(), lambda z: 1 / (1 + z), lambda z: 2 / (1 + z) - 1),
    "arctan": Loss(lambda z: z.atan(), lambda z: 1 / (1 + z * z), lambda z: 4 / (1 + z * z) - 3),
}
