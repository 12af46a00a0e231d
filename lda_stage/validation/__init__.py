"""The statistics of checks.validate_partitions, on arrays only: profiles, their baseline, and deviations from it."""
