"""The denominators of MASE and RMSSE, from the history of each series."""
