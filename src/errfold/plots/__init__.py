"""Plots of results, through Matplotlib."""
