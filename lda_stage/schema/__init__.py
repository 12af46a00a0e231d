"""The schema of a dataset, unified across its files."""
