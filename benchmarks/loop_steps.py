"""The bodies of the programs that `loops.py` times, and their inputs. Each runs on one item or on a batch.

As in `fused_steps.py`, `xp` is torch or jax.numpy.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

MOTION = torch.eye(4) + 0.1 * torch.eye(4).roll(2, 1).triu()  # of a position and a velocity in the plane
END, TOLERANCE = 100.0, 1e-3  # of the integration
_D, _E = 1 / (2 + 2**0.5), 6 + 2**0.5


def filter_step(xp: Any, x: Any, P: Any, z: Any, noise: Any, F: Any) -> tuple[Any, Any, Any]:
    """The next state and covariance, and the log-likelihood of the position z, but for a constant."""
    x, P = F @ x, F @ P @ F.mT + noise[..., :1, None] * xp.eye(4)
    S, innovation = P[..., :2, :2] + noise[..., 1:, None] * xp.eye(2), z[..., None] - x[..., :2, :]
    inverse = xp.linalg.inv(S)
    gain = P[..., :2] @ inverse
    distance = (innovation * (inverse @ innovation)).sum((-2, -1))
    P = P - gain @ P[..., :2, :]
    return x + gain @ innovation, (P + P.mT) / 2, -(distance + xp.log(xp.linalg.det(S))) / 2


def filter_inputs(batch: int, steps: int) -> tuple[Tensor, Tensor]:
    """Each filter's variances of the process and of the sensor, and its track."""
    return 0.1 + torch.rand(batch, 2), torch.randn(batch, steps, 2).cumsum(1)


def _rates(xp: Any, y: Any, k: Any) -> Any:
    """Robertson's three reactions."""
    a, b, c = k[..., 0] * y[..., 0], k[..., 1] * y[..., 1] * y[..., 2], k[..., 2] * y[..., 1] * y[..., 1]
    return xp.stack([b - a, a - b - c, c], -1)


def _jacobian(xp: Any, y: Any, k: Any) -> Any:
    a, b, c, d = k[..., 0], k[..., 1] * y[..., 2], k[..., 1] * y[..., 1], 2 * k[..., 2] * y[..., 1]
    zero = xp.zeros_like(a)
    return xp.stack([-a, b, c, a, -b - d, -c, zero, d, zero], -1).reshape(*a.shape, 3, 3)


def ode_step(xp: Any, t: Any, h: Any, y: Any, k: Any) -> tuple[Any, Any, Any]:
    """One attempt of the Rosenbrock pair of Shampine and Reichelt, "The MATLAB ODE suite", 1997."""
    is_last = h >= END - t
    h = xp.where(is_last, END - t, h)
    inverse = xp.linalg.inv(xp.eye(3) - (_D * h)[..., None, None] * _jacobian(xp, y, k))

    def divided(v: Any) -> Any:
        return (inverse @ v[..., None])[..., 0]

    f0 = _rates(xp, y, k)
    k1 = divided(f0)
    f1 = _rates(xp, y + h[..., None] / 2 * k1, k)
    k2 = divided(f1 - k1) + k1
    new = y + h[..., None] * k2
    k3 = divided(_rates(xp, new, k) - _E * (k2 - f1) - 2 * (k1 - f0))
    error = xp.amax(abs(k1 - 2 * k2 + k3) / (1e-4 + abs(new)), -1) * h / (6 * TOLERANCE)
    is_good = error <= 1
    t = xp.where(is_good, xp.where(is_last, END, t + h), t)
    return t, h * xp.clip(0.8 * error ** (-1 / 3), 0.2, 5), xp.where(is_good[..., None], new, y)


def ode_inputs(batch: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The time, the first step, the concentrations, and rate constants that vary a hundredfold."""
    k = torch.tensor([0.04, 1e4, 3e7]) * 10 ** (2 * torch.rand(batch, 3) - 1)
    return torch.zeros(batch), torch.full((batch,), 1e-6), torch.eye(3)[0].repeat(batch, 1), k


def corner_forces(xp: Any, corners: Any, inverse_rest: Any) -> Any:
    """Of a corotated tetrahedron, for each unit of its volume."""
    F = (corners[..., 1:, :] - corners[..., :1, :]).mT @ inverse_rest
    U, _, Vh = xp.linalg.svd(F, full_matrices=False)
    R = U @ Vh
    stress = 2 * (F - R) + ((R * F).sum((-2, -1)) - 3)[..., None, None] * R
    forces = -inverse_rest @ stress.mT
    return xp.concatenate([-forces.sum(-2)[..., None, :], forces], -2)


def mesh_inputs(count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The tetrahedra of a grid, six to a cube, their inverse rest shapes, and the displaced vertices."""
    side = int((count / 6) ** (1 / 3)) + 2
    rest = torch.cartesian_prod(*[torch.arange(side)] * 3)
    origins = (rest < side - 1).all(1).nonzero()
    paths = torch.tensor([(0, *order) for order in itertools.permutations((1, side, side**2))]).cumsum(1)
    tetrahedra = (origins[..., None] + paths).flatten(0, 1)[:count]
    corners = rest[tetrahedra].float()
    edges = (corners[:, 1:] - corners[:, :1]).mT
    return tetrahedra, torch.linalg.inv(edges).contiguous(), rest + 0.05 * torch.randn(rest.shape)


def score(pose: Any, source: Any, target: Any) -> Any:
    """The truncated squared error of a 3x4 pose, over all pairs of points."""
    errors = source @ pose[..., :3].mT + pose[..., None, :, 3] - target
    return (errors * errors).sum(-1).clip(max=4.0).sum(-1)


def score_inputs(hypotheses: int, points: int) -> tuple[Tensor, Tensor, Tensor]:
    return torch.randn(hypotheses, 3, 4), torch.randn(points, 3), torch.randn(points, 3)
