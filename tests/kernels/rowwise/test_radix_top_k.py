"""Top-k of long rows, which a GPU selects by radix, against a stable sort."""

import numpy as np
import pytest

from reference import rowwise as reference
from support.one_call import BFLOAT16, assert_same_bits, call, random_codes

pytestmark = pytest.mark.filterwarnings("ignore:invalid value encountered in cast")


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BFLOAT16])
@pytest.mark.parametrize(("copies", "length"), [(1, 8200), (1, 30_011), (4, 25_000)])
def test_long_rows_of_any_numbers(client, rng, dtype, copies, length):
    masked = np.full(length, -np.inf)
    masked[[5, length - 1]] = 0, -0.0
    rows = [rng.standard_normal(length), np.arange(length) / 64, np.zeros(length), masked]
    x = np.stack([*np.array(rows).astype(dtype), random_codes(rng, length, dtype)] * copies)
    _, order = reference.top_k(x, 512)
    for k in (1, 40, 512):
        assert_same_bits(call(client, lambda g, x, k=k: g.top_k(x, k)[1], x).y, order[:, :k], k)
