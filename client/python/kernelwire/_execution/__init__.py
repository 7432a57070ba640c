"""A call on a graph, from its arguments through its request to its outputs."""
