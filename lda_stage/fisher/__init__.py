"""Fisher's LDA on NumPy arrays: accumulate, merge, solve and transform. It does not depend on files, Dask or config."""
