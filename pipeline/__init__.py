"""Provide the example steps before and after the stage: data preparation and classifier training."""
