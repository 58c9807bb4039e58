"""Surface normals of a point cloud, with eigh.

The cloud is an unordered random sample of an elevation model. The normal at a point is the direction
in which its nearest neighbours spread least: the first eigenvector of their covariance.
"""

from types import ModuleType

import torch
from _common import OUR_COLOUR, check, race, save, start, terrain_points
from matplotlib.figure import Figure
from torch import Tensor
from torch.nn.functional import normalize

import torch_linalg_ext

SIDE = 150  # Of the square of the grid that is sampled.
POINTS = 16_000
NEIGHBOURS = 9


def neighbourhood_covariances(points: Tensor) -> Tensor:
    nearest = [torch.cdist(part, points).topk(NEIGHBOURS, largest=False).indices for part in points.chunk(64)]
    neighbours = points[torch.cat(nearest)]
    centred = neighbours - neighbours.mean(1, keepdim=True)
    return centred.mT @ centred / NEIGHBOURS


def upward_normals(linalg: ModuleType, covariances: Tensor) -> Tensor:
    normals = linalg.eigh(covariances).eigenvectors[..., 0]
    return torch.where(normals[:, 2:] < 0, -normals, normals)


def draw(points: Tensor, normals: Tensor, errors: Tensor) -> Figure:
    figure = Figure(figsize=(13, 4.8), layout="constrained")
    by_height, by_normal, histogram = figure.subplots(1, 3)
    east, north, up = (points / 1000).T
    by_height.scatter(east, north, c=up, s=5, linewidths=0, cmap="gist_earth")
    by_height.set(title="The cloud, coloured by height", xlabel="km east", ylabel="km north", aspect="equal")
    colours = (0.5 + normals * torch.tensor([1.2, 1.2, 0.4])).clamp(0, 1)
    by_normal.scatter(east, north, c=colours.numpy(), s=5, linewidths=0)
    by_normal.set(title="Normals: red east, green north, blue up", xlabel="km east", aspect="equal")
    histogram.hist(errors.numpy(), bins=60, color=OUR_COLOUR)
    histogram.set(title="Angle to the full grid's normals", xlabel="degrees", ylabel="points")
    return figure


def main() -> None:
    picture = start(__doc__)
    grid = terrain_points()[:SIDE, :SIDE]
    grid = grid - grid.mean((0, 1))
    northward, eastward = torch.gradient(grid, dim=(0, 1))
    grid_normals = normalize(torch.cross(eastward, northward, dim=-1), dim=-1)
    chosen = torch.randperm(SIDE * SIDE)[:POINTS]
    points, grid_normals = grid.flatten(0, 1)[chosen], grid_normals.flatten(0, 1)[chosen]

    covariances = neighbourhood_covariances(points)
    normals, expected = race(
        f"Normals from {POINTS:,} covariances", lambda linalg: upward_normals(linalg, covariances)
    )
    check("the normals agree with torch.linalg's", torch_linalg_ext.allclose(normals, expected, atol=1e-3))
    errors = (normals * grid_normals).sum(-1).clamp(max=1).acos().rad2deg()
    check(
        f"the median angle to the full grid's normals is {errors.median():.1f} degrees", errors.median() < 5
    )

    save(draw(points, normals, errors), picture)


if __name__ == "__main__":
    main()
