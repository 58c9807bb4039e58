"""The three steps that `fused.py` times. Each runs on one item or on a batch.

They are written against an array module `xp`, torch or jax.numpy, so that every library runs the same text.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


def kalman(xp: Any, x: Any, P: Any, z: Any, F: Any, H: Any, Q: Any, R: Any) -> tuple[Any, Any]:
    """Predicts six states, and updates them from three observations in Joseph's form."""
    x, P = F @ x, F @ P @ F.mT + Q
    gain = xp.linalg.solve(H @ P @ H.mT + R, H @ P).mT
    kept = xp.eye(6) - gain @ H
    return x + gain @ (z - H @ x), kept @ P @ kept.mT + gain @ R @ gain.mT


def splat(xp: Any, quaternion: Any, scale: Any, J: Any) -> tuple[Any, Any]:
    """The inverse covariance and the radius of a 3D Gaussian, projected by the Jacobian J."""
    unit = quaternion / xp.sqrt((quaternion * quaternion).sum(-1)[..., None])
    w, x, y, z = unit.unbind(-1) if xp is torch else xp.unstack(unit, axis=-1)
    entries = [
        *(1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)),
        *(2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)),
        *(2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)),
    ]
    axes = J @ (xp.stack(entries, -1).reshape(*w.shape, 3, 3) * scale[..., None, :])
    covariance = axes @ axes.mT + 0.3 * xp.eye(2)
    return xp.linalg.inv(covariance), xp.sqrt(xp.linalg.eigvalsh(covariance)[..., 1])


def stress(xp: Any, F: Any, C: Any) -> tuple[Any, Any]:
    """Advances a deformation gradient by the velocity gradient C, and returns its corotated stress too."""
    F = (xp.eye(3) + 0.01 * C) @ F
    U, _, Vh = xp.linalg.svd(F, full_matrices=False)
    volume = xp.linalg.det(F)[..., None, None]
    return F, 2 * (F - U @ Vh) @ F.mT + xp.eye(3) * volume * (volume - 1)


def _kalman_inputs(batch: int) -> tuple[Tensor, ...]:
    root = torch.randn(batch, 6, 6)
    own = torch.randn(batch, 6, 1), root @ root.mT + torch.eye(6), torch.randn(batch, 3, 1)
    return *own, torch.randn(6, 6) / 3, torch.randn(3, 6), 0.1 * torch.eye(6), 0.2 * torch.eye(3)


def _splat_inputs(batch: int) -> tuple[Tensor, ...]:
    return torch.randn(batch, 4), torch.rand(batch, 3), torch.randn(batch, 2, 3)


def _stress_inputs(batch: int) -> tuple[Tensor, ...]:
    return torch.eye(3) + 0.2 * torch.randn(batch, 3, 3), torch.randn(batch, 3, 3)


class Step(NamedTuple):
    function: Callable[..., tuple[Any, Any]]
    inputs: Callable[[int], tuple[Tensor, ...]]
    in_dims: tuple[int | None, ...]  # the backward pass is for the inputs that are not shared


STEPS = {
    "Kalman step": Step(kalman, _kalman_inputs, (0, 0, 0, None, None, None, None)),
    "splat": Step(splat, _splat_inputs, (0, 0, 0)),
    "stress": Step(stress, _stress_inputs, (0, 0)),
}
