"""Decodes over one long KV cache that is split between servers.

    python examples/split_kv_cache.py HOST:PORT HOST:PORT [--tokens=32768]

Each server keeps its share of the keys and values, and attends to that alone. Only the query and
each share's output and log-sum-exp cross the wire. A merge joins those into the exact result.
"""

import argparse
import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

import kernelwire as kw

Q_HEADS, KV_HEADS, HEAD_DIM = 8, 2, 128


class SplitCache:
    def __init__(self, clients: list[kw.Client], k: NDArray[Any], v: NDArray[Any]) -> None:
        keys, values = (np.array_split(cache, len(clients), axis=1) for cache in (k, v))
        self._shares = [
            (client, client.upload(k_share), client.upload(v_share))
            for client, k_share, v_share in zip(clients, keys, values, strict=True)
        ]

        graph = kw.Graph(np.float32)
        o, _ = graph.merge_attention(
            [graph.input(f"o{i}", [1, 1, Q_HEADS, HEAD_DIM]) for i in range(len(clients))],
            [graph.input(f"lse{i}", [1, Q_HEADS, 1]) for i in range(len(clients))],
        )
        graph.output("o", o, dtype=v.dtype)
        self._merge = clients[0].compile(graph)

    def attend(self, q: NDArray[Any]) -> NDArray[Any]:
        # Partial outputs are float32, so that the result is rounded only once.
        with ThreadPoolExecutor(len(self._shares)) as threads:
            calls = [
                threads.submit(client.attention, q, k, v, return_lse=True, dtype=np.float32)
                for client, k, v in self._shares
            ]
        parts = {}
        for i, call in enumerate(calls):
            parts[f"o{i}"], parts[f"lse{i}"] = call.result()
        return self._merge(parts)["o"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs="+", metavar="HOST:PORT")
    parser.add_argument("--tokens", type=int, default=32768)
    arguments = parser.parse_args()
    if arguments.tokens < len(arguments.servers):
        parser.error("each server needs at least one token")

    rng = np.random.default_rng(0)
    q, k, v = (
        rng.standard_normal((1, rows, heads, HEAD_DIM), np.float32).astype(np.float16)
        for rows, heads in [(1, Q_HEADS), *2 * [(arguments.tokens, KV_HEADS)]]
    )
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(kw.Client(server)) for server in arguments.servers]
        merged = SplitCache(clients, k, v).attend(q)
        whole = clients[0].attention(q, k, v)

    difference = np.abs(merged.astype(np.float32) - whole).max() / np.abs(whole).max()
    agree = difference <= 2 * np.finfo(np.float16).eps
    print(f"{arguments.tokens} tokens over {len(clients)} servers")
    print(f"relative difference from one server: {difference:.1e}: {'PASS' if agree else 'FAIL'}")
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
