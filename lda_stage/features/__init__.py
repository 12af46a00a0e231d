"""Conversion of Arrow columns to feature matrices, class codes, weights and fold assignments."""
