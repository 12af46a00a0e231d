"""The output directory: runs, state, lock, cache and model files."""
