"""Rigid alignment that learns to ignore wrong matches, trained through nearest_rotation.

Each problem is a few points of real terrain and a rotated, noisy copy in which some points are replaced by
wrong matches. A small model weighs each match by how well it preserves distances to the others, and weighted
Kabsch alignment gives the rotation. The only loss is the error of that rotation.
"""

from dataclasses import dataclass
from types import ModuleType

import torch
from _common import OUR_COLOUR, TORCH_COLOUR, check, race, save, start, terrain_points
from matplotlib.figure import Figure
from torch import Tensor

import torch_linalg_ext

PROBLEMS = 4096
MATCHES = 12
PATCH = 16  # Grid steps along a side of the square that one problem's points come from.
WRONG_SHARE = 0.25
NOISE = 0.005  # In km, like the points.
STEPS = 40


@dataclass
class Problems:
    source: Tensor
    target: Tensor
    rotations: Tensor
    features: Tensor


def make_problems(terrain: Tensor) -> Problems:
    rows, columns = (
        torch.randint(side - PATCH, (PROBLEMS, 1)) + torch.randint(PATCH, (PROBLEMS, MATCHES))
        for side in terrain.shape[:2]
    )
    source = terrain[rows, columns]
    source = source - source.mean(1, keepdim=True)
    skew = torch.randn(PROBLEMS, 3, 3)
    rotations = torch.matrix_exp(skew - skew.mT)
    target = source @ rotations.mT + NOISE * torch.randn_like(source)
    wrong = torch.arange(MATCHES)[:, None] < WRONG_SHARE * MATCHES
    target = torch.where(wrong, 0.4 * torch.randn_like(target), target)
    # A rigid motion preserves distances. A match's features are order statistics of how far it fails to.
    stretch = (torch.cdist(source, source) - torch.cdist(target, target)).abs().sort().values
    return Problems(source, target, rotations, (stretch[..., [2, 4, 6, 9]] + NOISE).log())


def nearest_rotation(linalg: ModuleType, A: Tensor) -> Tensor:
    """Ours is one op. With torch.linalg it is assembled from an SVD."""
    if linalg is not torch.linalg:
        rotation: Tensor = linalg.nearest_rotation(A)
        return rotation
    U, _, Vh = torch.linalg.svd(A)
    reflects = torch.linalg.det(U.detach() @ Vh.detach()) < 0
    rotation = torch.where(reflects[:, None, None] & (torch.arange(3) == 2), -U, U) @ Vh
    return rotation


def align(linalg: ModuleType, problems: Problems, parameters: Tensor) -> Tensor:
    weights = (problems.features @ parameters).softmax(-1)[..., None]
    centred = problems.target - (weights * problems.target).sum(1, keepdim=True)
    return nearest_rotation(linalg, (weights * centred).mT @ problems.source)


def train(linalg: ModuleType, problems: Problems) -> tuple[Tensor, list[float]]:
    parameters = torch.zeros(problems.features.shape[-1], requires_grad=True)
    optimiser = torch.optim.Adam([parameters], lr=0.04)
    losses = []
    for _ in range(STEPS):
        optimiser.zero_grad()
        loss = (align(linalg, problems, parameters) - problems.rotations).flatten(1).norm(dim=1).mean()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
    return parameters.detach(), losses


def degrees_between(first: Tensor, second: Tensor) -> Tensor:
    chord = (first - second).square().sum((1, 2)).sqrt()
    return 2 * (chord / 8**0.5).clamp(max=1).asin().rad2deg()


def draw(losses: list[float], torch_losses: list[float], before: Tensor, after: Tensor) -> Figure:
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    curve, histogram = figure.subplots(1, 2)
    curve.semilogy(losses, color=OUR_COLOUR, linewidth=3, label="nearest_rotation")
    curve.semilogy(torch_losses, "--", color=TORCH_COLOUR, label="assembled from torch.linalg.svd")
    curve.set(title="Training", xlabel="step", ylabel="mean distance to the true rotation")
    curve.legend()
    bins = torch.logspace(-2, 2.3, 70).tolist()
    histogram.hist(before.numpy(), bins, color="grey", alpha=0.7, label="equal weights")
    histogram.hist(after.numpy(), bins, color=OUR_COLOUR, alpha=0.7, label="learned weights")
    histogram.set(title="Unseen problems", xscale="log", xlabel="rotation error (degrees)", ylabel="problems")
    histogram.legend()
    return figure


def main() -> None:
    picture = start(__doc__)
    terrain = terrain_points() / 1000
    training, unseen = make_problems(terrain), make_problems(terrain)

    (parameters, losses), (torch_parameters, torch_losses) = race(
        f"{STEPS} training steps on {PROBLEMS:,} problems", lambda linalg: train(linalg, training)
    )
    agree = torch_linalg_ext.allclose(parameters, torch_parameters, atol=0.02)
    check("the learned parameters agree with torch.linalg's", agree)
    before, after = (
        degrees_between(align(torch_linalg_ext.linalg, unseen, each), unseen.rotations)
        for each in (torch.zeros_like(parameters), parameters)
    )
    check(
        f"the median unseen error falls from {before.median():.1f} to {after.median():.1f} degrees",
        after.median() < before.median() / 10,
    )

    save(draw(losses, torch_losses, before, after), picture)


if __name__ == "__main__":
    main()
