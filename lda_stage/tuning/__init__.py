"""The `tune` command: cross-validation of a grid of settings."""
