"""`python -m benchmarks.solvers`: fits and Riccati equations, beside SciPy and Optimistix.

One thread, and CPU time. The timed fits are in float32, but for SciPy's, and every solver stops at a relative
tolerance of 1e-4. Each one's costs are compared with ours, so that none is quick by stopping early.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.optimize
import torch
from torch import Tensor

from torch_linalg_ext import linalg, optimize

TOLERANCE = 1e-4
BATCH, FOR_SCIPY, FOR_OPTIMISTIX, NOISY = 16_384, 100, 2048, 1000


def spot(p: Any, y: Any, t: Any, xp: Any = torch) -> Any:
    return p[0] * xp.exp(-((t[0] - p[1]) ** 2 + (t[1] - p[2]) ** 2) / (2 * p[3] ** 2)) + p[4] - y


def decay(p: Any, y: Any, t: Any, xp: Any = torch) -> Any:
    return p[0] * xp.exp(-t * p[1]) + p[2] * xp.exp(-t * p[3]) - y


class Fits(NamedTuple):
    title: str
    residuals: Callable[..., Any]
    t: Tensor
    centre: list[float]  # the timed fits start here, and their truths scatter by 10% around it
    # Of the noisy, bounded fits:
    start: list[float]
    truths: list[list[float]]  # the corners of a box
    bounds: list[list[float]]
    noise: float

    def data(self, truth: Tensor, noise: float) -> Tensor:
        y = torch.vmap(self.residuals, (0, None, None))(truth, 0, self.t)
        return y + noise * torch.randn_like(y)

    def timed_data(self, count: int) -> Tensor:
        torch.manual_seed(0)
        return self.data(torch.tensor(self.centre) * (1 + 0.1 * torch.randn(count, len(self.centre))), 0.05)

    def ours(self, start: list[float], y: Tensor, **options: Any) -> optimize.FitResult:
        x0 = torch.tensor(start, dtype=y.dtype).expand(len(y), -1)
        return optimize.least_squares(self.residuals, x0, (y, self.t.to(y)), in_dims=(0, None), **options)

    def scipys_costs(self, start: list[float], y: Tensor, **options: Any) -> Tensor:
        t, solve = self.t.double().numpy(), scipy.optimize.least_squares
        fits = (solve(self.residuals, start, args=(row, t, np), **options) for row in y.double().numpy())
        return torch.tensor([fit.cost for fit in fits])


_GRID = torch.cartesian_prod(torch.arange(5.0), torch.arange(5.0)).T
FITS = [
    Fits(
        "5x5 Gaussian spot",
        spot,
        _GRID,
        [5, 2, 2, 1, 1],
        [3, 2, 2, 1, 1],
        [[1, 0.5, 0.5, 0.6, 0], [6, 3.5, 3.5, 1.6, 2]],
        [[0, 0, 0, 0.3, 0], [20, 4, 4, 3, 10]],
        0.7,
    ),
    Fits(
        "64-point double decay",
        decay,
        torch.linspace(0, 6, 64),
        [3, 4, 2, 0.5],
        [1, 3, 1, 0.3],
        [[0.2, 1, 0.2, 0.1], [3, 6, 3, 1]],
        [[0, 0, 0, 0], [10, 20, 10, 20]],
        0.2,
    ),
]


def once(call: Callable[[], Any]) -> tuple[float, Any]:
    start = time.process_time()
    result = call()
    return time.process_time() - start, result


def best(call: Callable[[], Any], rounds: int = 5) -> tuple[float, Any]:
    """The least seconds of some calls, after one that may compile; and its result."""
    result = call()
    return min(once(call)[0] for _ in range(rounds)), result


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def header(*cells: str) -> Iterator[str]:
    yield from ("", row(*cells), row("---", *["---:"] * (len(cells) - 1)))


def first_call(index: int) -> float:
    """In a process of its own, so that it pays for every import that it causes."""
    command = [sys.executable, "-m", __spec__.name, "--first-call", str(index)]
    return float(subprocess.check_output(command, cwd=Path(__file__).parents[1]))


def by_optimistix(fits: Fits, y: Tensor) -> tuple[float, Tensor]:
    """Seconds for a fit, and the costs. Its tolerance bounds the change in x and in the residuals, and
    its absolute one gets the same value."""
    import jax
    import optimistix

    solver, t = optimistix.LevenbergMarquardt(TOLERANCE, TOLERANCE), fits.t.numpy()

    def solve(y: Any) -> Any:
        x0 = jax.numpy.array(fits.centre, dtype="float32")
        return optimistix.least_squares(
            lambda p, y: fits.residuals(p, y, t, jax.numpy), solver, x0, y, max_steps=50, throw=False
        ).value

    compiled = jax.jit(jax.vmap(solve))
    seconds, x = best(lambda: compiled(y.numpy()).block_until_ready(), 2)
    r = torch.vmap(fits.residuals, (0, 0, None))(torch.tensor(np.array(x)), y, fits.t)
    return seconds / len(y), r.square().sum(1) / 2


def speed_of(index: int, fits: Fits, has_optimistix: bool) -> str:
    y, tolerances = fits.timed_data(BATCH), {"ftol": TOLERANCE, "xtol": TOLERANCE}
    ours, result = best(lambda: fits.ours(fits.centre, y, **tolerances))
    defaults, _ = best(lambda: fits.ours(fits.centre, y))
    assert result.success.all()

    def beside(seconds: float, costs: Tensor) -> str:
        assert (result.cost[: len(costs)] <= costs * (1 + 3 * TOLERANCE)).all(), "we have stopped earlier"
        return f"{1e6 * seconds:,.0f} ({seconds * BATCH / ours:,.0f}x)"

    seconds, costs = best(lambda: fits.scipys_costs(fits.centre, y[:FOR_SCIPY], **tolerances), 2)
    peers = [beside(seconds / FOR_SCIPY, costs)]
    peers.append(beside(*by_optimistix(fits, y[:FOR_OPTIMISTIX])) if has_optimistix else "-")

    data = y.clone().requires_grad_()
    recorded, x = best(lambda: fits.ours(fits.centre, data, **tolerances).x)
    cotangent = torch.randn_like(x)
    backward, _ = best(lambda: torch.autograd.grad(x, data, cotangent, retain_graph=True))
    times = (f"{1e6 * seconds / BATCH:.2f}" for seconds in (ours, defaults))
    shares = (f"{seconds / ours:.0%}" for seconds in (backward, recorded - ours))
    return row(fits.title, *times, *peers, f"{first_call(index):.2f}", *shares)


def quality_of(fits: Fits) -> str:
    torch.manual_seed(0)
    low, high = torch.tensor(fits.truths)
    y = fits.data(low + (high - low) * torch.rand(NOISY, len(low)), fits.noise)
    theirs, cells = fits.scipys_costs(fits.start, y, bounds=fits.bounds), []
    for dtype in (torch.float32, torch.float64):
        result = fits.ours(fits.start, y.to(dtype), bounds=fits.bounds)
        cases = result.cost > 1.01 * theirs, theirs > 1.01 * result.cost, ~result.success
        cells.append(" / ".join(f"{case.float().mean():.1%}" for case in cases))
    return row(fits.title, *cells)


def nist(path: Path) -> Iterator[str]:
    """The file is JSON: under "nonlinear", each problem's `model` in b and x, its `response` in y, and
    `x`, `y`, `starts`, `certified` and `sd`."""
    names = {name: getattr(torch, name) for name in ("exp", "log", "sin", "cos", "arctan", "pi")}
    digits = []
    for name, problem in json.loads(path.read_text())["nonlinear"].items():
        x, y, starts, certified, sd = (
            torch.tensor(problem[key], dtype=torch.float64) for key in ("x", "y", "starts", "certified", "sd")
        )
        source = f"lambda b, x, y: {problem['model']} - {problem['response']}"
        fit = optimize.least_squares(eval(compile(source, name, "eval"), names), starts, (x, y), in_dims=None)
        errors = fit.x / certified - 1, fit.covariance.diagonal(0, 1, 2).sqrt() / sd - 1
        digits.append(torch.stack([-error.abs().amax(1).log10() * fit.success for error in errors]))
    runs = torch.cat(digits, 1)
    yield from header("NIST's regressions", "Runs to 4 digits", "Fewest digits")
    for title, found in zip(("parameters", "standard deviations"), runs, strict=True):
        yield row(title, f"{(found >= 4).sum()} of {len(found)}", f"{found.min():.1f}")


def riccati(kind: str) -> str:
    from scipy.linalg.tests import test_solvers

    ours, theirs = getattr(linalg, f"solve_{kind}_are_ex"), getattr(scipy.linalg, f"solve_{kind}_are")
    torch.manual_seed(0)
    a, b = torch.randn(BATCH, 6, 6).double() / 6**0.5, torch.randn(BATCH, 6, 2).double()
    q, r = torch.eye(6).double(), torch.eye(2).double()
    first, _ = once(lambda: ours(a[:512], b[:512], q, r))
    seconds, (X, info) = best(lambda: ours(a, b, q, r), 3)
    pairs, costs = (
        list(zip(a[:FOR_SCIPY].numpy(), b[:FOR_SCIPY].numpy(), strict=True)),
        (q.numpy(), r.numpy()),
    )
    loop, expected = best(lambda: [theirs(*pair, *costs) for pair in pairs], 3)
    assert not info.any() and np.allclose(X[:FOR_SCIPY], expected, rtol=1e-6, atol=1e-8)

    differences = []
    for case in getattr(test_solvers, f"TestSolve{kind.title()}Are").cases:
        if len(case[0]) <= 32:
            dtype = complex if any(map(np.iscomplexobj, case[:4])) else float
            operands = [np.atleast_2d(x).astype(dtype) for x in case[:4]]
            X, expected = ours(*map(torch.tensor, operands)).result.numpy(), theirs(*operands)
            differences.append(abs(X - expected).max() / abs(expected).max())
    seconds, loop = seconds / BATCH, loop / FOR_SCIPY
    cells = f"{1e6 * seconds:.1f}", f"{1e6 * loop:,.0f} ({loop / seconds:.0f}x)", f"{first:.2f}"
    solved = f"{np.isfinite(differences).sum()} of {len(differences)}"
    return row(kind, *cells, solved, f"{np.nanmax(differences):.0e}")


def report(has_optimistix: bool, nist_file: Path | None) -> Iterator[str]:
    """In Markdown."""
    yield from header(
        *("Fit", "Ours, us", "At the defaults", "SciPy", "Optimistix", "First call, s"),
        *("Backward, of the fit", "Added to the fit by `requires_grad`"),
    )
    yield from (speed_of(index, fits, has_optimistix) for index, fits in enumerate(FITS))
    yield from header("Noisy and bounded: cost 1% above SciPy's / below / failed", "float32", "float64")
    yield from map(quality_of, FITS)
    if nist_file:
        yield from nist(nist_file)
    yield from header(
        *("Riccati, 6 states and 2 inputs, float64", "Ours, us", "SciPy", "First call, s"),
        *("DAREX or CAREX solved", "Largest difference from SciPy"),
    )
    yield from map(riccati, ("discrete", "continuous"))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.solvers", description=__doc__)
    parser.add_argument("--optimistix", action="store_true", help="needs `pip install optimistix`")
    parser.add_argument("--nist", type=Path, metavar="FILE", help=nist.__doc__)
    parser.add_argument("--first-call", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    if arguments.first_call is not None:
        fits = FITS[arguments.first_call]
        y = fits.timed_data(64)
        print(once(lambda: fits.ours(fits.centre, y, ftol=TOLERANCE, xtol=TOLERANCE))[0])
        return
    if arguments.optimistix:  # JAX has no switch for its number of threads
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    for line in report(arguments.optimistix, arguments.nist):
        print(line, flush=True)


if __name__ == "__main__":
    main()
