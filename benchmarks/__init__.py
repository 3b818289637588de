"""Timings of silvic-ray beside its peers. `python -m benchmarks --help` lists the suites."""
