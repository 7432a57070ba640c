"""What one tenant's work costs another. These suites run on either device, timed from Python."""

import contextlib
import secrets
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import numpy as np

import kernelwire as kw
from harness import loopback
from harness.timing import OURS, Report, wall_microseconds

PREFILL_TOKENS = {"cuda": (4096, 32768), "cpu": (512,)}
HEADS, HEAD_DIM = 32, 128
PREFILLS_IN_FLIGHT = 8  # As many as the server has slots.
MAX_SAMPLES, MAX_SECONDS = 500, 2.0
GRAPH_NODES = (500, 5000)


def prefill_graph(tokens: int) -> kw.Graph:
    graph = kw.Graph("bfloat16")
    q = graph.input("q", (1, tokens, HEADS, HEAD_DIM))
    graph.output("o", graph.attention(q, q, q, causal=True))
    return graph


@contextlib.contextmanager
def _prefilling(client: kw.Client, tokens: int) -> Iterator[None]:
    shape = 1, tokens, HEADS, HEAD_DIM
    plan = client.compile(prefill_graph(tokens))
    stop, all_warm = threading.Event(), threading.Barrier(PREFILLS_IN_FLIGHT + 1, timeout=120)

    def repeat() -> None:
        prefill = plan.bind({name: client.allocate(shape, "bfloat16") for name in "qo"})
        prefill()
        all_warm.wait()
        while not stop.is_set():
            prefill()

    with ThreadPoolExecutor(PREFILLS_IN_FLIGHT) as pool:
        workers = [pool.submit(repeat) for _ in range(PREFILLS_IN_FLIGHT)]
        try:
            all_warm.wait()
            yield
        finally:
            stop.set()
            for worker in workers:
                worker.result()


def _probes(client: kw.Client, channel: grpc.Channel) -> dict[str, Callable[[], object]]:
    graph = kw.Graph("float32")
    graph.output("y", graph.input("x", (1, 256)) @ graph.input("w", (256, 256)))
    plan = client.compile(graph).bind(w=client.upload(np.eye(256, dtype=np.float32)))
    x = np.arange(256, dtype=np.float32).reshape(1, 256)

    def small_call() -> None:
        if not np.array_equal(plan(x=x)["y"], x):
            raise AssertionError("the small call gave a wrong answer")

    renewal = kw.proto.RenewLeaseRequest(lease_id=client.lease_id)
    return {
        "1x256x256 matmul": small_call,
        "health check": partial(channel.unary_unary("/grpc.health.v1.Health/Check"), b""),
        "lease renewal": partial(client.rpc.RenewLease, renewal),
    }


def _time_probes(report: Report, probes: dict[str, Callable[[], object]], beside: str) -> None:
    for name, probe in probes.items():
        probe()
        times: list[float] = []
        end = time.monotonic() + MAX_SECONDS
        while len(times) < MAX_SAMPLES and time.monotonic() < end:
            times.append(wall_microseconds(probe))
        median, p99 = np.percentile(times, [50, 99])
        report.row(f"{name}, {beside}", OURS, median, f"p99 {p99:.1f} us", f"{len(times)} calls")


def neighbours(report: Report) -> None:
    """Small requests, alone and while another tenant sends long prefills."""
    quiet_token, busy_token = secrets.token_hex(16), secrets.token_hex(16)
    with tempfile.NamedTemporaryFile("w") as token_file:
        print(f"quiet {quiet_token}\nbusy {busy_token}", file=token_file, flush=True)
        with (
            loopback.serve("--device=auto", f"--token_file={token_file.name}") as server,
            kw.Client(server.address, token=quiet_token) as quiet,
            kw.Client(server.address, token=busy_token) as busy,
            grpc.insecure_channel(server.address) as channel,
        ):
            probes = _probes(quiet, channel)
            _time_probes(report, probes, "alone")
            for tokens in PREFILL_TOKENS[quiet.server_info().device.kind]:
                with _prefilling(busy, tokens):
                    _time_probes(report, probes, f"beside prefills of {tokens} tokens")


def _layers(nodes: int, width: int) -> kw.proto.CompileRequest:
    graph = kw.Graph("bfloat16")
    x = graph.input("x", (graph.dim("tokens", 64), width))
    for layer in range(nodes // 4):
        x = x + graph.relu(graph.rms_norm(x) @ graph.input(f"w{layer}", (width, width)))
    graph.output("y", x)
    return kw.proto.CompileRequest(graph=graph.proto)


def graph_size(report: Report) -> None:
    """Compile calls for graphs that the server has not seen, which should be linear in nodes."""
    with loopback.serve("--device=auto") as server:
        for nodes in GRAPH_NODES:
            requests = [_layers(nodes, width) for width in range(64, 384, 64)]
            times = [
                wall_microseconds(partial(server.client.rpc.Compile, each)) for each in requests
            ]
            median = statistics.median(times)
            report.row(f"compile {nodes} nodes", OURS, median, f"{median / nodes:.1f} us a node")
