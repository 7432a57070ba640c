import re
from pathlib import Path

import numpy as np
import pytest

from attention_inputs import qkv
from reference import attention as reference
from reference.accuracy import assert_accurate


@pytest.mark.cpu
def test_16k_tokens_take_the_cpu_less_than_a_gigabyte(start_server, rng):
    server = start_server()
    # One head's scores alone would take a gigabyte.
    q, k, v = qkv(rng, 16384, 16384, batch=1, heads=(2, 1), dtype=np.float32)
    o = server.connect().attention(q, k, v, causal=True)

    status = Path(f"/proc/{server.process.pid}/status").read_text()
    peak_bytes = 1024 * int(re.search(r"VmHWM:\s+(\d+) kB", status)[1])
    print(f"The server's peak resident memory was {peak_bytes / 1e6:.0f} MB.")
    assert peak_bytes < 10**9
    expected = reference.attention(q[:, -8:], k, v, causal=True)
    assert_accurate(o[:, -8:], expected.o, sum_length=16384)
