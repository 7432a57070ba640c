"""The lease that a client's resident tensors and bound plans belong to."""

from __future__ import annotations

import contextlib
import queue
import threading
from collections import deque
from collections.abc import Callable
from typing import TypeVar

import grpc

from kernelwire import proto
from kernelwire._error import Error
from kernelwire._rpc import Stub

_T = TypeVar("_T")

_RENEWALS_PER_TTL = 3
_HOUSEKEEPING_TIMEOUT_SECONDS = 5.0


class Lease:
    """Opens on first use, and again if the server has lost it. A thread renews it. Thread-safe."""

    def __init__(self, rpc: Stub, ttl_seconds: float | None) -> None:
        self._rpc = rpc
        self._requested_ttl_ms = max(1, round(ttl_seconds * 1000)) if ttl_seconds else 0
        self._lock = threading.Lock()
        self._id = ""
        self._renewal_seconds = 0.0
        self._keeper: threading.Thread | None = None
        # Finalizers write to these two, which therefore take no lock that they could be holding.
        self._stop: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._garbage: deque[proto.ReleaseRequest] = deque()

    @property
    def id(self) -> str:
        with self._lock:
            if not self._id:
                reply = self._rpc.OpenLease(proto.OpenLeaseRequest(ttl_ms=self._requested_ttl_ms))
                self._id, self._rpc.route = reply.lease_id, reply.route
                self._renewal_seconds = reply.ttl_ms / 1000 / _RENEWALS_PER_TTL
            if self._keeper is None:
                self._keeper = threading.Thread(target=self._keep, name="kw-lease", daemon=True)
                self._keeper.start()
            return self._id

    def create(self, call: Callable[[str], _T]) -> _T:
        """Makes a call that takes the lease's id to create something under it."""
        self.collect_garbage()
        lease_id = self.id
        try:
            return call(lease_id)
        except Error as error:
            if error.code != grpc.StatusCode.NOT_FOUND or self._renew(lease_id):
                raise
        return call(self.id)

    def release_later(self, request: proto.ReleaseRequest) -> None:
        """Safe to call from a finalizer."""
        self._garbage.append(request)

    def collect_garbage(self) -> None:
        # Nobody is left to tell of a failure, and the lease's end frees whatever remains.
        with contextlib.suppress(Error, IndexError):
            while self._garbage:
                self._rpc.Release(self._garbage.popleft(), _HOUSEKEEPING_TIMEOUT_SECONDS)

    def close_later(self) -> None:
        """Safe to call from a finalizer."""
        self._stop.put(None)

    def close(self) -> None:
        self.close_later()
        if self._keeper is not None:
            self._keeper.join()

    def _renew(self, lease_id: str) -> bool:
        """False if the lease is gone. A server that cannot be reached may still hold it."""
        try:
            request = proto.RenewLeaseRequest(lease_id=lease_id)
            self._rpc.RenewLease(request, _HOUSEKEEPING_TIMEOUT_SECONDS)
        except Error as error:
            if error.code == grpc.StatusCode.NOT_FOUND:
                with self._lock:
                    if self._id == lease_id:
                        self._id = self._rpc.route = ""
                return False
        return True

    def _keep(self) -> None:
        while True:
            with contextlib.suppress(queue.Empty):
                self._stop.get(timeout=self._renewal_seconds)
                break
            if self._id:
                self._renew(self._id)
                self.collect_garbage()
        # If this fails, the lease expires.
        with contextlib.suppress(Error):
            request = proto.CloseLeaseRequest(lease_id=self._id)
            self._rpc.CloseLease(request, _HOUSEKEEPING_TIMEOUT_SECONDS)
