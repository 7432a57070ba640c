"""What a client shares with its plans and tensors: the connection, the lease, bulk transfers."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelwire import proto
from kernelwire._lease import Lease
from kernelwire._rpc import Stub

_CHUNK_BYTES = 1 << 20
# A payload this small is sent without first asking for the server's limit.
_SMALL_BYTES = 16 << 10


class Session:
    def __init__(self, rpc: Stub, lease_ttl_seconds: float | None) -> None:
        self.rpc = rpc
        self.lease = Lease(rpc, lease_ttl_seconds)
        self._max_message_bytes = 0
        weakref.finalize(self, self.lease.close_later)

    def close(self) -> None:
        self.lease.close()
        self.rpc.close()

    def fits_inline(self, payload_bytes: int) -> bool:
        return payload_bytes <= _SMALL_BYTES or payload_bytes <= self._max_payload_bytes()

    def upload(self, data: NDArray[np.uint8], **target: Any) -> proto.ResidentTensor:
        """Sends bytes to a `create` or `region` target."""
        small = data.size <= _SMALL_BYTES
        step = _SMALL_BYTES if small else min(_CHUNK_BYTES, self._max_payload_bytes())

        def requests() -> Iterator[proto.UploadRequest]:
            yield proto.UploadRequest(chunk=data[:step].tobytes(), **target)
            for start in range(step, data.size, step):
                yield proto.UploadRequest(chunk=data[start : start + step].tobytes())

        return self.rpc.Upload(requests()).tensor

    def download(self, tensor_id: str, offset_bytes: int, size_bytes: int) -> NDArray[np.uint8]:
        request = proto.DownloadRequest(
            tensor_id=tensor_id, offset_bytes=offset_bytes, size_bytes=size_bytes
        )
        data = np.empty(size_bytes, np.uint8)
        filled = 0
        for reply in self.rpc.Download(request):
            chunk = np.frombuffer(reply.chunk, np.uint8)
            data[filled : filled + chunk.size] = chunk
            filled += chunk.size
        return data[:filled]

    def _max_payload_bytes(self) -> int:
        if not self._max_message_bytes:
            info = self.rpc.GetServerInfo(proto.GetServerInfoRequest())
            self._max_message_bytes = info.limits["max_message_bytes"]
        # The other half is for the rest of the message, which may hold a graph.
        return self._max_message_bytes // 2


class Handle:
    """Owns something on the server, until `release` or garbage collection."""

    def __init__(self, session: Session, request: proto.ReleaseRequest) -> None:
        self._session = session
        self._request = request
        self._finalizer = weakref.finalize(self, session.lease.release_later, request)

    def release(self) -> None:
        if self._finalizer.alive and not self._session.rpc.closed:
            self._session.rpc.Release(self._request)
            self._finalizer.detach()
