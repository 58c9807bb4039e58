"""Fitting stable linear dynamics to an EEG recording, with gradients through eig.

Every short window of every channel gets its own autoregressive model. Least squares on so few samples often
gives an unstable one, whose forecast explodes. Training with a penalty on the eigenvalues of each model's
transition matrix pulls them inside the unit circle, at little cost in fit.
"""

from types import ModuleType

import numpy as np
import torch
from _common import OUR_COLOUR, TORCH_COLOUR, check, race, sample_path, save, start
from matplotlib.figure import Figure
from matplotlib.patches import Circle
from torch import Tensor

import torch_linalg_ext

CHANNELS = 4
SAMPLE_RATE = 80  # Hz
WINDOW = 20
ORDER = 4
RADIUS = 0.96  # Eigenvalues beyond this modulus are penalised.
STEPS = 60
FORECAST = 20


def load_windows() -> Tensor:
    recording = torch.from_numpy(np.fromfile(sample_path("eeg.dat")).reshape(-1, CHANNELS)).float()
    return recording.T.unfold(1, WINDOW, 1).flatten(0, 1)


def eigenvalues(linalg: ModuleType, coefficients: Tensor) -> Tensor:
    """Those of the transition matrix, which shifts the last samples along and appends the prediction."""
    shift = torch.eye(ORDER)[1:].expand(len(coefficients), -1, -1)
    values: Tensor = linalg.eig(torch.cat([shift, coefficients[:, None]], dim=1)).eigenvalues
    return values


def unexplained(coefficients: Tensor, past: Tensor, present: Tensor) -> Tensor:
    """The share of each window's power that its model fails to predict."""
    residuals = (past * coefficients[:, None]).sum(-1) - present
    return residuals.square().sum(-1) / present.square().sum(-1)


def stabilise(linalg: ModuleType, initial: Tensor, past: Tensor, present: Tensor) -> Tensor:
    coefficients = initial.clone().requires_grad_()
    for step in range(STEPS):
        excess = (eigenvalues(linalg, coefficients).abs() - RADIUS).relu().sum(-1)
        loss = 0.1 * unexplained(coefficients, past, present) + excess
        (gradient,) = torch.autograd.grad(loss.sum(), coefficients)
        # An eigenvalue's gradient is unbounded where two of them meet, so the steps are clipped.
        with torch.no_grad():
            coefficients -= 0.5 * 0.92**step * gradient / gradient.norm(dim=1, keepdim=True).clamp(min=1)
    return coefficients.detach()


def forecast(coefficients: Tensor, samples: Tensor) -> Tensor:
    """The last sample, and those that the model expects after it."""
    for _ in range(FORECAST):
        samples = torch.cat([samples, (samples[-ORDER:] @ coefficients)[None]])
    return samples[-FORECAST - 1 :]


def draw(windows: Tensor, models: list[Tensor], spectra: list[Tensor]) -> Figure:
    figure = Figure(figsize=(13, 4.4), layout="constrained")
    *planes, series = figure.subplots(1, 3)
    radii = spectra[0].abs().amax(-1)
    shown = int((radii - radii[radii > 1].quantile(0.9)).abs().argmin())
    seconds = torch.arange(WINDOW + FORECAST) / SAMPLE_RATE
    series.plot(seconds[:WINDOW], windows[shown], color="black", label="EEG")
    styles = [("Least squares", TORCH_COLOUR), ("Trained through eig", OUR_COLOUR)]
    for plane, model, values, (title, colour) in zip(planes, models, spectra, styles, strict=True):
        outside = values.abs() > 1
        plane.scatter(values.real, values.imag, s=2, linewidths=0, color=colour, alpha=0.5)
        plane.scatter(values.real[outside], values.imag[outside], s=5, linewidths=0, color="black")
        plane.add_patch(Circle((0, 0), 1, fill=False, color="grey"))
        plane.set(title=f"{title}: {int(outside.any(-1).sum())} unstable", aspect="equal")
        plane.set(xlim=(-1.5, 1.5), ylim=(-1.5, 1.5), xlabel="eigenvalue, real part", ylabel="imaginary part")
        series.plot(seconds[WINDOW - 1 :], forecast(model[shown], windows[shown]), color=colour, label=title)
    series.set(title="Forecasts from one unstable window", xlabel="seconds", ylabel="signal")
    series.legend()
    return figure


def main() -> None:
    picture = start(__doc__)
    linalg = torch_linalg_ext.linalg
    windows = load_windows()
    past, present = windows[:, :-1].unfold(1, ORDER, 1), windows[:, ORDER:]
    initial = (linalg.pinv(past) @ present[..., None])[..., 0]

    trained, expected = race(
        f"{STEPS} training steps on {len(windows):,} models",
        lambda each: stabilise(each, initial, past, present),
    )
    spectra = [eigenvalues(linalg, model) for model in (initial, trained)]
    unstable, remaining = (int((values.abs() > 1).any(-1).sum()) for values in spectra)
    check(f"of {unstable} unstable models, {remaining} remain so", remaining == 0)
    before, after, torchs = (
        unexplained(model, past, present).mean() for model in (initial, trained, expected)
    )
    check(f"the unexplained power only goes from {before:.1%} to {after:.1%}", after < 1.1 * before)
    check("that agrees with torch.linalg's", torch_linalg_ext.allclose(after, torchs, rtol=1e-2))

    save(draw(windows, [initial, trained], spectra), picture)


if __name__ == "__main__":
    main()
