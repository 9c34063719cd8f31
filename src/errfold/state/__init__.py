"""The aggregation state, every part of which can be merged."""
