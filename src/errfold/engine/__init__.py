"""The pipeline from a source to its scores: partition, aggregate, merge and finalize."""
