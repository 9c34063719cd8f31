"""Inputs of every kind, as sources that can be read one bounded region at a time."""
