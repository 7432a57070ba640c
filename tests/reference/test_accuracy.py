"""The accuracy rule must itself be able to fail."""

import numpy as np
import pytest

from reference.accuracy import assert_accurate, measure

REFERENCE = np.full(100, 1.5)
ULP = 2.0**-10  # Of 1.5 in float16.


def test_the_bound_is_twice_the_baselines_error_and_one_ulp():
    baseline = REFERENCE + 3 * ULP
    assert measure(np.float16(REFERENCE + 7 * ULP), REFERENCE, baseline).ok
    assert not measure(np.float16(REFERENCE + 8 * ULP), REFERENCE, baseline).ok


def test_the_rms_error_has_a_bound_of_its_own():
    baseline = REFERENCE + 10 * ULP * (np.arange(100) == 0)
    accuracy = measure(np.float16(REFERENCE + 4 * ULP), REFERENCE, baseline)
    assert accuracy.max_error < accuracy.max_bound
    assert not accuracy.ok


@pytest.mark.parametrize(("got", "expected"), [(np.nan, 1), (1, np.nan), (np.inf, -np.inf)])
def test_nans_and_infinities_must_coincide(got, expected):
    assert_accurate(np.float32([2, expected]), [2, expected])
    with pytest.raises(AssertionError, match=r"worst at \[1\]"):
        assert_accurate(np.float32([2, got]), [2, expected], baseline=[2, got])
