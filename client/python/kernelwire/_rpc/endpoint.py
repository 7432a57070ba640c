"""Where a server is, and how each side proves who it is."""

from __future__ import annotations

import ipaddress
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

import grpc

from kernelwire._concurrency import fork
from kernelwire._error import invalid
from kernelwire._rpc.tls import StrPath, Tls, make_credentials

Metadata: TypeAlias = Sequence[tuple[str, str]]

_SILENCE_MS = 14_000
_CHANNEL_OPTIONS: dict[str, int | str] = {
    # The server sets the limit on messages.
    "grpc.max_send_message_length": -1,
    "grpc.max_receive_message_length": -1,
    "grpc.use_local_subchannel_pool": 1,
    # gRPC's own pauses between attempts to connect grow to two minutes.
    "grpc.initial_reconnect_backoff_ms": 100,
    "grpc.max_reconnect_backoff_ms": 1000,
    # A server that is frozen or cut off is found out by pings, which a busy one still answers.
    # Servers accept one every 5 seconds.
    "grpc.keepalive_time_ms": 6000,
    "grpc.keepalive_timeout_ms": _SILENCE_MS,
    "grpc.http2.ping_timeout_ms": _SILENCE_MS,
    "grpc.http2.max_pings_without_data": 0,  # No limit.
    # Despite its name, this is how long an attempt to connect may take.
    "grpc.min_reconnect_backoff_ms": 10_000,
}


class Endpoint:
    """Reads the files that its arguments name. No error holds the token."""

    def __init__(
        self,
        target: str,
        *,
        tls: Tls | None,
        credentials: grpc.ChannelCredentials | None,
        token: str | None,
        token_file: StrPath | None,
        allow_plaintext_token: bool,
        metadata: Metadata,
    ) -> None:
        self._target = target
        self._options = dict(_CHANNEL_OPTIONS)
        self._credentials = credentials
        if tls is not None:
            if credentials is not None:
                raise invalid("give tls or credentials, not both")
            self._credentials = make_credentials(tls)
            if tls.server_name:
                self._options["grpc.ssl_target_name_override"] = tls.server_name
        is_loopback = _is_loopback(target)
        if is_loopback:  # An HTTP proxy from the environment would take it off this machine.
            self._options["grpc.enable_http_proxy"] = 0

        self.metadata = tuple(metadata)
        if token := _find_token(token, token_file):
            if self._credentials is None and not is_loopback and not allow_plaintext_token:
                remedy = "use TLS, or allow_plaintext_token"
                raise invalid(f"the token would travel to {target} unencrypted: {remedy}")
            self.metadata += (("authorization", f"Bearer {token}"),)

    @property
    def uses_tls(self) -> bool:
        return self._credentials is not None

    def open_channel(self, api: Any) -> Any:
        """`api` is the module grpc or grpc.aio. Each channel has a socket of its own."""
        options = list(self._options.items())
        if self._credentials is None:
            channel = api.insecure_channel(self._target, options)
        else:
            channel = api.secure_channel(self._target, self._credentials, options)
        fork.note_channel(channel)
        return channel


def _is_loopback(target: str) -> bool:
    """Goes by the spelling alone: what another name resolves to can change."""
    if target.startswith(("unix:", "unix-abstract:")):
        return True
    host = target.removeprefix("dns:///").rsplit(":", 1)[0]
    try:
        return host in ("localhost", "[::1]") or ipaddress.IPv4Address(host).is_loopback
    except ValueError:
        return False


def _read_token_file(path: StrPath) -> str:
    try:
        return Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise invalid(f"cannot read the token file {path}: {error.strerror}") from None
    except UnicodeError:
        raise invalid(f"the token file {path} is not UTF-8; save it as UTF-8") from None


def _find_token(token: str | None, token_file: StrPath | None) -> str | None:
    source = "the token"
    if token_file is not None:
        if token:
            raise invalid("give a token or a token file, not both")
        source = f"the token file {token_file}"
        token = _read_token_file(token_file)
    elif not token:
        source = "KERNELWIRE_TOKEN"
        if not (token := os.environ.get(source)):
            return None
    if not re.fullmatch(r"[!-~]+", token.strip()):
        hint = "" if token_file is None else ", saved as UTF-8"
        raise invalid(f"{source} must be one word of printable ASCII{hint}")
    return token.strip()
