"""`kernelwire.serve`: a private server, and a client that owns it."""

from __future__ import annotations

import secrets
import weakref
from collections.abc import Mapping
from typing import Any

from kernelwire._client.client import Client
from kernelwire._error import invalid
from kernelwire._local.server import ACCESS_FLAGS, Flag, Server


class LocalClient(Client):
    """The client that `serve` returns. Other clients need `server.address` and `server.token`."""

    def __init__(self, server: Server, **options: Any) -> None:
        super().__init__(server.address, token=server.token, **options)
        self.server = server
        # Plans, models and resident tensors hold the session, and work without the client.
        finalizer = weakref.finalize(self._session, server.kill)
        finalizer.atexit = False  # type: ignore[misc]  # The server must see the leases close.

    def close(self) -> None:
        """Also stops the server."""
        try:
            super().close()
        finally:
            self.server.stop()

    def __enter__(self) -> LocalClient:
        return self


def serve(*, client_options: Mapping[str, Any] | None = None, **flags: Flag) -> LocalClient:
    """Starts a server that only the returned client can call.

    The server ends when the client is closed, when the client and all that it made are garbage, or
    when this process ends.

    Args:
        client_options: Keyword arguments of `Client`, such as `timeout`.
        flags: Flags of kernelwire-server, such as `device="cuda"` or `model_dir="models"`.
    """
    for name in ACCESS_FLAGS:
        if name in flags:
            raise invalid(
                f"serve() starts a private server, and so takes no {name}; "
                "run kernelwire-server yourself to share one"
            )
    server = Server(flags, token=secrets.token_hex(32))
    try:
        return LocalClient(server, **(client_options or {}))
    except BaseException:
        server.stop()
        raise
