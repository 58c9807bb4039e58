"""Compiles, caches, loads and checks the GPU's kernels, when a call first needs them."""
