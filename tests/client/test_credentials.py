"""TLS and tokens, through each client. The command stands for the C++ library, which it uses."""

import asyncio
import json
import socketserver
import subprocess
import threading

import numpy as np
import pytest

import kernelwire as kw

pytestmark = pytest.mark.cpu

FLAGS = {"ca_file": "tls_ca", "cert_file": "tls_cert", "key_file": "tls_key"}
FLAGS["server_name"] = "tls_server_name"


class RefusedError(Exception):
    pass


def in_python(address, tls, options):
    with kw.Client(address, tls=None if tls is None else kw.Tls(**tls), **options) as client:
        return client.server_info().tenant


def in_asyncio(address, tls, options):
    async def ask():
        async with kw.aio.Client(
            address, tls=None if tls is None else kw.Tls(**tls), **options
        ) as client:
            return (await client.server_info()).tenant

    return asyncio.run(ask())


def in_the_command(address, tls, options):
    words = ["kernelwire", "info", "--json", f"--server={address}", *["--tls"] * (tls is not None)]
    words += [f"--{FLAGS[name]}={value}" for name, value in (tls or {}).items()]
    words += [
        f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()
    ]
    result = subprocess.run(words, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise RefusedError(result.stderr)
    return json.loads(result.stdout)["tenant"]


@pytest.fixture(params=[in_python, in_asyncio, in_the_command])
def tenant(request, monkeypatch):
    """Asks a server who it takes the client for."""
    for name in ("KERNELWIRE_TOKEN", "grpc_proxy", "https_proxy", "http_proxy"):
        monkeypatch.delenv(name, raising=False)
    return lambda address, tls=None, **options: request.param(address, tls, options)


def refused(match):
    return pytest.raises((kw.Error, RefusedError), match=match)


@pytest.fixture
def token_file(tmp_path, tokens):
    path = tmp_path / "alice.token"
    path.write_text(f"{tokens['alice']}\r\n")
    return path


def test_tls_checks_the_servers_certificate(start_server, certificates, tokens, token_file, tenant):
    pair = certificates.authority.issue("/CN=gpu", "DNS:gpu.test")
    address = start_server(
        f"--tls_cert={pair.cert}", f"--tls_key={pair.key}", *tokens.flags
    ).address
    trust = {"ca_file": certificates.ca, "server_name": "gpu.test"}
    assert tenant(address, trust, token_file=token_file) == "alice"
    for tls, cause in [
        ({"ca_file": certificates.ca}, "another name"),
        ({"server_name": "gpu.test"}, "authority"),
        (None, "expects TLS"),
    ]:
        with refused(cause):
            tenant(address, tls, token_file=token_file)


def test_tls_to_a_plaintext_server_says_so(server, certificates, tenant):
    with refused("does not speak TLS"):
        tenant(server.address, {"ca_file": certificates.ca})


def test_a_tls_mistake_has_a_reason_of_its_own(server, start_server, certificates, tenant):
    trust = {"ca_file": certificates.ca}
    secure = start_server(*certificates.tls_flags)
    mutual = start_server(*certificates.mutual_tls_flags)
    for where, tls in [
        (server, trust),
        (secure, None),
        (secure, {**trust, "server_name": "gpu.test"}),
        (mutual, None),
        (mutual, trust),
    ]:
        with refused("TLS handshake failed") as failure:
            tenant(where.address, tls)
        if isinstance(failure.value, kw.Error):
            assert failure.value.reason == "TLS_HANDSHAKE_FAILED"
        else:
            assert "[TLS_HANDSHAKE_FAILED]" in str(failure.value)


@pytest.mark.parametrize("tls", [None, {}], ids=["plaintext", "tls"])
def test_a_proxy_that_hangs_up_is_no_tls_mistake(tenant, tls):
    with socketserver.TCPServer(("127.0.0.1", 0), socketserver.BaseRequestHandler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
        try:
            with refused("UNAVAILABLE|no kernelwire server answers"):
                tenant(f"127.0.0.1:{proxy.server_address[1]}", tls)
        finally:
            proxy.shutdown()


def test_mutual_tls_names_the_tenant(start_server, certificates, tenant):
    address = start_server(*certificates.mutual_tls_flags).address
    trust, bob = {"ca_file": certificates.ca}, certificates.clients["bob"]
    assert tenant(address, {**trust, "cert_file": bob.cert, "key_file": bob.key}) == "bob"
    with refused("client certificate"):
        tenant(address, trust)
    with refused("key.* does not match"):
        tenant(
            address, {**trust, "cert_file": bob.cert, "key_file": certificates.clients["alice"].key}
        )


def test_a_token_comes_from_a_file_or_else_the_environment(
    start_server, tokens, token_file, tenant, monkeypatch
):
    address = start_server(*tokens.flags).address
    with refused("token"):
        tenant(address)
    monkeypatch.setenv("KERNELWIRE_TOKEN", tokens["bob"])
    assert tenant(address) == "bob"
    assert tenant(address, token_file=token_file) == "alice"


def test_a_token_file_is_utf8_with_any_line_end(start_server, tokens, token_file, tenant):
    address = start_server(*tokens.flags).address
    for line_end in ("", "\n", "\r\n", "\r"):
        token_file.write_bytes((tokens["alice"] + line_end).encode("utf-8-sig"))
        assert tenant(address, token_file=token_file) == "alice"
    token_file.write_text(tokens["alice"], encoding="utf-16")
    with refused("not UTF-8.*save .* as UTF-8"):
        tenant(address, token_file=token_file)


def test_a_token_needs_tls_beyond_loopback(start_server, tokens, token_file, tenant):
    # It is this test's own server, in a spelling that clients do not take for loopback.
    address = f"ipv4:{start_server(*tokens.flags).address}"
    with refused("unencrypted: use TLS, or allow_plaintext_token"):
        tenant(address, token_file=token_file)
    assert tenant(address, token_file=token_file, allow_plaintext_token=True) == "alice"


def test_bad_files_are_named_and_not_shown(server, tokens, token_file, tenant, tmp_path):
    (tmp_path / "empty").touch()
    for tls, options, message in [
        (None, {"token_file": tmp_path / "absent"}, "absent: No such file"),
        (None, {"token_file": tmp_path / "empty"}, "empty must be one word"),
        (None, {"token_file": tokens.file}, "tokens must be one word"),
        ({"ca_file": token_file}, {}, "alice.token is not PEM"),
        ({"key_file": token_file}, {}, "needs both a certificate file and a key file"),
    ]:
        with refused(message) as failure:
            tenant(server.address, tls, **options)
        assert tokens["alice"] not in str(failure.value)


def test_the_command_takes_no_token_as_an_argument():
    for words in (["--token", "s3cret"], ["--token=s3cret"]):
        command = ["kernelwire", "validate", *words]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        assert "KERNELWIRE_TOKEN" in result.stderr
        assert "s3cret" not in result.stderr


def test_every_connection_and_stream_carries_the_credentials(start_server, certificates, tokens):
    server = start_server(*certificates.tls_flags, *tokens.flags)
    client = server.connect(tls=kw.Tls(ca_file=certificates.ca), token=tokens["bob"])
    g = kw.Graph("int32")
    g.output("y", -g.input("x", [2]))
    striped = client.upload(np.arange(4 << 20, dtype=np.int32))
    with client.stream() as stream:
        y = stream.submit(client.compile(g), {"x": striped[-4:-2]}).result()["y"]
    assert y.tolist() == [4 - (4 << 20), 3 - (4 << 20)]
