"""Scoring the columns of frames and files."""
