"""The benchmarks of `antiphon bench`. Each `*_bench` module has a `run(device)` that returns rows."""
