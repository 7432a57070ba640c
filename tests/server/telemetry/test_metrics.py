"""What --metrics_listen serves: metrics for Prometheus, and probes."""

import contextlib
import http.client
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import kernelwire as kw
from kernelwire import proto
from support import manual
from support.metrics import MONITORED, Scrape, get
from support.wire import execute, inline, refused, subtract, wait_until

ONES = np.ones((2, 4), np.float32)
CALL = {"graph": subtract(), "bindings": [inline("a", ONES), inline("b", ONES)]}


def scrape_after(server, calls):
    """A call is counted a moment after its answer has left."""
    wait_until(lambda: Scrape(server)("calls_total") >= calls)
    return Scrape(server)


def test_calls_are_counted_by_method_and_code(start_server):
    server = start_server(MONITORED, "--rpc_threads=2")
    client = server.connect()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: client.rpc.Execute(proto.ExecuteRequest(**CALL)), range(40)))
    with refused("NOT_FOUND", "GRAPH_NOT_FOUND", "graph_id"):
        execute(client, graph_id="unknown")
    requests = [proto.ExecuteStreamRequest(call=call) for call in (CALL, {}, CALL, CALL)]
    assert len(list(client.rpc.ExecuteStream(iter(requests)))) == 4
    with grpc.insecure_channel(server.address) as channel:
        watch = channel.unary_stream("/grpc.health.v1.Health/Watch")(b"")
        next(watch)
        watch.cancel()

    scrape = scrape_after(server, 46)
    assert scrape("calls_total") == 46
    for method, code, count in [
        ("Execute", "OK", 40),
        ("Execute", "NOT_FOUND", 1),
        ("ExecuteStream", "OK", 3),
        ("ExecuteStream", "INVALID_ARGUMENT", 1),
        ("Watch", "CANCELLED", 1),
    ]:
        assert scrape.values("calls_total", method=method, code=code) == [count]
    assert scrape("call_seconds_count", method="Execute") == 41
    assert scrape("call_seconds_count", method="ExecuteStream") == 4


def test_the_histograms_hold_what_calls_report(start_server):
    server = start_server(MONITORED)
    client = server.connect()
    request = proto.ExecuteRequest(**CALL, return_timings=True)
    timings = [client.rpc.Execute(request).timings for _ in range(5)]
    scrape = scrape_after(server, 5)
    for part in ("queue", "copy", "device"):
        seconds = np.array([getattr(each, f"{part}_ns") for each in timings]) / 1e9
        (family,) = (each for each in scrape.families if each.name == f"kernelwire_{part}_seconds")
        *buckets, _, _ = sorted(family.samples, key=lambda each: "le" not in each.labels)
        assert [each.value for each in buckets] == [
            np.sum(seconds <= float(each.labels["le"])) for each in buckets
        ]
        assert scrape(f"{part}_seconds_count") == 5
        assert scrape(f"{part}_seconds_sum") == pytest.approx(seconds.sum())
    assert 0 < scrape("device_seconds_sum") < scrape("call_seconds_sum")


def test_gauges_follow_the_server_and_the_manual_lists_every_metric(start_server):
    server = start_server(MONITORED, "--streams=3", "--max_leases=77")
    client = server.connect()
    tensor = client.upload(np.zeros(1000, np.float32))
    for _ in range(3):
        client.rpc.Execute(proto.ExecuteRequest(**CALL))

    scrape = Scrape(server)
    expected = {
        "ready": 1,
        "streams": 3,
        "leases": 1,
        "resident_tensors": 1,
        "resident_bytes": 4000,
    }
    expected |= {"plan_cache_plans": 1, "plan_cache_misses_total": 1, "plan_cache_hits_total": 2}
    assert {name: scrape(name) for name in expected} == expected
    assert scrape("limit", flag="max_leases") == 77
    assert scrape("memory_reserved_bytes") >= scrape("memory_used_bytes") >= 4000
    tensor.release()
    assert Scrape(server).values("resident_bytes") == [0]

    served = set(re.findall(r"^# TYPE kernelwire_(\w+)", scrape.text, re.MULTILINE))
    table = manual.text("monitoring.md").partition("| Metric |")[2].partition("\n\n")[0]
    names = "".join(row.split("|")[1] for row in table.splitlines()[2:])
    assert set(re.findall(r"`(\w+)", names)) == served


@pytest.mark.cpu
def test_strangers_are_counted_and_add_no_labels(start_server, tokens):
    server = start_server(MONITORED, *tokens.flags)
    with pytest.raises(kw.Error):
        server.connect().rpc.Execute(proto.ExecuteRequest(**CALL))
    with grpc.insecure_channel(server.address) as channel:
        channel.unary_unary("/kernelwire.v1.KernelService/OpenLease")(
            b"", metadata=tokens.metadata("alice")
        )
        with pytest.raises(grpc.RpcError):
            channel.unary_unary("/made.Up/Method")(b"")
    scrape = scrape_after(server, 2)
    assert scrape("calls_total", method="Execute", code="UNAUTHENTICATED") == 1
    assert not re.search("alice|made", scrape.text)


@pytest.mark.cpu
def test_probes_need_no_credentials(start_server, certificates):
    address = start_server(MONITORED, *certificates.mutual_tls_flags).metrics_address()
    assert get(address, "/livez") == get(address, "/readyz?verbose") == (200, "ok\n")
    assert get(address, "/readyz", "HEAD") == (200, "")
    assert get(address, "/other")[0] == 404
    assert get(address, "/metrics", "DELETE")[0] == 501


@pytest.mark.cpu
def test_a_starting_server_is_live_and_not_ready(tokens):
    """It waits for its tokens, which come through a pipe."""
    command = ["kernelwire-server", "--listen=127.0.0.1:0", "--device=cpu", MONITORED]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--token_file=/dev/stdin"], **pipes) as process:
        try:
            address = process.stdout.readline().split()[-1]
            assert (get(address, "/livez")[0], get(address, "/readyz")[0]) == (200, 503)
            process.stdin.write(tokens.file.read_text())
            process.stdin.close()
            assert process.stdout.readline().startswith("listening on")
            assert get(address, "/readyz")[0] == 200
        finally:
            process.terminate()
    assert process.returncode == 0


@pytest.mark.cpu
def test_idle_slow_and_senseless_clients_hold_up_no_probe(start_server):
    address = start_server(MONITORED).metrics_address()
    host, port = address.split(":")
    with contextlib.ExitStack() as stack:

        def connect(text):
            connection = stack.enter_context(socket.create_connection((host, port)))
            connection.sendall(text)
            return connection

        for text in [b"", b"GET /met", b"\n\n", b"GET\r\n\r\n", b"\xff" * 20_000] * 30:
            connect(text)
        slow = connect(b"GET /livez HTTP/1.0\r\n")
        assert get(address, "/readyz")[0] == 200
        slow.sendall(b"\r\n")
        assert slow.recv(4096).startswith(b"HTTP/1.1 200 OK\r\n")


@pytest.mark.cpu
def test_idle_clients_hold_up_no_shutdown(start_server):
    server = start_server(MONITORED)
    address = server.metrics_address()
    with socket.create_connection(address.split(":")) as slow:
        slow.sendall(b"GET /met")
        assert get(address, "/livez")[0] == 200
        server.process.terminate()
        assert server.process.wait(timeout=30) == 0  # The connection would time out after 60 s.


@pytest.mark.cpu
def test_a_port_that_another_server_monitors_on_is_an_error(start_server):
    address = start_server(MONITORED).metrics_address()
    flags = ["--listen=127.0.0.1:0", "--device=cpu", f"--metrics_listen={address}"]
    second = subprocess.run(
        ["kernelwire-server", *flags], capture_output=True, text=True, timeout=60, check=False
    )
    assert second.returncode == 1
    assert f"cannot listen on {address}" in second.stderr


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("header", "status"),
    [
        ("Accept: application/openmetrics-text;version=1.0.0;q=0.5,*/*;q=0.1", 200),  # Prometheus
        ("Accept: text/html, image/gif, image/jpeg, *; q=.2, */*; q=.2", 200),  # Java
        ("Accept-Encoding: gzip, zstd", 200),
        ("Range: bytes=0-0", 200),
        ("Bare: line feed\nAccept: */*", 200),
        ("Long: " + "x" * 9000, 400),
        ("\r\n".join(["Many: x"] * 200), 400),
    ],
    ids=lambda each: str(each)[:20],
)
def test_headers_change_no_answer_and_are_bounded(start_server, header, status):
    with socket.create_connection(start_server(MONITORED).metrics_address().split(":")) as client:
        client.sendall(f"GET /livez HTTP/1.1\r\n{header}\r\n\r\n".encode())
        client.shutdown(socket.SHUT_WR)
        response = http.client.HTTPResponse(client)
        response.begin()
        assert (response.status, response.read()) == (status, b"ok\n" if status == 200 else b"")


@pytest.mark.cpu
def test_a_draining_server_is_live_and_not_ready(start_server):
    server = start_server(MONITORED, "--lease_grace_seconds=300")
    client = server.connect()
    assert client.lease_id
    server.process.terminate()
    wait_until(lambda: get(server.metrics_address(), "/readyz")[0] == 503)
    assert get(server.metrics_address(), "/livez")[0] == 200
    assert Scrape(server).values("ready") == [0]
    client.close()
    assert server.process.wait() == 0
