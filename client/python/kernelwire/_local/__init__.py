"""Servers that run on this machine, as children of the Python process."""
