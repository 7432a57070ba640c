"""Language models: their step graphs, and calls to Generate."""
