"""Benchmarks: `nox -s bench`, or `nox -s bench -- NAME`. docs/benchmarks.md gives the methods."""
