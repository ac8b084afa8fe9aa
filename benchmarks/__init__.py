"""Benchmarks. Each module is one command, run from the checkout with `python -m`."""
