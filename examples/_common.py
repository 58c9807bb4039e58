"""What the examples share: the command line, sample data, checks, timing and saving a picture."""

import argparse
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TypeVar

import numpy as np
import torch
from matplotlib import cbook
from matplotlib.figure import Figure
from torch import Tensor

import torch_linalg_ext

Answer = TypeVar("Answer")

OUR_COLOUR, TORCH_COLOUR = "#0072b2", "#d55e00"
METRES_PER_DEGREE = 111_200
MOST_ROUNDS = 5
TIMING_SECONDS = 2.0


def start(description: str | None) -> Path:
    """Reads the command line, seeds torch, and returns the path for the running example's picture."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--output", type=Path, default=Path("build/pictures"), metavar="DIR", help="default: %(default)s"
    )
    directory: Path = parser.parse_args().output
    directory.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    return directory / f"{Path(sys.argv[0]).stem}.png"


def sample_path(name: str) -> str:
    """The path of one of the data files that come with matplotlib."""
    return str(cbook.get_sample_data(name, asfileobj=False))


def load_terrain() -> tuple[Tensor, float, float]:
    """Heights around the Jacksboro fault in Tennessee, and the steps east and north, all in metres."""
    with np.load(sample_path("jacksboro_fault_dem.npz")) as dem:
        latitude = math.radians((dem["ymin"] + dem["ymax"]) / 2)
        dx = float(dem["dx"]) * METRES_PER_DEGREE * math.cos(latitude)
        return torch.from_numpy(dem["elevation"]).float().flip(0), dx, float(dem["dy"]) * METRES_PER_DEGREE


def terrain_points() -> Tensor:
    """The terrain as a grid of (east, north, up) points, in metres."""
    heights, dx, dy = load_terrain()
    north, east = torch.meshgrid(*map(torch.arange, heights.shape), indexing="ij")
    return torch.stack([east * dx, north * dy, heights], dim=-1)


def race_between(
    title: str, ours: Callable[[], Answer], torchs: Callable[[], Answer]
) -> tuple[Answer, Answer]:
    """Runs our version of a job and torch's, prints the best time of each, and returns both answers.

    The two take turns, at least twice, so that neither is charged for what a first call has to load or trace.
    """
    jobs = (ours, torchs)
    best, answers = dict.fromkeys(jobs, math.inf), {}
    deadline = time.perf_counter() + TIMING_SECONDS
    for rounds in range(1, MOST_ROUNDS + 1):
        for job in jobs:
            before = time.perf_counter()
            answers[job] = job()
            best[job] = min(best[job], time.perf_counter() - before)
        if rounds >= 2 and time.perf_counter() > deadline:
            break
    fast, slow = (1e3 * best[job] for job in jobs)
    print(f"{title}: torch_linalg_ext {fast:,.1f} ms, torch.linalg {slow:,.1f} ms ({slow / fast:.1f}x)")
    return answers[ours], answers[torchs]


def race(title: str, job: Callable[[ModuleType], Answer]) -> tuple[Answer, Answer]:
    """Races ``job`` with our linalg against the same with torch's."""
    return race_between(title, lambda: job(torch_linalg_ext.linalg), lambda: job(torch.linalg))


def check(claim: str, holds: bool | Tensor) -> None:
    """Prints a claim that holds, and ends the program with an error on one that does not."""
    if not holds:
        sys.exit(f"FAILED: {claim}")
    print(f"ok: {claim}")


def save(figure: Figure, path: Path) -> None:
    figure.savefig(path, dpi=120)
    print(f"Wrote {path}")
