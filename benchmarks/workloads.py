"""Whole programs in plain batched PyTorch, as a user would write them. `programs.py` times them.

None of them knows of this package. Each takes any batch shape, so it also runs on one item.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

STATES, OBSERVED, KALMAN_STEPS = 6, 3, 8
FEM_STEPS, TIME_STEP, SHEAR, BULK = 3, 0.02, 2.0, 5.0
CONTROLS, HORIZON = 3, 10
WIDTH, HEADS, TOKENS, LAYERS = 64, 4, 32, 2


@dataclass(frozen=True)
class Workload:
    function: Callable[..., tuple[Tensor, ...]]
    inputs: Callable[[int], tuple[Tensor, ...]]  # for a batch size; those to be learned require grad
    in_dims: tuple[int | None, ...]  # as for vmap: None marks an input that the batch shares

    def on(self, device: str, batch: int) -> tuple[Tensor, ...]:
        return tuple(x.detach().to(device).requires_grad_(x.requires_grad) for x in self.inputs(batch))


def _learned(x: Tensor) -> Tensor:
    return x.requires_grad_()


def _definite(*shape: int) -> Tensor:
    X = torch.randn(*shape, shape[-1])
    return X @ X.mT / shape[-1] + torch.eye(shape[-1])


def _apply(A: Tensor, x: Tensor) -> Tensor:
    return torch.einsum("...ij,...j->...i", A, x)


def kalman_predict(x: Tensor, P: Tensor, F: Tensor, Q: Tensor) -> tuple[Tensor, Tensor]:
    return _apply(F, x), F @ P @ F.mT + Q


def kalman_update(x: Tensor, P: Tensor, z: Tensor, H: Tensor, R: Tensor) -> tuple[Tensor, Tensor]:
    """In Joseph's form, which keeps P positive definite."""
    HP = H @ P
    K = torch.linalg.solve(HP @ H.mT + R, HP).mT
    J = torch.eye(STATES, device=P.device) - K @ H
    return x + _apply(K, z - _apply(H, x)), J @ P @ J.mT + K @ R @ K.mT


def kalman_step(
    x: Tensor, P: Tensor, z: Tensor, F: Tensor, H: Tensor, Q: Tensor, R: Tensor
) -> tuple[Tensor, Tensor]:
    return kalman_update(*kalman_predict(x, P, F, Q), z, H, R)


def kalman_smoother(
    x: Tensor, P: Tensor, z: Tensor, F: Tensor, H: Tensor, Q: Tensor, R: Tensor
) -> tuple[Tensor, Tensor]:
    """The filter, then the Rauch-Tung-Striebel pass. Returns every mean, and the first covariance."""
    predicted, filtered = [], []
    for observation in z.unbind(-2):
        predicted.append(kalman_predict(x, P, F, Q))
        x, P = kalman_update(*predicted[-1], observation, H, R)
        filtered.append((x, P))
    means = [x]
    for (x_now, P_now), (x_next, P_next) in zip(filtered[-2::-1], predicted[:0:-1], strict=True):
        G = torch.linalg.solve(P_next, F @ P_now).mT
        x = x_now + _apply(G, x - x_next)
        P = P_now + G @ (P - P_next) @ G.mT
        means.append(x)
    return torch.stack(means[::-1], -2), P


def _kalman_inputs(batch: int) -> tuple[Tensor, ...]:
    return (
        torch.randn(batch, STATES),
        _definite(batch, STATES),
        torch.randn(batch, KALMAN_STEPS, OBSERVED),
        _learned(0.9 * torch.eye(STATES) + 0.1 * torch.randn(STATES, STATES)),
        torch.randn(OBSERVED, STATES),
        _learned(0.1 * _definite(STATES)),
        _learned(0.2 * _definite(OBSERVED)),
    )


def corotated_stress(F: Tensor) -> Tensor:
    """The first Piola-Kirchhoff stress of the fixed corotated model, for deformation gradients F."""
    U, _, Vh = torch.linalg.svd(F)
    J = torch.linalg.det(F)[..., None, None]
    return 2 * SHEAR * (F - U @ Vh) + BULK * (J - 1) * J * torch.linalg.inv(F).mT


def fem_steps(x: Tensor, v: Tensor, rest_inverse: Tensor) -> tuple[Tensor, Tensor]:
    """Symplectic Euler steps of tetrahedra, whose four vertices are the rows of x."""
    for _ in range(FEM_STEPS):
        edges = (x[..., 1:, :] - x[..., :1, :]).mT
        forces = -rest_inverse @ corotated_stress(edges @ rest_inverse).mT
        v = v + TIME_STEP * torch.cat([-forces.sum(-2, keepdim=True), forces], -2)
        x = x + TIME_STEP * v
    return x, v


def _fem_inputs(batch: int) -> tuple[Tensor, ...]:
    rest = torch.cat([torch.zeros(1, 3), torch.eye(3)]) + 0.05 * torch.randn(batch, 4, 3)
    rest_inverse = torch.linalg.inv((rest[:, 1:] - rest[:, :1]).mT).contiguous()
    x = rest + 0.08 * torch.randn(batch, 4, 3)
    return _learned(x), _learned(0.1 * torch.randn(batch, 4, 3)), rest_inverse


def splat_projection(
    mean: Tensor, quaternion: Tensor, scale: Tensor, camera: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The centre, inverse covariance and radius of each 3D Gaussian on the image plane."""
    w, x, y, z = (quaternion / quaternion.square().sum(-1, keepdim=True).sqrt()).unbind(-1)
    entries = [
        *(1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)),
        *(2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)),
        *(2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)),
    ]
    M = torch.stack(entries, -1).unflatten(-1, (3, 3)) * scale[..., None, :]
    across, up, depth = _apply(camera, mean).unbind(-1)
    u, v, zero = across / depth, up / depth, torch.zeros_like(depth)
    J = torch.stack([1 / depth, zero, -u / depth, zero, 1 / depth, -v / depth], -1).unflatten(-1, (2, 3))
    T = J @ camera
    covariance = T @ (M @ M.mT) @ T.mT + 0.3 * torch.eye(2, device=T.device)
    radius = 3 * torch.linalg.eigvalsh(covariance)[..., 1].sqrt()
    return torch.stack([u, v], -1), torch.linalg.inv(covariance), radius


def _splat_inputs(batch: int) -> tuple[Tensor, ...]:
    mean = torch.rand(batch, 3) + torch.tensor([-0.5, -0.5, 1.0])
    camera = torch.tensor([[0.96, 0.0, 0.28], [0.0, 1.0, 0.0], [-0.28, 0.0, 0.96]])
    return _learned(mean), _learned(torch.randn(batch, 4)), _learned(0.2 + torch.rand(batch, 3)), camera


def riccati_step(P: Tensor, A: Tensor, B: Tensor, Q: Tensor, R: Tensor) -> tuple[Tensor, Tensor]:
    """The cost-to-go one step earlier, and the gain."""
    BtP = B.mT @ P
    K = torch.linalg.solve(R + BtP @ B, BtP @ A)
    return Q + A.mT @ P @ (A - B @ K), K


def lqr(x: Tensor, A: Tensor, B: Tensor, Q: Tensor, R: Tensor) -> tuple[Tensor, Tensor]:
    """The states and controls of a finite-horizon regulator."""
    P, gains = Q, []
    for _ in range(HORIZON):
        P, K = riccati_step(P, A, B, Q, R)
        gains.append(K)
    states, controls = [], []
    for K in reversed(gains):
        controls.append(-_apply(K, x))
        x = _apply(A, x) + _apply(B, controls[-1])
        states.append(x)
    return torch.stack(states, -2), torch.stack(controls, -2)


def _lqr_inputs(batch: int) -> tuple[Tensor, ...]:
    A = 0.9 * torch.eye(STATES) + 0.1 * torch.randn(batch, STATES, STATES)
    B = 0.5 * torch.randn(batch, STATES, CONTROLS)
    return torch.randn(batch, STATES), _learned(A), _learned(B), _definite(STATES), _definite(CONTROLS)


def multivariate_normal(mean: Tensor, covariance: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    normal = torch.distributions.MultivariateNormal(mean, covariance)
    return normal.log_prob(x), normal.entropy()


def _normal_inputs(batch: int) -> tuple[Tensor, ...]:
    return _learned(torch.randn(batch, 3)), _learned(_definite(batch, 3)), torch.randn(batch, 3)


def transformer(x: Tensor, *weights: Tensor) -> tuple[Tensor]:
    """Encoder layers with the attention written out, so that its products pass through `bmm`."""
    for layer in range(LAYERS):
        to_heads, from_heads, widen, narrow = weights[4 * layer : 4 * layer + 4]
        heads = (torch.layer_norm(x, (WIDTH,)) @ to_heads).unflatten(-1, (3, HEADS, -1))
        q, k, v = heads.transpose(-2, -4).unbind(-3)
        attention = (q @ k.mT / q.shape[-1] ** 0.5).softmax(-1)
        x = x + (attention @ v).transpose(-2, -3).flatten(-2) @ from_heads
        x = x + torch.nn.functional.gelu(torch.layer_norm(x, (WIDTH,)) @ widen) @ narrow
    return (x,)


def _transformer_inputs(batch: int) -> tuple[Tensor, ...]:
    shapes = [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)] * LAYERS
    weights = (_learned(torch.randn(shape) / shape[0] ** 0.5) for shape in shapes)
    return torch.randn(batch, TOKENS, WIDTH), *weights


KALMAN = Workload(kalman_smoother, _kalman_inputs, (0, 0, 0, None, None, None, None))
FEM = Workload(fem_steps, _fem_inputs, (0, 0, 0))
SPLATS = Workload(splat_projection, _splat_inputs, (0, 0, 0, None))
LQR = Workload(lqr, _lqr_inputs, (0, 0, 0, None, None))
NORMAL = Workload(multivariate_normal, _normal_inputs, (0, 0, 0))
TRANSFORMER = Workload(transformer, _transformer_inputs, (0, *[None] * 4 * LAYERS))


def forward_and_backward(workload: Workload, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """A loss of all the outputs, then its gradient for each learned input."""
    loss = sum(y.square().mean() for y in workload.function(*inputs))
    return loss, *torch.autograd.grad(loss, [x for x in inputs if x.requires_grad])
