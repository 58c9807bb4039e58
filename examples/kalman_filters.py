"""A batch of fused Kalman filters in which one diverges, and is masked by the info of cholesky_ex.

The log prices of four stocks are modelled as correlated random walks with a common, fading drift, and are
observed with noise. A filter for each pair of volatility and correlation scores that pair by its likelihood.
One filter is given a correlation above 1, so its covariance drifts until it is no longer positive definite.
It drops out alone: the others carry on, and the gradient for the noise level that they share stays finite.

The filter is the textbook's, in plain PyTorch with `scan` for its loop. Torch runs it on the batch, and
`fuse` runs the same text as one kernel.
"""

import math

import numpy as np
import torch
from _common import OUR_COLOUR, TORCH_COLOUR, check, race_between, sample_path, save, start
from matplotlib.figure import Figure
from torch import Tensor

import torch_linalg_ext

STOCKS = ("IBM", "AAPL", "MSFT", "XRX")
MONTHS = 120
VOLATILITIES = torch.linspace(0.04, 0.12, 64)
CORRELATIONS = torch.linspace(0.0, 0.9, 64)
NOISE = 0.02
FAULTY, FAULTY_CORRELATION = 20 * 64 + 63, 1.002
DRIFT_KEPT, DRIFT_VOLATILITY = 0.9, 0.002

# The state is each stock's log price, and then the drift.
TRANSITION = torch.block_diag(torch.eye(len(STOCKS)), torch.tensor(DRIFT_KEPT))
TRANSITION[:-1, -1] = 1
OBSERVATION = torch.eye(len(STOCKS), len(STOCKS) + 1)

Tensors = tuple[Tensor, ...]


def load_log_prices() -> Tensor:
    table = np.genfromtxt(sample_path("Stocks.csv"), delimiter=",", names=True, skip_header=1)
    prices = torch.from_numpy(np.stack([table[name] for name in STOCKS], axis=-1)).float()
    return prices[prices.isfinite().all(-1)][-MONTHS - 2 : -1].log()  # The last row repeats a month.


def step(x: Tensor, P: Tensor, sound: Tensor, Q: Tensor, z: Tensor, R: Tensor) -> Tensors:
    """One filter's next state and covariance, whether it is still sound, and the log-likelihood of z."""
    F, H = TRANSITION, OBSERVATION
    x, P = F @ x, F @ P @ F.mT + Q
    factor, info = torch.linalg.cholesky_ex(H @ P @ H.mT + R)
    sound = sound & (info == 0)
    factor = torch.where(sound[..., None, None], factor, torch.eye(len(z)))  # Mask straight after the call.

    innovation = z[:, None] - H @ x
    gain = torch.cholesky_solve(H @ P, factor).mT * sound[..., None, None]
    kept = torch.eye(len(F)) - gain @ H
    distance = (innovation * torch.cholesky_solve(innovation, factor)).sum((-2, -1))
    log_volume = (math.sqrt(2 * math.pi) * factor.diagonal(dim1=-2, dim2=-1)).log().sum(-1)
    likelihood = torch.where(sound, -distance / 2 - log_volume, 0)
    return x + gain @ innovation, kept @ P @ kept.mT + gain @ R @ gain.mT, sound, likelihood


def run_filter(process: Tensor, prices: Tensor, noise: Tensor) -> Tensors:
    """The log-likelihood in each month, and whether the filter was still sound. `process` may be a batch."""
    R, batch = noise.square() * torch.eye(len(STOCKS)), process.shape[:-2]
    x = (OBSERVATION.mT @ prices[0, :, None]).expand(*batch, -1, -1)
    P = (OBSERVATION.mT @ R @ OBSERVATION).expand_as(process)

    def advance(state: Tensors, observed: Tensor) -> tuple[Tensors, Tensors]:
        x, P, sound, likelihood = step(*state, process, observed, R)
        return (x, P, sound), (likelihood, sound)

    return torch_linalg_ext.scan(advance, (x, P, torch.ones(batch, dtype=torch.bool)), prices[1:])[1]


fused = torch_linalg_ext.fuse(run_filter, in_dims=(0, None, None), out_dims=1, strict=True)


def draw(prices: Tensor, scores: Tensor, failed_month: int) -> Figure:
    figure = Figure(figsize=(12, 4.6), layout="constrained")
    history, grid = figure.subplots(1, 2)
    history.semilogy((prices - prices[0]).exp().numpy(), label=STOCKS)
    history.axvline(failed_month, color="black", linestyle=":", label="the faulty filter fails")
    history.set(title="The observations", xlabel="month", ylabel="price, relative to the first")
    history.legend()

    shortfall = (scores.max() - scores).reshape(len(VOLATILITIES), -1)
    image = grid.pcolormesh(CORRELATIONS, VOLATILITIES, shortfall.clamp(max=150), cmap="Blues_r")
    figure.colorbar(image, label="log-likelihood below the best", extend="max")
    settings = torch.cartesian_prod(VOLATILITIES, CORRELATIONS).flip(1)
    grid.plot(*settings[scores.argmax()], "*", color="white", mec=OUR_COLOUR, markersize=14, label="best")
    grid.plot(FAULTY_CORRELATION, settings[FAULTY, 1], "X", color=TORCH_COLOUR, markersize=10, label="masked")
    grid.set(title=f"{len(scores):,} filters", xlabel="correlation", ylabel="monthly volatility")
    grid.legend()
    return figure


def main() -> None:
    picture = start(__doc__)
    prices = load_log_prices()
    volatility, correlation = torch.cartesian_prod(VOLATILITIES, CORRELATIONS).T[..., None, None]
    correlation[FAULTY] = FAULTY_CORRELATION
    process = volatility.square() * (correlation + (1 - correlation) * torch.eye(len(STOCKS)))
    process = torch.nn.functional.pad(process, (0, 1, 0, 1))
    process[:, -1, -1] = DRIFT_VOLATILITY**2
    noise = torch.tensor(NOISE)

    (likelihoods, sound), (expected, _) = race_between(
        f"{len(process):,} filters over {MONTHS} months",
        lambda: fused(process, prices, noise),
        lambda: run_filter(process, prices, noise),
    )
    survivors, failed_month = sound[-1], int(sound[:, FAULTY].sum()) + 1
    check(
        f"filter {FAULTY} fails alone, in month {failed_month}", (~survivors).nonzero().tolist() == [[FAULTY]]
    )
    agree = torch_linalg_ext.allclose(likelihoods[:, survivors], expected[:, survivors], rtol=1e-3, atol=1e-3)
    check("the others' likelihoods agree with torch.linalg's", agree)

    noise.requires_grad_()
    mean_score = fused(process, prices, noise)[0].sum(0)[survivors].mean()
    (gradient,) = torch.autograd.grad(mean_score, noise)
    check(f"the gradient for the shared noise level is finite: {gradient:.1f}", gradient.isfinite())

    save(draw(prices, torch.where(survivors, likelihoods.sum(0), -math.inf), failed_month), picture)


if __name__ == "__main__":
    main()
