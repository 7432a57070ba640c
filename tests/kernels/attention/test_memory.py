import re
from pathlib import Path

import grpc
import numpy as np
import pytest

import kernelwire as kw
from reference import attention as reference
from reference.accuracy import assert_accurate
from support.attention_inputs import qkv


def peak_bytes_of(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return 1024 * int(re.search(r"VmHWM:\s+(\d+) kB", status)[1])


def attend_to_ones(client, head_dim, v_head_dim):
    """A tiny request for 300 queries and keys, which gives the mean of the output."""
    g = kw.Graph("float32")
    one = g.input("one", [1, 1, 1, 1])
    q, v = (g.broadcast(one, [1, 300, 1, size]) for size in (head_dim, v_head_dim))
    g.output("y", g.reduce("mean", g.attention(q, q, v)))
    return client.compile(g)(one=np.ones((1, 1, 1, 1), np.float32))["y"].item()


@pytest.mark.cpu
def test_wide_heads_stay_within_the_memory_limit(start_server):
    server = start_server("--max_memory_bytes=100000000")
    client = server.connect()
    before = peak_bytes_of(server)
    assert attend_to_ones(client, 2**15, 2**13) == pytest.approx(1)
    with pytest.raises(kw.Error) as error:
        attend_to_ones(client, 2**28, 1)
    assert error.value.code == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert peak_bytes_of(server) - before < 10**8


@pytest.mark.cpu
def test_16k_tokens_take_the_cpu_less_than_a_gigabyte(start_server, rng):
    server = start_server()
    # One head's scores alone would take a gigabyte.
    q, k, v = qkv(rng, 16384, 16384, batch=1, heads=(2, 1), dtype=np.float32)
    o = server.connect().attention(q, k, v, causal=True)

    peak_bytes = peak_bytes_of(server)
    print(f"The server's peak resident memory was {peak_bytes / 1e6:.0f} MB.")
    assert peak_bytes < 10**9
    expected = reference.attention(q[:, -8:], k, v, causal=True)
    assert_accurate(o[:, -8:], expected.o, sum_length=16384)
