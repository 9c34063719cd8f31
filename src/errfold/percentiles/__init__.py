"""The metrics that are not sums: exact percentiles, and sketches."""
