"""Data types, dimensions and layouts, and the tensors that stay on a server."""
