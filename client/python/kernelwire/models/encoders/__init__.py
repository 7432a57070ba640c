"""Models that read whole texts in one pass: embedders and classifiers."""
