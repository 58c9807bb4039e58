"""The speed and memory of torch_linalg_ext beside its peers: run ``python -m benchmarks --help``."""
