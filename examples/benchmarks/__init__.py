"""Benchmarks. Run them from `examples/`, as `python -m benchmarks.NAME`."""
