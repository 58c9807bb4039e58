"""The build, the manual, the examples, the benchmark, and what was released."""
