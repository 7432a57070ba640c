"""The suites that go through a server on loopback. Their figures are wall time."""

import contextlib
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from attention_case import PEERS
from timing import OURS, Report, rand
from torch.nn.attention import sdpa_kernel

import kernelwire as kw

NEW_LENGTHS = range(300, 2000, 111)
HEADS, HEAD_DIM = 32, 128


@contextlib.contextmanager
def _client() -> Iterator[kw.Client]:
    command = ["kernelwire-server", "--listen=127.0.0.1:0", "--device=cuda"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout is not None
            with kw.Client(server.stdout.readline().split()[-1]) as client:
                yield client
        finally:
            server.terminate()


def _median_microseconds(calls: Sequence[Callable[[], object]]) -> float:
    """The first call only warms up."""
    times = []
    for call in calls:
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times[1:])


def _attention_graph(length: int) -> kw.proto.Graph:
    graph = kw.Graph("bfloat16")
    q = graph.input("q", (1, length, HEADS, HEAD_DIM))
    graph.output("o", graph.attention(q, q, q, causal=True))
    return graph.proto


def _cudnn(q: torch.Tensor) -> None:
    with sdpa_kernel(PEERS["cudnn"]):
        torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
    torch.cuda.synchronize()


def compile_time(report: Report) -> None:
    """Attention on sequence lengths that neither side has seen before."""
    case = "first call on a new shape"
    queries = [rand(1, length, HEADS, HEAD_DIM).transpose(1, 2) for length in NEW_LENGTHS]
    torch.cuda.synchronize()
    report.row(case, "cudnn", _median_microseconds([partial(_cudnn, q) for q in queries]))

    with _client() as client:
        longest = 1, NEW_LENGTHS[-1], HEADS, HEAD_DIM
        tensors = {"q": client.upload(rand(*longest).cpu())}
        tensors["o"] = client.allocate(longest, "bfloat16")
        calls = []
        for length in NEW_LENGTHS:
            request = kw.proto.ExecuteRequest(graph=_attention_graph(length))
            for name, tensor in tensors.items():
                view = kw.proto.TensorView(tensor_id=tensor.id, dims=(1, length, HEADS, HEAD_DIM))
                request.bindings.add(name=name, resident=view)
            calls.append(partial(client.rpc.Execute, request))
        report.row(case, OURS, _median_microseconds(calls))

        requests = [kw.proto.CompileRequest(graph=_attention_graph(n + 1)) for n in NEW_LENGTHS]
        calls = [partial(client.rpc.Compile, request) for request in requests]
        report.row("compile a new shape", OURS, _median_microseconds(calls))
