import itertools
import subprocess
import sys

import numpy as np
import pytest

import kernelwire as kw
from reference import attention as reference
from reference.accuracy import assert_accurate
from support.attention_inputs import HALVES, normal, qkv
from support.checkout import ROOT


def merge(client, outputs, lses):
    graph = kw.Graph(outputs[0].dtype)
    parts = [
        {f"{name}{i}": x for i, x in enumerate(xs)} for name, xs in (("o", outputs), ("l", lses))
    ]
    o, lse = graph.merge_attention(
        *([graph.input_like(*item) for item in p.items()] for p in parts)
    )
    graph.output("o", o)
    graph.output("lse", lse)
    results = client.compile(graph)(parts[0] | parts[1])
    return results["o"], results["lse"]


@pytest.mark.parametrize("dtype", [*HALVES, np.float32, np.float64])
@pytest.mark.parametrize(
    ("parts", "shape"),
    [(1, (2, 3, 4, 64)), (2, (9, 2, 33)), (8, (1, 5, 3, 7)), (25, (2, 3, 2, 100))],
)
def test_merge_weighs_parts_by_their_log_sum_exp(client, rng, dtype, parts, shape):
    outputs = normal(rng, (parts, *shape), dtype)
    lses = normal(rng, outputs.shape[:-1], np.float32) - 60000
    lses[rng.random(lses.shape) < 0.3] = -np.inf
    lses[..., 0] = -np.inf
    outputs[np.isneginf(lses)] = np.nan
    lses = lses.swapaxes(-1, -2)
    # The result is the same at any level, and the oracle is more exact near 0.
    expected_o, expected_lse = reference.merge(outputs, lses + 60000)

    o, lse = merge(client, outputs, lses)
    assert_accurate(o, expected_o, sum_length=4 * parts)
    assert_accurate(lse, expected_lse - 60000)


@pytest.mark.sanitize
def test_merged_parts_equal_attention_over_all_keys(client, rng):
    q, k, v = qkv(rng, 30, 100, dtype=np.float32)
    sinks = normal(rng, 4, np.float32)
    parts = [
        client.attention(
            q,
            k[:, begin:end],
            v[:, begin:end],
            causal=True,
            q_offset=70 - begin,
            sinks=sinks if begin == 0 else None,
            return_lse=True,
        )
        for begin, end in itertools.pairwise([0, 40, 90, 100])
    ]
    o, lse = merge(client, *zip(*parts, strict=True))
    expected = reference.attention(q, k, v, causal=True, sinks=sinks)
    assert_accurate(o, expected.o, sum_length=64 + 100)
    assert_accurate(lse, expected.lse, sum_length=64 + 100)


def test_the_example_splits_a_cache_over_two_servers(server, start_server):
    example = ROOT / "examples" / "split_kv_cache.py"
    command = [sys.executable, example, server.address, start_server().address, "--tokens=4099"]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "4099 tokens over 2 servers" in finished.stdout
