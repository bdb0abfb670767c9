"""Our kernels and engines beside their baselines. Run with `python -m benchmarks`."""
