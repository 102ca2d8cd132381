"""Measurements behind docs/performance.md. Run one at a time, as `python -m benchmarks.NAME`."""
