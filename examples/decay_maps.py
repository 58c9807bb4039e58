"""Maps of a decay's height and rate with their uncertainties, from a bounded fit in every pixel.

A multi-echo MRI scan is simulated from a real slice of a head: each pixel's signal decays at its own rate,
and is measured at a few times, with noise. The same fits by hand, with torch.linalg, are timed beside ours.
"""

import gzip

import numpy as np
import torch
from _common import check, race_between, sample_path, save, start
from matplotlib.figure import Figure
from torch import Tensor

from torch_linalg_ext import optimize

ECHOES = torch.linspace(0.01, 0.16, 16)  # in seconds
NOISE = 0.01
GUESS, LOWER, UPPER = torch.tensor([[0.5, 15.0], [0.0, 0.0], [2.0, 200.0]])
STEPS_BY_HAND = 12


def residuals(p: Tensor, signal: Tensor) -> Tensor:
    height, rate = p
    return height * torch.exp(-rate * ECHOES) - signal


def by_hand(signals: Tensor) -> Tensor:
    """Levenberg-Marquardt on the whole batch, with the Jacobian written out."""
    p, damping = GUESS.repeat(len(signals), 1), torch.full((len(signals), 1), 1e-2)
    for _ in range(STEPS_BY_HAND):
        decay = torch.exp(-p[:, 1:] * ECHOES)
        r, J = p[:, :1] * decay - signals, torch.stack([decay, -p[:, :1] * ECHOES * decay], -1)
        A = J.mT @ J
        step = torch.linalg.solve_ex(A + (damping * A.diagonal(0, 1, 2)).diag_embed(), J.mT @ r[..., None])[0]
        trial = (p - step[..., 0]).clamp(LOWER, UPPER)
        is_better = (torch.vmap(residuals)(trial, signals).norm(dim=1) < r.norm(dim=1))[:, None]
        p, damping = torch.where(is_better, trial, p), torch.where(is_better, damping / 10, damping * 10)
    return p


def head() -> Tensor:
    """Brightness from 0 to 1."""
    with gzip.open(sample_path("s1045.ima.gz")) as file:
        image = torch.from_numpy(np.frombuffer(file.read(), ">u2").astype(np.float32)).view(256, 256)
    return image / image.max()


def draw(is_tissue: Tensor, values: Tensor, deviations: Tensor) -> Figure:
    figure = Figure(figsize=(10, 8.4), layout="constrained")
    for row, name, *columns in zip(
        figure.subplots(2, 2), ("Height", "Rate, 1/s"), values.T, deviations.T, strict=True
    ):
        for axes, column, title, colours in zip(
            row, columns, (name, "Its standard deviation"), ("viridis", "magma"), strict=True
        ):
            image = torch.full(is_tissue.shape, torch.nan).masked_scatter(is_tissue, column)
            figure.colorbar(axes.imshow(image.numpy(), cmap=colours, vmax=float(column.quantile(0.99))))
            axes.set(title=title, xticks=[], yticks=[])
    return figure


def main() -> None:
    picture = start(__doc__)
    image = head()
    is_tissue = image > 0.1
    truth = torch.stack([image[is_tissue], 30 - 22 * image[is_tissue]], 1)
    signals = torch.vmap(residuals)(truth, NOISE * torch.randn(len(truth), len(ECHOES)))

    fit, expected = race_between(
        f"{len(truth):,} fits",
        lambda: optimize.least_squares(residuals, GUESS.expand_as(truth), (signals,), bounds=(LOWER, UPPER)),
        lambda: by_hand(signals),
    )
    check("every fit has converged", fit.success.all())
    deviations = fit.covariance.diagonal(0, 1, 2).sqrt()
    check("they agree with the fits by hand", ((fit.x - expected).abs() < 0.1 * deviations).all())
    # Student's t with 14 degrees of freedom puts 66.6% there.
    share = ((fit.x - truth).abs() < deviations).float().mean()
    check(f"the truth is within one standard deviation of {share:.1%} of them", 0.65 < share < 0.68)
    save(draw(is_tissue, fit.x, deviations), picture)


if __name__ == "__main__":
    main()
