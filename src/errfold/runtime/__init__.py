"""Threads, buffers, files and optional libraries."""
