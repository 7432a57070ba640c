"""Times the Python client against a running server, for the suites. Prints one JSON object.

It is a process of its own because `low_latency` must be set before anything uses gRPC.
"""

import argparse
import asyncio
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import kernelwire as kw

Array = NDArray[Any]

WARM_UP_SHARE = 5
UPLOADS = 3
CHUNK_WORDS = 8 << 20


def linear_graph(n: int, k: int) -> kw.Graph:
    graph = kw.Graph("bfloat16")
    graph.output("y", graph.input("x", [1, k]) @ graph.input("w", [n, k]).T)
    return graph


class Stopwatch:
    """Times calls that go through the weights in rotation, and checks each one's bits."""

    def __init__(self, expected: Array) -> None:
        self._expected = [row.tobytes() for row in expected]
        self._us: list[float] = []
        self._start = 0.0

    def start(self) -> int:
        """Returns whose turn it is."""
        self._start = time.perf_counter()
        return len(self._us) % len(self._expected)

    def stop(self, y: Array) -> None:
        us = (time.perf_counter() - self._start) * 1e6
        if y.tobytes() != self._expected[len(self._us) % len(self._expected)]:
            raise AssertionError("the Python client's result differs from the C++ client's")
        self._us.append(us)

    def figures(self) -> dict[str, float]:
        us = sorted(self._us[len(self._us) // WARM_UP_SHARE :])
        return {"median_us": statistics.median(us), "p99_us": us[len(us) * 99 // 100]}


def time_calls(options: dict[str, Any], folder: Path, calls: int) -> dict[str, dict[str, float]]:
    x, weights, expected = (
        np.load(folder / f"{name}.npy").view(ml_dtypes.bfloat16) for name in ("x", "w", "y")
    )
    graph = linear_graph(*weights.shape[1:])

    def timed(call: Callable[[int], Array]) -> dict[str, float]:
        watch = Stopwatch(expected)
        for _ in range(calls):
            watch.stop(call(watch.start()))
        return watch.figures()

    async def timed_in_asyncio() -> dict[str, float]:
        watch = Stopwatch(expected)
        async with kw.aio.Client(**options) as client:
            plan = await client.compile(graph)
            plans = [await plan.bind(w=w) for w in weights]
            for _ in range(calls):
                watch.stop((await plans[watch.start()](x=x))["y"])
        return watch.figures()

    with kw.Client(**options) as client:
        resident = [client.upload(w) for w in weights]
        plans = [client.compile(graph).bind(w=w) for w in resident]
        figures = {"plan": timed(lambda turn: plans[turn](x=x)["y"])}
        transposed = [w.T for w in resident]
        figures["matmul"] = timed(lambda turn: client.matmul(x, transposed[turn]))
        with client.stream() as stream:
            figures["stream"] = timed(lambda i: stream.submit(plans[i], {"x": x}).result()["y"])
    return {**figures, "asyncio": asyncio.run(timed_in_asyncio())}


def time_uploads(options: dict[str, Any], size_bytes: int) -> dict[str, float]:
    words = np.arange(1, size_bytes // 8 + 1)  # All differ, so a chunk in the wrong place shows.
    us: list[float] = []
    with kw.Client(**options) as client:
        for _ in range(UPLOADS):
            start = time.perf_counter()
            with client.upload(words) as tensor:
                us.append((time.perf_counter() - start) * 1e6)
                if len(us) > 1:  # Later ones may find the right bytes in reused memory.
                    continue
                for first in range(0, words.size, CHUNK_WORDS):
                    chunk = slice(first, first + CHUNK_WORDS)
                    if not np.array_equal(tensor[chunk].numpy(), words[chunk]):
                        raise AssertionError("the tensor came back changed")
    return {"median_us": statistics.median(us), "first_us": us[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--server", required=True)
    parser.add_argument("--low_latency", action="store_true")
    parser.add_argument("--upload_connections", type=int)
    parser.add_argument("--calls", type=int, default=1000, help="the first fifth only warms up")
    work = parser.add_mutually_exclusive_group(required=True)
    work.add_argument("--arrays", type=Path, help="a folder with x.npy, w.npy and y.npy")
    work.add_argument("--upload_bytes", type=int)
    args = parser.parse_args()

    options = {"target": args.server, "low_latency": args.low_latency}
    if args.upload_connections:
        options["upload_connections"] = args.upload_connections
    if args.arrays:
        print(json.dumps(time_calls(options, args.arrays, args.calls)))
    else:
        print(json.dumps(time_uploads(options, args.upload_bytes)))


if __name__ == "__main__":
    main()
