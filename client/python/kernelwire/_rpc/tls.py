"""TLS settings, and what is wrong with them when a connection fails."""

from __future__ import annotations

import dataclasses
import os
import re
import socket
import ssl
import urllib.parse
from pathlib import Path
from typing import TypeAlias

import grpc

from kernelwire._error import Error, invalid, refusal

StrPath: TypeAlias = str | os.PathLike[str]

_PROBE_SECONDS = 2.0
_NEEDS_CERTIFICATE = (
    "the server needs a client certificate that it trusts; see `cert_file` and `key_file`"
)
# What gRPC says, in the words of OpenSSL and of BoringSSL, and what that means.
_MISTAKES = {
    "wrong.version.number": "the server does not speak TLS; leave out `tls`",
    "certificate has expired|not yet valid": "the server's certificate is out of date",
    "certificate.verify.failed": (
        "the server's certificate is not signed by an authority that this client trusts; "
        "name that authority in `ca_file`"
    ),
    "hostname verification|not in peer certificate": (
        "the server's certificate is for another name; give that as `server_name`"
    ),
    "alert.(certificate|unknown.ca|bad.certificate)": _NEEDS_CERTIFICATE,
    "failed to create security handshaker": "the certificates or the key cannot be used",
}
# All that a client sees when a server turns down its side of the handshake.
_HUNG_UP = re.compile(
    r"ipv[46]:(\S+):(\d+): .*(socket closed|connection reset|broken pipe|end of tcp)", re.IGNORECASE
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tls:
    """Settings for TLS. The files are PEM.

    Attributes:
        ca_file: The authorities that may sign the server's certificate. None means gRPC's default.
        cert_file: The client's own certificate chain, for mutual TLS.
        key_file: Its key.
        server_name: The name in the server's certificate, if that is not the target's host.
    """

    ca_file: StrPath | None = None
    cert_file: StrPath | None = None
    key_file: StrPath | None = None
    server_name: str | None = None


def make_credentials(tls: Tls) -> grpc.ChannelCredentials:
    if (tls.cert_file is None) != (tls.key_file is None):
        raise invalid("mutual TLS needs both a certificate file and a key file")
    credentials = grpc.ssl_channel_credentials(
        root_certificates=_read_pem("CA file", tls.ca_file),
        private_key=_read_pem("key file", tls.key_file),
        certificate_chain=_read_pem("certificate file", tls.cert_file),
    )
    if tls.cert_file is not None:
        try:  # The password keeps OpenSSL from asking for one on the terminal.
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(tls.cert_file, tls.key_file, "")
        except ssl.SSLError as error:
            raise invalid(
                f"the key file {tls.key_file} does not match the certificate file {tls.cert_file}, "
                f"or is encrypted: {error}"
            ) from None
    return credentials


def _read_pem(what: str, path: StrPath | None) -> bytes | None:
    if path is None:
        return None
    try:
        pem = Path(path).read_bytes()
    except OSError as error:
        raise invalid(f"cannot read the {what} {path}: {error.strerror}") from None
    if b"-----BEGIN " not in pem:
        raise invalid(f"the {what} {path} is not PEM")
    return pem


def named_mistake(failure: Error) -> Error | None:
    """The mistake that a failure to connect names, if any."""
    for pattern, meaning in _MISTAKES.items():
        if re.search(pattern, failure.message, re.IGNORECASE):
            return _mistake(meaning, failure)
    return None


def probe_for_mistake(failure: Error, uses_tls: bool) -> Error | None:
    """Tells why a server hung up without a word, by a handshake that carries no data. Blocks."""
    if not (peer := _HUNG_UP.search(failure.message)):
        return None
    address = urllib.parse.unquote(peer[1]).strip("[]"), int(peer[2])
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    try:
        with (
            socket.create_connection(address, _PROBE_SECONDS) as plain,
            context.wrap_socket(plain) as secure,
        ):
            if not uses_tls:
                return _mistake("the server expects TLS; give the client `tls`", failure)
            if _is_greeted(secure):
                return None
    except OSError:
        return None
    return _mistake(_NEEDS_CERTIFICATE, failure)


def _is_greeted(connection: ssl.SSLSocket) -> bool:
    """An HTTP/2 server speaks first, to a client that it accepts."""
    try:
        return bool(connection.recv(1))
    except (ssl.SSLError, ConnectionError):
        return False


def _mistake(meaning: str, failure: Error) -> Error:
    message = f"the TLS handshake failed: {meaning} ({failure.message})"
    return refusal(grpc.StatusCode.UNAUTHENTICATED, "TLS_HANDSHAKE_FAILED", message)
