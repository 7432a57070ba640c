"""A test of whether tokens were drawn from a distribution."""

import numpy as np


def assert_drawn_from(tokens, probabilities):
    __tracebackhide__ = True
    counts = np.bincount(tokens, minlength=probabilities.size)
    expected = probabilities * tokens.size
    assert not counts[expected == 0].any(), f"drew {np.flatnonzero(counts * (expected == 0))}"
    # Pearson's test, with the rare tokens in one bin, at about five standard deviations.
    common = expected >= 10
    counts, expected = (np.append(x[common], x[~common].sum()) for x in (counts, expected))
    statistic = np.sum(np.square(counts - expected) / np.maximum(expected, 1))
    assert statistic < counts.size + 5 * np.sqrt(2 * counts.size), f"{counts} for {expected}"
