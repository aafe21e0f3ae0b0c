"""Benchmarks and the GPU check. Internal: reach them through `antiphon bench` and `make gpu-check`."""
