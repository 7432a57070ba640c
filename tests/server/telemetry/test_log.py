"""The log: one JSON object a line, whatever clients send and whatever becomes of its reader."""

import fcntl
import json
import os
import secrets
import subprocess
from datetime import datetime

import grpc
import numpy as np
import pytest

import kernelwire as kw
from kernelwire import proto
from support.wire import inline, subtract

pytestmark = pytest.mark.cpu

SERVICE = "/kernelwire.v1.KernelService"


def bind_unknown(channel, name, metadata=()):
    """Makes a call that fails with `name` in its message, and returns that message."""
    request = proto.ExecuteRequest(graph=subtract(), bindings=[inline(name, np.ones((1, 4)))])
    with pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary(f"{SERVICE}/Execute")(request.SerializeToString(), metadata=metadata)
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    return caught.value.details()


def final_entries(server):
    assert server.stop() == 0
    lines = server.log().splitlines()
    assert all(line.isascii() and line.isprintable() and len(line) < 4096 for line in lines)
    return [json.loads(line) for line in lines if not line.startswith("listening on")]


def failures(entries):
    return [entry for entry in entries if entry["message"] == "call failed"]


def test_a_failed_call_is_logged_with_its_tenant(start_server, tokens):
    server = start_server(*tokens.flags)
    with grpc.insecure_channel(server.address) as channel:
        error = bind_unknown(channel, "nobody", tokens.metadata("bob"))
    (entry,) = failures(final_entries(server))
    assert datetime.strptime(entry.pop("time"), "%Y-%m-%dT%H:%M:%S.%f%z")
    assert "127.0.0.1" in entry.pop("peer")
    assert entry == {
        "level": "info",
        "message": "call failed",
        "method": "Execute",
        "code": "INVALID_ARGUMENT",
        "reason": "TENSOR_NOT_FOUND",
        "tenant": "bob",
        "error": error,
    }


def test_a_clients_text_stays_text(start_server):
    server = start_server()
    names = ['"}\n{"level":"error"}', "\x1b[2J\r\0\x7f\\", "\u2028\x85\u202e😀", "é" * 1_000_000]
    with grpc.insecure_channel(server.address) as channel:
        errors = [bind_unknown(channel, name) for name in names]
        # Protobuf logs a string that is not UTF-8.
        with pytest.raises(grpc.RpcError):
            channel.unary_unary(f"{SERVICE}/Execute")(b"\x0a\x02\xff\xfe")
        graph = subtract()
        graph.tensors.extend([proto.Tensor(uid=0, name="😀" * 30, dims=[-1])] * 50)
        with pytest.raises(grpc.RpcError):
            channel.unary_unary(f"{SERVICE}/Compile")(
                proto.CompileRequest(graph=graph).SerializeToString()
            )
    entries = final_entries(server)
    assert set(errors) <= {entry["error"] for entry in failures(entries)}
    assert any("UTF-8" in entry["message"] and "source" in entry for entry in entries)
    assert any(
        entry.get("method") == "Compile" and entry["error"].endswith("...") for entry in entries
    )


def test_the_servers_own_lines_may_hold_any_bytes():
    command = [b"kernelwire-server", b"--device=\xff\n\x1b"]
    result = subprocess.run(command, capture_output=True, check=False, timeout=120)
    assert "'\ufffd\n\x1b'" in json.loads(result.stderr)["message"]


def test_ids_and_tokens_are_kept_out(start_server):
    server = start_server()
    client = server.connect()
    tensor = client.upload(np.ones(4))
    hidden = [client.lease_id, tensor.id, f"Bearer {secrets.token_hex(16)}"]
    with grpc.insecure_channel(server.address) as channel:
        for secret in hidden:
            assert secret in bind_unknown(channel, secret)
    assert ["[redacted]" in each["error"] for each in failures(final_entries(server))] == [True] * 3
    assert not any(secret[-32:][:8] in server.log() for secret in hidden)


def test_a_flood_is_cut_short_and_hides_no_other_failure(start_server):
    server = start_server()
    client = server.connect()

    def flood(calls):
        return len(list(client.rpc.ExecuteStream(iter([proto.ExecuteStreamRequest()] * calls))))

    sent = flood(1000)
    with pytest.raises(kw.Error):
        client.rpc.Execute(proto.ExecuteRequest(graph_id="unknown"))
    # Only a line that passes after the flood counts the last of it.
    summaries = server.log().count("suppressed")
    while server.log().count("suppressed") == summaries:
        sent += flood(10)
    entries = failures(final_entries(server))
    assert [each["code"] for each in entries].count("NOT_FOUND") == 1
    assert len(entries) < sent / 2
    assert sent - 20 < sum(1 + each.get("suppressed", 0) for each in entries) <= sent + 1


def test_the_level_leaves_lesser_lines_out(start_server, tokens):
    server = start_server("--log_level=warning", *tokens.flags)
    with grpc.insecure_channel(server.address) as channel:
        bind_unknown(channel, "nobody", tokens.metadata("bob"))
        with pytest.raises(grpc.RpcError):
            channel.unary_unary(f"{SERVICE}/Execute")(b"")
    assert [each["code"] for each in final_entries(server)] == ["UNAUTHENTICATED"]


@pytest.mark.parametrize("reader", ["stalled", "gone"])
def test_serving_does_not_wait_for_the_logs_reader(reader):
    command = ["kernelwire-server", "--listen=127.0.0.1:0", "--device=cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            fcntl.fcntl(process.stderr, fcntl.F_SETPIPE_SZ, os.sysconf("SC_PAGE_SIZE"))
            if reader == "gone":
                process.stderr.close()
            with grpc.insecure_channel(process.stdout.readline().split()[-1].decode()) as channel:
                for _ in range(100):
                    bind_unknown(channel, "nobody")
        finally:
            process.terminate()
        assert process.wait() == 0
        if reader == "stalled":
            assert 0 < len([json.loads(line) for line in process.stderr]) < 100
