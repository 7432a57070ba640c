"""The program as operators and stock tools see it."""

import json
import queue
import shutil
import signal
import socket
import subprocess
import time

import grpc
import numpy as np
import pytest
from numpy.testing import assert_allclose

import kernelwire as kw
from kernelwire import proto
from support import manual
from support.servers import Server
from support.wire import floats, inline, subtract, wait_until

SERVICE = "kernelwire.v1.KernelService"
SERVING, NOT_SERVING, SERVICE_UNKNOWN = b"\x08\x01", b"\x08\x02", b"\x08\x03"


needs_grpcurl = pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")


def string_field(number, text):
    return bytes([number << 3 | 2, len(text)]) + text.encode()


def run(*command):
    return subprocess.run(command, capture_output=True, text=True, check=False, timeout=120)


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.address) as channel:
        yield channel


def test_server_info_describes_the_device(client, device):
    info = client.server_info()
    assert info.device.kind == device
    assert info.device.memory_bytes > info.limits["max_memory_bytes"] > 0
    assert info.stream_pool.slots == info.limits["streams"]
    assert run("kernelwire-server", "--version").stdout == f"kernelwire-server {info.version}\n"


def test_health_knows_the_server_and_its_service(channel):
    check = channel.unary_unary("/grpc.health.v1.Health/Check")
    assert check(b"") == check(string_field(1, SERVICE)) == SERVING
    with pytest.raises(grpc.RpcError) as caught:
        check(string_field(1, "other"))
    assert caught.value.code() == grpc.StatusCode.NOT_FOUND
    watch = channel.unary_stream("/grpc.health.v1.Health/Watch")
    assert next(watch(string_field(1, "other"))) == SERVICE_UNKNOWN


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection_lists_and_describes_the_services(channel, version):
    ask = channel.stream_stream(f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo")
    list_services, describe = string_field(7, "*"), string_field(4, SERVICE)
    listed, described = ask(iter([list_services, describe]))
    assert SERVICE.encode() in listed
    assert b"grpc.health.v1.Health" in listed
    assert b"ExecuteStreamRequest" in described


@pytest.mark.parametrize("method", proto.KernelService.methods_by_name)
def test_a_malformed_message_is_an_invalid_argument(channel, method):
    with pytest.raises(grpc.RpcError) as caught:
        list(channel.stream_stream(f"/{SERVICE}/{method}")(iter([b"\xff\xff\xff"])))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT


@pytest.mark.parametrize("compression", [grpc.Compression.Gzip, grpc.Compression.Deflate])
def test_a_compressed_request_is_refused(channel, compression):
    request = proto.ExecuteRequest(graph_id="0" * 100_000).SerializeToString()
    with pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary(f"/{SERVICE}/Execute")(request, compression=compression)
    assert caught.value.code() == grpc.StatusCode.UNIMPLEMENTED


@needs_grpcurl
def test_the_manuals_grpcurl_call_computes_attention(server):
    command, shown = manual.blocks("api.md", "sh|json")
    result = run("bash", "-c", command.replace(manual.ADDRESS, server.address))
    assert result.returncode == 0, result.stderr

    request = json.loads(command[command.index("{") : command.rindex("}") + 1])
    q, k, v = (np.reshape(each["data"]["numbers"], (2, -1)) for each in request["bindings"])
    weights = np.tril(np.exp(q @ k.T / np.sqrt(q.shape[1])))
    expected = weights / weights.sum(axis=1, keepdims=True) @ v
    for reply in (result.stdout, shown):
        numbers = json.loads(reply)["outputs"][0]["data"]["numbers"]
        assert_allclose(numbers, expected.ravel(), rtol=2**-9)  # Two float16 roundings.


@needs_grpcurl
def test_grpcurl_can_read_the_details_of_an_error(server):
    result = run("grpcurl", "-plaintext", server.address, f"{SERVICE}/Execute")
    assert '"domain": "kernelwire"' in result.stderr
    assert '"field": "plan"' in result.stderr
    assert result.stderr.count('"reason": "ATTRIBUTE_NOT_SET"') == 2


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_drains_the_server_and_it_exits_cleanly(request, start_server, number):
    if request.config.getoption("server_wrapper"):
        pytest.skip("the signal would go to the wrapper")
    server = start_server()
    ones = np.ones((1, 4))
    call = {"graph": subtract(), "bindings": [inline("a", 3 * ones), inline("b", ones)]}
    calls = queue.SimpleQueue()
    replies = iter(server.connect().rpc.ExecuteStream(iter(calls.get, None)))
    calls.put(proto.ExecuteStreamRequest(call=call))
    assert (floats(next(replies).result) == 2).all()

    with grpc.insecure_channel(server.address) as channel:
        health = channel.unary_stream("/grpc.health.v1.Health/Watch")(b"")
        assert next(health) == SERVING
        server.process.send_signal(number)
        assert list(health) == [NOT_SERVING]
    with pytest.raises(kw.Error) as caught:
        next(replies)
    calls.put(None)
    assert caught.value.code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
    assert server.process.wait() == 0


@pytest.mark.cpu
@pytest.mark.parametrize("second", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize("is_pid_1", [False, True])
def test_a_second_signal_ends_the_server_at_once(device, tmp_path, is_pid_1, second):
    wrapper = ["unshare", "--map-root-user", "--pid", "--kill-child"] if is_pid_1 else []
    if is_pid_1 and (not shutil.which("unshare") or run(*wrapper, "true").returncode != 0):
        pytest.skip("this user cannot make a PID namespace")
    server = Server(device, ["--lease_grace_seconds=999"], wrapper, tmp_path / "log")
    try:
        server.connect().rpc.OpenLease(proto.OpenLeaseRequest(ttl_ms=600_000))
        server._signal(signal.SIGTERM)
        wait_until(lambda: "open leases" in server.log())
        server._signal(second)
        assert server.process.wait() == (128 + second if is_pid_1 else -second)
    finally:
        server.process.kill()
        server.stop()


@pytest.mark.cpu
def test_a_client_may_ping_also_with_no_call_open(server):
    def send(kind, flags=0, payload=b""):
        peer.sendall(len(payload).to_bytes(3, "big") + bytes([kind, flags]) + bytes(4) + payload)

    settings, ping, go_away, ack = 4, 6, 7, 1
    host, _, port = server.address.rpartition(":")
    with socket.create_connection((host, int(port))) as peer, peer.makefile("rb") as frames:
        peer.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        send(settings)
        for _ in range(6):  # gRPC bears two that come too soon.
            send(ping, payload=bytes(8))
            kind = flags = None
            while (kind, flags) != (ping, ack):
                header = frames.read(9)
                kind, flags = header[3:5]
                payload = frames.read(int.from_bytes(header[:3], "big"))
                assert kind != go_away
                if kind in (settings, ping) and flags != ack:
                    send(kind, ack, payload if kind == ping else b"")
            time.sleep(1.2)


def test_it_works_with_grpcs_default_transport_too(start_server, monkeypatch):
    monkeypatch.setenv("GRPC_EXPERIMENTS", "")
    array = np.arange(1 << 20, dtype=np.int32)
    assert (start_server().connect().upload(array).numpy() == array).all()


def test_flags_reach_the_planner(start_server, client):
    g = kw.Graph(np.float32)
    g.output("y", g.relu(-g.input("x", [8, 8]) @ g.input("w", [8, 8])))
    fused = client.compile(g).explain().kernels
    unfused = start_server("--fusion=false").connect().compile(g).explain().kernels
    assert len(unfused) == len(fused) + 1

    restricted = start_server(f"--disable_kernels={fused[0]}").connect()
    try:
        assert fused[0] not in restricted.compile(g).explain().kernels
    except kw.Error as error:  # The device may have no other.
        if error.reason != "NO_KERNEL":
            raise


def test_a_taken_port_is_an_error(server):
    result = run("kernelwire-server", "--device=cpu", f"--listen={server.address}")
    assert (result.returncode, result.stdout) == (1, "")
    assert f"cannot listen on {server.address}" in result.stderr


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [
        ("--listen=0.0.0.0:0", "--allow_insecure_remote"),
        ("--listen=[::]:0", "--allow_insecure_remote"),
        ("--listen=127.0.0.1", "HOST:PORT"),
        ("--listen=127.0.0.1:65536", "HOST:PORT"),
        ("--device=tpu", "auto, cpu, cuda or cuda:N"),
        ("--device=cuda:999", "no GPU 999"),
        ("--streams=0", "--streams is 0"),
        ("--max_message_bytes=4294967296", "--max_message_bytes is"),
        ("--disable_kernels=warp_drive", "'warp_drive'"),
        ("serve", "not a flag"),
    ],
)
def test_a_bad_flag_is_explained(flag, complaint):
    result = run("kernelwire-server", "--listen=127.0.0.1:0", "--device=cpu", flag)
    assert (result.returncode, result.stdout) == (1, "")
    assert complaint in result.stderr
