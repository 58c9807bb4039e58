"""The gradient of the matrix logarithm as two eigenvalues meet.

Differentiates <W, log A> for symmetric 3x3 matrices with eigenvalues 2, 2 + gap and 5, in three ways.
V log(L) V^T assembled from torch's eigh divides by the gap, so it loses every digit as the gap closes. The
same lines with our eigh keep about half of the digits at worst, and matrix_logh keeps them all. The reference
is a central difference in 80-digit arithmetic.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType

import mpmath
import torch
from _common import OUR_COLOUR, TORCH_COLOUR, check, save, start
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from torch_linalg_ext import linalg

GAPS = torch.tensor([*(10 ** (-k / 2) for k in range(35)), 0], dtype=torch.float64)
ORIENTATIONS = 4  # The first is the identity, which keeps a tie exact.
W = torch.tensor([[1.0, 2.0, -1.0], [2.0, -3.0, 0.5], [-1.0, 0.5, 2.0]])
ZERO_AT, NOT_FINITE_AT = 1e-19, 1e3  # Where the logarithmic axes show what they cannot hold.
ASSEMBLED_COLOUR = "#009e73"


def assembled_log(module: ModuleType, A: Tensor) -> Tensor:
    L, V = module.eigh(A)
    logarithm: Tensor = (V * L.log()[..., None, :]) @ V.mT
    return logarithm


def make_matrices() -> Tensor:
    """A matrix for each gap and orientation."""
    Q = torch.linalg.qr(torch.randn(ORIENTATIONS, 3, 3, dtype=torch.float64)).Q
    Q[0] = torch.eye(3)
    spectra = torch.tensor([2, 2, 5]) + GAPS[:, None] * torch.tensor([0, 1, 0])
    A: Tensor = (Q * spectra[:, None, None, :]) @ Q.mT
    return (A + A.mT) / 2


def exact_gradient(A: Tensor) -> Tensor:
    """The derivative of log is self-adjoint, so the gradient is the derivative in the direction W."""

    def log(matrix: mpmath.matrix) -> mpmath.matrix:
        L, V = mpmath.eigsy(matrix)
        return V * mpmath.diag(L.apply(mpmath.log)) * V.T

    with mpmath.workdps(80):
        centre, direction, step = mpmath.matrix(A.tolist()), mpmath.matrix(W.tolist()), mpmath.mpf("1e-30")
        slope = (log(centre + step * direction) - log(centre - step * direction)) / (2 * step)
        return torch.tensor([float(entry) for entry in slope], dtype=torch.float64).reshape(3, 3)


def relative_errors(log: Callable[[Tensor], Tensor], A: Tensor, exact: Tensor) -> Tensor:
    """The error of each matrix's gradient, which is NaN if the gradient is not finite."""
    A = A.clone().requires_grad_()
    (gradient,) = torch.autograd.grad((W * log(A)).sum(), A)
    gradient = (gradient + gradient.mT) / 2
    errors = ((gradient - exact).square().sum((-2, -1)) / exact.square().sum((-2, -1))).sqrt()
    return errors.nan_to_num(torch.nan, posinf=torch.nan)


def draw_errors(axes: Axes, errors: Tensor, colour: str, label: str) -> None:
    """The worst finite error at each gap, and a cross where some orientation has none."""
    gaps, broken = GAPS.clamp(min=ZERO_AT), errors.isnan().any(-1)
    errors = errors.nan_to_num(0).amax(-1).where(errors.isfinite().any(-1), torch.nan)
    axes.loglog(gaps[:-1], errors[:-1], ".-", color=colour, label=label)
    axes.loglog(gaps[-1], errors[-1], "o", color=colour)
    axes.loglog(gaps[broken], torch.full_like(gaps[broken], NOT_FINITE_AT), "x", color=colour)


def label_axes(axes: Axes, title: str) -> None:
    powers = range(0, -17, -4)
    ticks, labels = (
        [10.0**power for power in powers],
        [f"$10^{{{power}}}$" if power else "1" for power in powers],
    )
    axes.set_xticks([*ticks, ZERO_AT], [*labels, "0"])
    axes.set_yticks([*ticks, NOT_FINITE_AT], [*labels, "NaN or inf"])
    axes.set(title=title, xlabel="gap between two eigenvalues", xlim=(4, ZERO_AT / 4), ylim=(1e-17, 1e4))
    axes.minorticks_off()
    axes.grid(alpha=0.25)


def main() -> None:
    picture = start(__doc__)
    matrices = make_matrices()
    figure = Figure(figsize=(11, 4.6), layout="constrained")
    panels = figure.subplots(1, 2)
    for axes, dtype in zip(panels, (torch.float32, torch.float64), strict=True):
        A, name = matrices.to(dtype), str(dtype).removeprefix("torch.")
        exact = torch.stack([exact_gradient(matrix) for matrix in A.flatten(0, 1)]).reshape(A.shape)
        ours = relative_errors(linalg.matrix_logh, A, exact)
        assembled, theirs = (
            relative_errors(partial(assembled_log, m), A, exact) for m in (linalg, torch.linalg)
        )
        print(
            f"{name}: assembled from torch.linalg, the error reaches {theirs.nan_to_num(0).max():.1e}, "
            f"and the gradient is not finite at {int(theirs.isnan().any(-1).sum())} of {len(GAPS)} gaps"
        )
        ulp = torch.finfo(dtype).eps
        check(
            f"{name}: assembled from our eigh, the error is at most {assembled.max():.1e} at every gap",
            assembled.max() < 10 * ulp**0.5,
        )
        accurate = ours.max() < 50 * ulp
        check(f"{name}: through matrix_logh, the error is at most {ours.max():.1e} at every gap", accurate)
        draw_errors(axes, theirs, TORCH_COLOUR, "assembled from torch.linalg.eigh")
        draw_errors(axes, assembled, ASSEMBLED_COLOUR, "assembled from torch_linalg_ext.linalg.eigh")
        draw_errors(axes, ours, OUR_COLOUR, "torch_linalg_ext.linalg.matrix_logh")
        label_axes(axes, name)
    panels[0].set_ylabel("relative error of the gradient")
    panels[0].legend(loc="lower left")
    save(figure, picture)


if __name__ == "__main__":
    main()
