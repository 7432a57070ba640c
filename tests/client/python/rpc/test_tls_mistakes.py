"""Mistakes in a client's credentials are named, and are not taken for a server that is down."""

import asyncio

import grpc
import pytest

import kernelwire as kw
from support.credentials import Authority

pytestmark = pytest.mark.cpu


def in_python(address, **options):
    with kw.Client(address, **options) as client:
        return client.server_info().tenant


def in_asyncio(address, **options):
    async def ask():
        async with kw.aio.Client(address, **options) as client:
            return (await client.server_info()).tenant

    return asyncio.run(ask())


@pytest.mark.parametrize("tenant", [in_python, in_asyncio])
def test_each_mistake_in_tls_is_named(server, start_server, certificates, tmp_path, tenant):
    mutual, stranger = start_server(*certificates.mutual_tls_flags), Authority(tmp_path)
    ca, unknown = certificates.ca, stranger.issue("/CN=mallory")
    for address, tls, cause in [
        (server.address, kw.Tls(ca_file=ca), "the server does not speak TLS"),
        (mutual.address, None, "the server expects TLS"),
        (mutual.address, kw.Tls(ca_file=stranger.cert), "not signed by an authority"),
        (mutual.address, kw.Tls(ca_file=ca, server_name="gpu.test"), "is for another name"),
        (mutual.address, kw.Tls(ca_file=ca), "needs a client certificate"),
        (
            mutual.address,
            kw.Tls(ca_file=ca, cert_file=unknown.cert, key_file=unknown.key),
            "needs a client certificate that it trusts",
        ),
    ]:
        with pytest.raises(kw.Error, match=cause) as failure:
            tenant(address, tls=tls)
        assert failure.value.code == grpc.StatusCode.UNAUTHENTICATED
        assert not failure.value.run_began


def test_a_key_of_another_certificate_is_refused_at_once(certificates):
    alice, bob = certificates.clients.values()
    with pytest.raises(kw.Error, match="does not match the certificate"):
        kw.Client(tls=kw.Tls(cert_file=alice.cert, key_file=bob.key))


def test_a_token_file_is_utf_8_with_any_line_end(start_server, tokens, tmp_path):
    address, path = start_server(*tokens.flags).address, tmp_path / "token"
    for encoding, line_end in [("utf-8", "\r"), ("utf-8-sig", "\r\n"), ("utf-8-sig", "")]:
        path.write_bytes(f"{tokens['bob']}{line_end}".encode(encoding))
        assert in_python(address, token_file=path) == "bob"
    for encoding in ("utf-16", "utf-16-le", "utf-32"):
        path.write_bytes(tokens["bob"].encode(encoding))
        with pytest.raises(kw.Error, match="as UTF-8"):
            in_python(address, token_file=path)
