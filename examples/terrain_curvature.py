"""Principal curvatures of real terrain, with pinv, solve and eig in one fused kernel.

Fits a quadric to the 5x5 heights around every point of an elevation model. Neighbours count for less the
further above or below the point they lie, which keeps ridges sharp and gives every point a system of its own.
The eigenvalues of the quadric's shape operator are the principal curvatures. A backward pass then finds how
the terrain's bending energy depends on each height.

The function of one point is plain PyTorch. Torch runs it on the batch, and `fuse` runs the same text:
on a GPU, if torch sees one.
"""

from collections.abc import Callable

import torch
from _common import check, load_terrain, race_between, save, start
from matplotlib.colors import LightSource
from matplotlib.figure import Figure
from torch import Tensor

import torch_linalg_ext

WINDOW = 5
HEIGHT_SCALE = 0.05  # A neighbour this many km above or below has half the weight.

Y, X = (torch.cartesian_prod(torch.arange(WINDOW), torch.arange(WINDOW)) - WINDOW // 2).float().T
BASIS = torch.stack([torch.ones_like(X), X, Y, X * X / 2, X * Y, Y * Y / 2], dim=-1)
PRODUCTS = (BASIS[:, :, None] * BASIS[:, None, :]).flatten(1)

AtPoint = Callable[[Tensor, Tensor], Tensor]


def function_on(device: str) -> AtPoint:
    basis, products = BASIS.to(device), PRODUCTS.to(device)

    def at_point(window: Tensor, steps: Tensor) -> Tensor:
        """The two curvatures, ascending, from the 25 heights around a point. Valleys are positive."""
        rise = window - window[..., WINDOW**2 // 2, None]
        weights = 1 / (1 + (rise / HEIGHT_SCALE).square())
        inverse = torch.linalg.pinv((weights @ products).unflatten(-1, (6, 6)))
        quadric = (inverse * ((weights * rise) @ basis)[..., None, :]).sum(-1)
        _, p, q, r, s, t = (quadric / steps).unbind(-1)  # z, z_x, z_y, z_xx, z_xy and z_yy

        first_form = torch.stack([1 + p * p, p * q, p * q, 1 + q * q], dim=-1)
        second_form = torch.stack([r, s, s, t], dim=-1) / (1 + p * p + q * q).sqrt()[..., None]
        shape_operator = torch.linalg.solve(
            first_form.unflatten(-1, (2, 2)), second_form.unflatten(-1, (2, 2))
        )
        curvatures: Tensor = torch.linalg.eig(shape_operator).eigenvalues.real
        return curvatures.sort().values

    return at_point


def principal_curvatures(function: AtPoint, heights: Tensor, dx: float, dy: float) -> Tensor:
    """At every inner point."""
    windows = heights.unfold(0, WINDOW, 1).unfold(1, WINDOW, 1)
    steps = torch.tensor([1, dx, dy, dx * dx, dx * dy, dy * dy], device=heights.device)
    return function(windows.reshape(-1, WINDOW**2), steps).unflatten(0, windows.shape[:2])


def bending_gradient(function: AtPoint, heights: Tensor, dx: float, dy: float) -> Tensor:
    heights = heights.detach().requires_grad_()
    energy = principal_curvatures(function, heights, dx, dy).square().sum() * dx * dy
    return torch.autograd.grad(energy, heights)[0]


def draw(heights: Tensor, dx: float, dy: float, curvatures: Tensor, gradient: Tensor) -> Figure:
    figure = Figure(figsize=(13, 5.4), layout="constrained")
    relief, *others = figure.subplots(1, 3, sharey=True)
    extent = (0, heights.shape[1] * dx, 0, heights.shape[0] * dy)
    image = relief.imshow(heights, cmap="gist_earth", origin="lower", extent=extent)
    shade = LightSource().hillshade(heights.flip(0).numpy(), dx=dx, dy=dy)
    relief.imshow(shade, cmap="gray", alpha=0.4, extent=extent)
    relief.set(title="Jacksboro fault, Tennessee", xlabel="km east", ylabel="km north")
    figure.colorbar(image, location="bottom", label="height (km)")

    strongest = curvatures.gather(-1, curvatures.abs().argmax(-1, keepdim=True))[..., 0]
    panels = [
        (strongest, "RdBu", "Stronger principal curvature", "1/km: ridges red, valleys blue"),
        (gradient, "PuOr", "Gradient of the bending energy", "per km of height"),
    ]
    for axes, (values, colours, title, label) in zip(others, panels, strict=True):
        limit = float(values.abs().quantile(0.99))
        image = axes.imshow(values, cmap=colours, vmin=-limit, vmax=limit, origin="lower", extent=extent)
        axes.set(title=title, xlabel="km east")
        figure.colorbar(image, location="bottom", label=label)
    return figure


def main() -> None:
    picture = start(__doc__)
    heights, dx, dy = load_terrain()
    heights, dx, dy = heights / 1000, dx / 1000, dy / 1000  # In km.

    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda":  # The times include the copy of the results.
        print(f"Ours runs on {torch.cuda.get_device_name()}. Torch runs on the CPU: its eig is not batched.")
    at_point, on_device = function_on("cpu"), heights.to(device)
    fused = torch_linalg_ext.fuse(function_on(device), in_dims=(0, None), strict=True)

    curvatures, expected = race_between(
        "Curvatures",
        lambda: principal_curvatures(fused, on_device, dx, dy).cpu(),
        lambda: principal_curvatures(at_point, heights, dx, dy),
    )
    close = torch_linalg_ext.isclose(curvatures, expected, rtol=1e-3, atol=2e-3)
    check(f"the curvatures at all {close[..., 0].numel():,} points agree with torch.linalg's", close.all())

    gradient, expected = race_between(
        "With the backward pass",
        lambda: bending_gradient(fused, on_device, dx, dy).cpu(),
        lambda: bending_gradient(at_point, heights, dx, dy),
    )
    close = torch_linalg_ext.isclose(gradient, expected, rtol=1e-3, atol=1e-3 * float(expected.abs().max()))
    check("the gradient of the bending energy agrees with torch.linalg's", close.all())

    save(draw(heights, dx, dy, curvatures, gradient), picture)


if __name__ == "__main__":
    main()
