"""Benchmarks. Every figure is a ratio of measurements from one run; `docs/performance.md` has the method."""
