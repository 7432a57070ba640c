"""Holds the oracle itself to published numbers and to cases worked out on paper."""

import math

import numpy as np

from reference import attention as reference


def test_philox_gives_the_known_answers_of_random123():
    assert reference.philox(0, [0] * 4) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    ones = reference.philox(2**64 - 1, [2**32 - 1] * 4)
    assert ones == (0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD)


def test_scores_are_scaled_capped_biased_and_masked_in_that_order():
    q, k = np.ones((1, 1, 1, 1)), np.arange(1.0, 5.0).reshape(1, 4, 1, 1)
    options = {"scale": 0.5, "softcap": 2.0, "alibi_slopes": [0.25], "sinks": [1.0]}
    # The query stands at key 2, and so sees keys 1 and 2.
    result = reference.attention(
        q, k, k, **options, mask=[9, 0.5, 0, 9], q_offset=2, causal=True, window=(1, -1)
    )
    first, second = math.exp(2 * math.tanh(0.5) - 0.25 + 0.5), math.exp(2 * math.tanh(0.75))
    total = first + second + math.e
    np.testing.assert_allclose(result.o.item(), (2 * first + 3 * second) / total)
    np.testing.assert_allclose(result.lse.item(), math.log(total))
