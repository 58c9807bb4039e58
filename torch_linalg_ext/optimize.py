"""Batches of small nonlinear fits and equations, each written for one item. See docs/optimize.md."""

from ._optimize.least_squares import FitResult, least_squares
from ._optimize.root import RootResult, root

__all__ = ["FitResult", "RootResult", "least_squares", "root"]
