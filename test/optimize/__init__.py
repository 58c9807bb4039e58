"""The solvers of `optimize`."""
