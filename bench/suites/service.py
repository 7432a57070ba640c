"""The suites that go through a server on loopback. Their figures are wall time."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch.nn.attention import sdpa_kernel

import kernelwire as kw
from harness import loopback
from harness.loopback import Server, Timed, request_for, serve, time_calls
from harness.python_client import Array, linear_graph
from harness.rpc_peer import remote_linear
from harness.timing import OURS, Report, check, rand, rotation, wall_microseconds
from suites.attention_case import PEERS
from suites.sharing import HEAD_DIM, HEADS, prefill_graph

NEW_LENGTHS = range(300, 2000, 111)
UPLOAD_BYTES = 4 << 30
IDLE_SECONDS = 5


def _median_microseconds(calls: Sequence[Callable[[], object]], warm_up: int = 1) -> float:
    return statistics.median([wall_microseconds(call) for call in calls][warm_up:])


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

    with serve() as server:
        client = server.client
        longest = 1, NEW_LENGTHS[-1], HEADS, HEAD_DIM
        tensors = {"q": client.upload(rand(*longest).cpu())}
        tensors["o"] = client.allocate(longest, "bfloat16")
        calls = []
        for length in NEW_LENGTHS:
            request = kw.proto.ExecuteRequest(graph=prefill_graph(length).proto)
            for name, tensor in tensors.items():
                view = kw.proto.TensorView(tensor_id=tensor.id, dims=(1, length, HEADS, HEAD_DIM))
                request.bindings.add(name=name, resident=view)
            calls.append(partial(client.rpc.Execute, request))
        report.row(case, OURS, _median_microseconds(calls))

        requests = [kw.proto.CompileRequest(graph=prefill_graph(n + 1).proto) for n in NEW_LENGTHS]
        calls = [partial(client.rpc.Compile, request) for request in requests]
        report.row("compile a new shape", OURS, _median_microseconds(calls))


def _bits(tensor: torch.Tensor) -> Array:
    bits: Array = tensor.cpu().view(torch.int16).numpy()
    return bits


class _Linear:
    """One row times [n, k] weights that are resident on a server, in rotation."""

    def __init__(self, server: Server, case: str, weights: Sequence[torch.Tensor]) -> None:
        self._server, self._case, self._weights = server, case, weights
        self.x = rand(1, weights[0].shape[1])
        plan = server.client.compile(linear_graph(*weights[0].shape))
        self._plans = [plan.bind(w=w.cpu()) for w in weights]

    def time_from_cpp(self, **flags: int) -> Timed:
        requests = [request_for(plan, x=_bits(self.x)) for plan in self._plans]
        timed = time_calls(self._server, requests, **flags)
        assert timed.changed_replies == 0, f"{self._case}: one request got different replies"
        for w, output in zip(self._weights, timed.outputs, strict=True):
            y = torch.frombuffer(bytearray(output), dtype=torch.bfloat16).view(1, -1)
            check(self._case, y, self.x.double() @ w.double().T, self.x @ w.T)
        return timed


def rpc(report: Report) -> None:
    """A small call's round trip, with one in flight."""
    shape = "m1 n4096 k4096"
    weights = [each["w"] for each in rotation(lambda: {"w": rand(4096, 4096)})]
    with remote_linear(len(weights), 4096, 4096) as peer:
        call = partial(peer, _bits(rand(4096)).tobytes())
        peer_us = _median_microseconds([call] * 2000, warm_up=400)
    report.row(f"rpc python {shape}", "grpcio+torch", peer_us)

    with serve() as server, tempfile.TemporaryDirectory() as folder:
        linear = _Linear(server, f"rpc {shape}", weights)
        for name, low_latency, calls in ((OURS, True, 20000), (f"{OURS} default", False, 4000)):
            timed = linear.time_from_cpp(calls=calls, low_latency=low_latency)
            report.row(f"rpc c++ {shape}", name, timed.median_us, f"p99 {timed.p99_us:.1f} us")

        np.save(Path(folder, "x"), _bits(linear.x))
        np.save(Path(folder, "w"), _bits(torch.stack(weights)))
        np.save(Path(folder, "y"), [np.frombuffer(y, np.int16) for y in timed.outputs])
        for suffix, low_latency in (("", False), (" low_latency", True)):
            forms = loopback.python_client(server, arrays=Path(folder), low_latency=low_latency)
            for form, figures in forms.items():
                name = f"{OURS}{suffix}" if form == "plan" else f"{OURS}{suffix} {form}"
                p99 = f"p99 {figures['p99_us']:.1f} us"
                report.row(f"rpc python {shape}", name, figures["median_us"], p99)
            report.compare(
                f"rpc python{suffix} over grpcio+torch", peer_us, forms["plan"]["median_us"]
            )


def throughput(report: Report) -> None:
    """64 streams with 4 calls in flight on each. The time is a call's median round trip."""
    case = "throughput m1 n256 k256"
    with serve() as server:
        linear = _Linear(server, case, [rand(256, 256) for _ in range(4)])
        for name, low_latency in ((OURS, True), (f"{OURS} default", False)):
            timed = linear.time_from_cpp(
                calls=200_000, threads=4, streams=16, in_flight=4, low_latency=low_latency
            )
            report.row(case, name, timed.median_us, f"{timed.calls_per_second:.0f} calls/s")


def upload(report: Report) -> None:
    """From pageable memory to a new resident tensor. The first one also grows the server's pool."""
    with serve() as server:
        for language, client in (("c++", loopback.cpp_client), ("python", loopback.python_client)):
            figures = client(server, upload_bytes=UPLOAD_BYTES)
            rate, first = (UPLOAD_BYTES / figures[key] / 1e3 for key in ("median_us", "first_us"))
            case = f"upload {language} {UPLOAD_BYTES >> 30}GiB"
            report.row(
                case, OURS, figures["median_us"], f"{rate:.2f} GB/s", f"first {first:.2f} GB/s"
            )


def _cpu_seconds(pid: int) -> float:
    user_ticks, system_ticks = (
        Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    )
    return (int(user_ticks) + int(system_ticks)) / os.sysconf("SC_CLK_TCK")


def idle(report: Report) -> None:
    """The CPU time of a server that has had work, and whose client still holds a lease."""
    with serve() as server:
        linear = _Linear(server, "idle", [rand(256, 256)])
        linear.time_from_cpp(calls=20_000, threads=4, streams=4, in_flight=4)
        time.sleep(1)
        before = _cpu_seconds(server.pid)
        time.sleep(IDLE_SECONDS)
        spent = _cpu_seconds(server.pid) - before
    report.row(f"idle {IDLE_SECONDS}s", OURS, spent * 1e6, f"{spent / IDLE_SECONDS:.1%} of a core")
