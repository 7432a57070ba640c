"""Who gets in: TLS, mutual TLS and tokens, as a stock gRPC client meets them."""

import os
import queue
import secrets
import shutil
import subprocess

import grpc
import pytest

from kernelwire import proto
from support.credentials import Authority
from support.wire import wait_until

pytestmark = pytest.mark.cpu

SERVICE = "/kernelwire.v1.KernelService"
REFLECTION = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"
SERVING = b"\x08\x01"
TOKEN = "5ecre7" * 4
OK, UNAUTHENTICATED = grpc.StatusCode.OK, grpc.StatusCode.UNAUTHENTICATED
NO_CONNECTION = grpc.StatusCode.UNAVAILABLE


def bearer(token):
    return [("authorization", f"Bearer {token}")]


def outcome(channel, metadata=(), method=f"{SERVICE}/GetServerInfo"):
    call = channel.stream_stream(method)(iter([b""]), metadata=metadata)
    try:
        list(call)
    except grpc.RpcError as error:
        return error.code()
    return OK


def tenant(channel, metadata=()):
    reply = channel.unary_unary(f"{SERVICE}/GetServerInfo")(b"", metadata=metadata)
    return proto.GetServerInfoResponse.FromString(reply).tenant


def every_method(channel, metadata):
    """Asks reflection, so that a new service is tested without being listed here."""
    from google.protobuf import descriptor_pb2, empty_pb2, unknown_fields

    def field(message, number):
        found = unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message))
        return [each.data for each in found if each.field_number == number]

    def ask(request):
        return next(channel.stream_stream(REFLECTION)(iter([request]), metadata=metadata))

    for listed in field(field(ask(b"\x3a\x00"), 6)[0], 1):
        name = field(listed, 1)[0]
        described = field(field(ask(bytes([0x22, len(name)]) + name), 4)[0], 1)[0]
        file = descriptor_pb2.FileDescriptorProto.FromString(described)
        for service in file.service:
            yield from (f"/{file.package}.{service.name}/{each.name}" for each in service.method)


def refusal(*flags):
    command = ["kernelwire-server", "--listen=127.0.0.1:0", "--device=cpu", *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False, timeout=120)
    assert (result.returncode, result.stdout) == (1, "")
    return result.stderr


def replace(path, content):
    staged = path.with_suffix(".new")
    staged.write_bytes(content)
    staged.replace(path)


def test_only_health_answers_without_a_token(start_server, tokens):
    with grpc.insecure_channel(start_server(*tokens.flags).address) as channel:
        methods = set(every_method(channel, tokens.metadata("alice")))
        assert {f"{SERVICE}/Execute", REFLECTION} < methods
        for method in {*methods, REFLECTION.replace("v1", "v1alpha")}:
            # The request never comes, so the answer cannot have waited for it.
            requests = queue.SimpleQueue()
            call = channel.stream_stream(method)(iter(requests.get, None))
            if method.startswith("/grpc.health.v1.Health/"):
                assert next(call) == SERVING
            else:
                assert call.code() == UNAUTHENTICATED, method
            requests.put(None)
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == SERVING
        assert outcome(channel, method=f"{SERVICE}/NoSuchMethod") == grpc.StatusCode.UNIMPLEMENTED


def test_a_token_names_its_tenant_and_nothing_like_it_passes(start_server, tokens):
    server = start_server(*tokens.flags)
    token = tokens["alice"]
    with grpc.insecure_channel(server.address) as channel:
        assert [tenant(channel, tokens.metadata(name)) for name in ("alice", "bob")] == [
            "alice",
            "bob",
        ]
        assert tenant(channel, [("authorization", f"bearer  {token}")]) == "alice"
        near_misses = [
            bearer(each) for each in ("", token[:-1], token + "0", token.upper(), "alice")
        ]
        near_misses += [[("authorization", each)] for each in ("", token, f"Basic {token}")]
        near_misses += [bearer(token) + bearer(tokens["bob"]), [("token", token)]]
        for metadata in near_misses:
            assert outcome(channel, metadata) == UNAUTHENTICATED, metadata
    assert server.stop() == 0
    assert [each.get("code") for each in server.log_entries()] == ["UNAUTHENTICATED"] * len(
        near_misses
    )
    assert token[:-1] not in server.log().lower()


def test_a_token_file_may_be_written_as_people_write_them(start_server, tmp_path):
    (tmp_path / "tokens").write_bytes(
        f"\ufeff# Für später\r  a\t{TOKEN}1 \r\n\r\na {TOKEN}2\rspiffe://x/b   {TOKEN}3\n".encode()
        + "# Für früher".encode("latin-1")
    )
    with grpc.insecure_channel(start_server(f"--token_file={tmp_path}/tokens").address) as channel:
        assert [tenant(channel, bearer(TOKEN + end)) for end in "123"] == ["a", "a", "spiffe://x/b"]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (f"# A comment\n\n{TOKEN}\n", "line 3: expected two words, TENANT TOKEN, and found 1"),
        (f"a {TOKEN} b\n", "line 1: expected two words, TENANT TOKEN, and found 3"),
        (f"{TOKEN} alice\n", "line 1: the token, which comes second, is shorter than 16"),
        (f"a {TOKEN}\nb {TOKEN}\n", "line 2: the token is on an earlier line too"),
        (f"a {TOKEN}é\n", "line 1: a character is not printable ASCII"),
        (f"a {TOKEN}\0x\n", "line 1: a character is not printable ASCII"),
        (f"{TOKEN * 11} {TOKEN}\n", "line 1: the tenant is longer than 256"),
        (f"a {TOKEN}\nb {TOKEN * 200}\n", "line 2: it is longer than 4096 bytes"),
        ("# Nobody\n", "holds no token"),
    ],
    ids=range(9),
)
def test_a_broken_token_file_is_explained_and_never_echoed(tmp_path, content, complaint):
    (tmp_path / "tokens").write_bytes(content.encode())
    stderr = refusal(f"--token_file={tmp_path}/tokens")
    assert complaint in stderr
    assert TOKEN not in stderr


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be"])
def test_a_token_file_in_utf_16_is_named_as_such(tmp_path, encoding):
    (tmp_path / "tokens").write_text(f"# Ours\r\na {TOKEN}\r\n", encoding)
    assert "UTF-16" in refusal(f"--token_file={tmp_path}/tokens")


def test_an_unreadable_token_file_is_explained(tmp_path):
    assert "No such file" in refusal(f"--token_file={tmp_path}/absent")
    assert "Is a directory" in refusal(f"--token_file={tmp_path}")


def test_tokens_rotate_without_a_restart(start_server, tokens):
    server = start_server(*tokens.flags)
    with grpc.insecure_channel(server.address) as channel:
        requests = {name: queue.SimpleQueue() for name in ("alice", "bob")}
        streams = {}
        for name, pending in requests.items():
            start = channel.stream_stream(f"{SERVICE}/ExecuteStream")
            streams[name] = start(iter(pending.get, None), metadata=tokens.metadata(name))
            pending.put(b"")
            next(streams[name])

        replace(tokens.file, f"bob {tokens['bob']}\nalice {TOKEN}\n".encode())
        assert streams["alice"].code() == grpc.StatusCode.CANCELLED
        assert outcome(channel, tokens.metadata("alice")) == UNAUTHENTICATED
        assert outcome(channel, bearer(TOKEN)) == OK

        replace(tokens.file, b"half a line\n" + tokens.file.read_bytes())
        wait_until(lambda: "line 1: expected two words" in server.log())
        assert outcome(channel, bearer(TOKEN)) == OK
        requests["bob"].put(b"")
        assert next(streams["bob"])

        replace(tokens.file, b"")
        assert streams["bob"].code() == grpc.StatusCode.CANCELLED
        assert outcome(channel, bearer(TOKEN)) == UNAUTHENTICATED
        for pending in requests.values():
            pending.put(None)


@pytest.mark.parametrize(
    "typo",
    [
        "carol",
        "alice {alice} revoked",
        "alice\xa0{alice}",
        "alice {alice}\nbob {alice}",
        "x" * 5000,
    ],
    ids=range(5),
)
def test_a_typo_neither_keeps_a_revoked_token_nor_locks_out_the_others(start_server, tokens, typo):
    server = start_server(*tokens.flags)
    text = f"{typo.format(alice=tokens['alice'])}\nbob {tokens['bob']}\ndave {TOKEN}\n"
    replace(tokens.file, text.encode("latin-1"))
    wait_until(lambda: "only sound lines" in server.log())
    with grpc.insecure_channel(server.address) as channel:
        assert outcome(channel, tokens.metadata("alice")) == UNAUTHENTICATED
        assert tenant(channel, tokens.metadata("bob")) == "bob"
        assert tenant(channel, bearer(TOKEN)) == "dave"
    assert tokens["alice"] not in server.log()


def test_no_token_is_valid_while_the_file_is_missing(start_server, tokens):
    server, content = start_server(*tokens.flags), tokens.file.read_bytes()
    tokens.file.unlink()
    wait_until(lambda: "No such file" in server.log())
    with grpc.insecure_channel(server.address) as channel:
        assert outcome(channel, tokens.metadata("alice")) == UNAUTHENTICATED
        replace(tokens.file, content)
        wait_until(lambda: outcome(channel, tokens.metadata("alice")) == OK)


def test_tls_takes_only_tls(start_server, certificates, tokens):
    address = start_server(*certificates.tls_flags, *tokens.flags).address
    with certificates.channel(address) as channel:
        assert outcome(channel, tokens.metadata("alice")) == OK
        assert outcome(channel) == UNAUTHENTICATED
    with certificates.channel(address, certificates.clients["alice"]) as channel:
        assert outcome(channel) == UNAUTHENTICATED  # Nothing has verified the certificate.
    with grpc.insecure_channel(address) as channel:
        assert outcome(channel, tokens.metadata("alice")) == NO_CONNECTION


def test_a_certificate_names_its_tenant(start_server, certificates):
    address = start_server(*certificates.mutual_tls_flags).address
    issue = certificates.authority.issue
    for name, pair in {
        "alice": certificates.clients["alice"],
        "Zoë": issue("/O=lab/CN=Zoë", "DNS:other"),
        "spiffe://lab/carol": issue("/O=lab", "URI:spiffe://lab/carol"),
    }.items():
        with certificates.channel(address, pair) as channel:
            assert tenant(channel) == name
    with certificates.channel(address, issue("/O=lab")) as channel:
        assert outcome(channel) == UNAUTHENTICATED


def test_mutual_tls_needs_a_trusted_certificate_and_a_token_overrides_its_name(
    start_server, certificates, tokens, tmp_path
):
    address = start_server(*certificates.mutual_tls_flags, *tokens.flags).address
    for pair in (None, Authority(tmp_path).issue("/CN=alice")):
        with certificates.channel(address, pair) as channel:
            assert outcome(channel, tokens.metadata("alice")) == NO_CONNECTION
    with certificates.channel(address, certificates.clients["alice"]) as channel:
        assert outcome(channel, bearer(secrets.token_hex(16))) == UNAUTHENTICATED
        assert (tenant(channel), tenant(channel, tokens.metadata("bob"))) == ("alice", "bob")


def test_the_servers_certificate_rotates_without_a_restart(start_server, certificates, tmp_path):
    both = tmp_path / "server.pem"
    both.write_bytes(
        b"".join(part.read_bytes() for part in Authority(tmp_path).issue_for_loopback())
    )
    address = start_server(f"--tls_cert={both}", f"--tls_key={both}").address

    def is_trusted():
        with certificates.channel(address) as channel:
            return outcome(channel) == OK

    assert not is_trusted()
    replace(both, b"".join(part.read_bytes() for part in certificates.server))
    wait_until(is_trusted)


def test_tls_files_that_cannot_be_used_leave_the_last_good_ones_in_use(
    start_server, certificates, tmp_path
):
    files = {flag: tmp_path / flag for flag in ("tls_cert", "tls_key", "tls_client_ca")}
    for path, source in zip(files.values(), [*certificates.server, certificates.ca], strict=True):
        shutil.copy(source, path)
    server = start_server(*(f"--{flag}={path}" for flag, path in files.items()))

    def admits(pair):
        with certificates.channel(server.address, pair) as channel:
            return outcome(channel) == OK

    assert not [entry for entry in server.log_entries() if entry["level"] == "error"]
    renewed, alice = certificates.authority.issue_for_loopback(), certificates.clients["alice"]
    mistakes = [
        ("tls_cert", renewed.cert.read_bytes()),  # Its key is still to come.
        ("tls_cert", certificates.server.cert.read_bytes() + certificates.ca.read_bytes()[:200]),
        ("tls_key", b""),
        ("tls_client_ca", b"typo"),
    ]
    for count, (flag, content) in enumerate(mistakes, 1):
        replace(files[flag], content)
        wait_until(lambda count=count: server.log().count("the last good files") == count)
        assert admits(alice)

    other = Authority(tmp_path)
    replace(files["tls_client_ca"], other.cert.read_bytes())
    bob = other.issue("/CN=bob")
    wait_until(lambda: admits(bob))
    assert not admits(alice)
    replace(files["tls_cert"], renewed.cert.read_bytes())
    replace(files["tls_key"], renewed.key.read_bytes())
    wait_until(lambda: f"use the new {files['tls_cert']}" in server.log())
    assert admits(bob)


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl_works_with_tls_and_a_token(start_server, certificates, tokens):
    address = start_server(*certificates.tls_flags, *tokens.flags).address
    header = f"authorization: Bearer {tokens['bob']}"
    command = ["grpcurl", "-cacert", certificates.ca, "-H", header, address]
    assert '"tenant": "bob"' in subprocess.check_output(
        [*command, f"{SERVICE[1:]}/GetServerInfo"], text=True
    )


def test_bad_tls_files_are_explained(certificates, tmp_path):
    cert, key = certificates.tls_flags
    locked = tmp_path / "locked.key"
    lock = ["openssl", "pkey", "-aes128", "-passout", "pass:word"]
    subprocess.run([*lock, "-in", certificates.server.key, "-out", locked], check=True)
    for flags, complaint in [
        ([cert], "--tls_cert and --tls_key need each other"),
        ([f"--tls_client_ca={certificates.ca}"], "--tls_client_ca needs --tls_cert"),
        ([f"--tls_cert={tmp_path}/absent", key], "absent: No such file"),
        ([f"--tls_cert={certificates.server.key}", key], "expected a PEM certificate chain"),
        ([cert, f"--tls_key={certificates.clients['bob'].key}"], "private key of --tls_cert"),
        ([cert, f"--tls_key={locked}"], "expected the unencrypted PEM private key"),
        ([cert, key, f"--tls_client_ca={os.devnull}"], "expected PEM certificates"),
    ]:
        assert complaint in refusal(*flags)


def test_listening_beyond_loopback_needs_authentication(start_server, certificates, tokens):
    anywhere = "--listen=0.0.0.0:0"
    assert "--allow_insecure_remote" in refusal(anywhere, *certificates.tls_flags)
    assert "unencrypted" not in start_server(anywhere, *certificates.mutual_tls_flags).log()
    assert "unencrypted" in start_server(anywhere, *tokens.flags).log()
