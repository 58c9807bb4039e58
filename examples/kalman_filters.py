"""A batch of Kalman filters in which one diverges, and is masked by the info of cholesky_ex.

The log prices of four stocks are modelled as correlated random walks, observed with noise. A filter for each
pair of volatility and correlation scores that pair by its likelihood. One filter is given a correlation above
1, so its covariance drifts until it is no longer positive definite. It drops out alone: the others carry on,
and the gradient for the noise level that they all share stays finite.
"""

import math
from types import ModuleType

import numpy as np
import torch
from _common import OUR_COLOUR, TORCH_COLOUR, check, race, sample_path, save, start
from matplotlib.figure import Figure
from torch import Tensor

import torch_linalg_ext

STOCKS = ("IBM", "AAPL", "MSFT", "XRX")
MONTHS = 120
VOLATILITIES = torch.linspace(0.04, 0.12, 64)
CORRELATIONS = torch.linspace(0.0, 0.9, 64)
NOISE = 0.02
FAULTY, FAULTY_CORRELATION = 20 * 64 + 63, 1.002


def load_log_prices() -> Tensor:
    table = np.genfromtxt(sample_path("Stocks.csv"), delimiter=",", names=True, skip_header=1)
    prices = torch.from_numpy(np.stack([table[name] for name in STOCKS], axis=-1)).float()
    return prices[prices.isfinite().all(-1)][-MONTHS - 2 : -1].log()  # The last row repeats a month.


def run_filters(linalg: ModuleType, prices: Tensor, process: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Each filter's log-likelihood in each month, and whether it was still sound in that month."""
    cholesky_solve = torch.cholesky_solve if linalg is torch.linalg else linalg.cholesky_solve
    identity, variance = torch.eye(len(STOCKS)), noise.square()
    state, covariance = prices[0].expand(len(process), -1), variance * identity
    sound = torch.ones(len(process), dtype=torch.bool)
    likelihoods, soundness = [], []
    for observed in prices[1:]:
        predicted = covariance + process
        factor, info = linalg.cholesky_ex(predicted + variance * identity)
        sound = sound & (info == 0)
        factor = torch.where(sound[:, None, None], factor, identity)  # Mask straight after the call.

        innovation = observed - state
        weighted = cholesky_solve(innovation[..., None], factor)[..., 0]
        # The state is observed directly, with noise r I, so the usual updates need no matrix products.
        state = observed - variance * weighted
        covariance = variance * cholesky_solve(predicted, factor)

        log_volume = (math.sqrt(2 * math.pi) * factor.diagonal(dim1=1, dim2=2)).log().sum(-1)
        likelihoods.append(torch.where(sound, -(innovation * weighted).sum(-1) / 2 - log_volume, 0))
        soundness.append(sound)
    return torch.stack(likelihoods), torch.stack(soundness)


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
    noise = torch.tensor(NOISE)

    (likelihoods, sound), (expected, _) = race(
        f"{len(process):,} filters over {MONTHS} months",
        lambda linalg: run_filters(linalg, prices, process, noise),
    )
    survivors, failed_month = sound[-1], int(sound[:, FAULTY].sum()) + 1
    check(
        f"filter {FAULTY} fails alone, in month {failed_month}", (~survivors).nonzero().tolist() == [[FAULTY]]
    )
    agree = torch_linalg_ext.allclose(likelihoods[:, survivors], expected[:, survivors], rtol=1e-3, atol=1e-3)
    check("the others' likelihoods agree with torch.linalg's", agree)

    noise.requires_grad_()
    mean_score = run_filters(torch_linalg_ext.linalg, prices, process, noise)[0].sum(0)[survivors].mean()
    (gradient,) = torch.autograd.grad(mean_score, noise)
    check(f"the gradient for the shared noise level is finite: {gradient:.1f}", gradient.isfinite())

    save(draw(prices, torch.where(survivors, likelihoods.sum(0), -math.inf), failed_month), picture)


if __name__ == "__main__":
    main()
