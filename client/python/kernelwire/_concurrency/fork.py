"""Keeps a forked child away from gRPC, whose sockets and pollers it shares with its parent."""

from __future__ import annotations

import ctypes
import os
import weakref
from typing import Any

import grpc

from kernelwire._error import refusal

_REFUSAL = (
    "this process was forked after its parent had called a server, and gRPC does not survive that; "
    'start it with "spawn" or "forkserver" (multiprocessing_context="spawn" for a DataLoader), or '
    "fork before the parent's first call"
)

_channels: weakref.WeakSet[Any] = weakref.WeakSet()
_has_used_grpc = False  # gRPC's threads outlive its last channel.
has_inherited_grpc = False


def note_channel(channel: Any) -> None:
    global _has_used_grpc  # noqa: PLW0603
    _has_used_grpc = True
    _channels.add(channel)


def refuse_if_forked() -> None:
    if has_inherited_grpc:
        raise refusal(grpc.StatusCode.FAILED_PRECONDITION, "FORKED", _REFUSAL)


def _disown_grpc() -> None:
    global has_inherited_grpc  # noqa: PLW0603
    has_inherited_grpc = _has_used_grpc
    for channel in _channels:
        # Destroying it, even as the interpreter ends, would shut down the parent's socket.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(channel))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_grpc)
