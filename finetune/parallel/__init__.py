"""Processes, devices, and the functions that spread a model over them. Knows no data."""
