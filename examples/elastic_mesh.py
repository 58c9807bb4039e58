"""A soft beam of tetrahedra swings under its weight. One fused kernel computes all the elastic forces.

Each tetrahedron reads its corners from the shared table of vertices, and adds its forces into a shared sum.
The rotation in its corotated stress comes from an SVD whose singular values start out equal.
"""

import itertools
from collections.abc import Callable

import torch
from _common import OUR_COLOUR, check, race_between, save, start
from matplotlib.figure import Figure
from torch import Tensor

import torch_linalg_ext

SIDES = (33, 7, 7)  # vertices along each axis, a unit apart and of unit mass
GRAVITY = torch.tensor([0.0, 0.0, -2e-4])
TIME_STEP, STEPS, FRAMES = 0.2, 1200, 4


def grid() -> tuple[Tensor, Tensor]:
    """The vertices, and six tetrahedra for each cube."""
    vertices = torch.cartesian_prod(*map(torch.arange, SIDES))
    origins = (vertices < torch.tensor(SIDES) - 1).all(1).nonzero()
    orders = itertools.permutations((1, SIDES[2], SIDES[1] * SIDES[2]))
    paths = torch.tensor([(0, *order) for order in orders]).cumsum(1)
    return vertices.float(), (origins[..., None] + paths).flatten(0, 1)


def edges(corners: Tensor) -> Tensor:
    return (corners[..., 1:, :] - corners[..., :1, :]).mT


def forces(tetrahedra: Tensor, inverse_rest: Tensor, vertices: Tensor) -> Tensor:
    """On every vertex, from one tetrahedron or from a batch of them."""
    F = edges(vertices[tetrahedra]) @ inverse_rest
    U, _, Vh = torch.linalg.svd(F)
    R = U @ Vh
    stress = 2 * (F - R) + ((R * F).sum((-2, -1), keepdim=True) - 3) * R
    each = -inverse_rest @ stress.mT / 6
    each = torch.cat([-each.sum(-2, keepdim=True), each], -2)
    return torch.zeros_like(vertices).index_add(0, tetrahedra.flatten(), each.reshape(-1, 3))


fused = torch_linalg_ext.fuse(forces, in_dims=(0, 0, None), out_dims="sum", strict=True)


def simulate(elastic: Callable[[Tensor], Tensor], rest: Tensor) -> list[Tensor]:
    """The vertices at evenly spaced times. The end at x = 0 is clamped."""
    x, velocity, is_free, frames = rest, torch.zeros_like(rest), rest[:, :1] > 0, [rest]
    for step in range(1, STEPS + 1):
        velocity = (velocity + TIME_STEP * (elastic(x) + GRAVITY)) * is_free
        x = x + TIME_STEP * velocity
        if step % (STEPS // FRAMES) == 0:
            frames.append(x)
    return frames


def draw(frames: list[Tensor]) -> Figure:
    figure = Figure(figsize=(8, 6), layout="constrained")
    axes = figure.subplots()
    for number, x in enumerate(frames):
        side = x.view(*SIDES, 3)[:, 0, :, ::2].numpy()
        for lines in (side, side.swapaxes(0, 1)):
            axes.plot(lines[..., 0], lines[..., 1], color=OUR_COLOUR, alpha=0.15 if number < FRAMES else 1)
    axes.set(title=f"The beam's side, every {STEPS // FRAMES} steps", xlabel="x", ylabel="z", aspect="equal")
    return figure


def main() -> None:
    picture = start(__doc__)
    rest, tetrahedra = grid()
    mesh = tetrahedra, torch.linalg.inv(edges(rest[tetrahedra]))
    frames = simulate(lambda x: fused(*mesh, x), rest)
    sag = (rest - frames[-1])[:, 2].max()
    check(f"the free end has dropped by {sag:.1f}", 1 < sag < SIDES[0])

    bent = frames[-1]
    ours, expected = race_between(
        f"forces of {len(tetrahedra):,} tetrahedra", lambda: fused(*mesh, bent), lambda: forces(*mesh, bent)
    )
    check("the forces agree with torch.linalg's", torch_linalg_ext.allclose(ours, expected, atol=3e-5))
    check("they add up to zero", ours.sum(0).abs().max() < 1e-5 * ours.abs().sum())
    save(draw(frames), picture)


if __name__ == "__main__":
    main()
