"""The solvers of `optimize`. Each is written for one item, and `fuse` runs it on the batch."""
