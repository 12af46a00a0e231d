"""Benchmark lda-stage against scikit-learn and Dask. docs/benchmarks.md describes the method and the results."""
