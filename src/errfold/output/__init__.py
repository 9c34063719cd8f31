"""The output of a call: results, frames, text and warnings."""
