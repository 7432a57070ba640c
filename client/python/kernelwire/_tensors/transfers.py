"""Moves tensors' bytes in chunks."""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from kernelwire import proto
from kernelwire._concurrency import order
from kernelwire._concurrency.signals import HeldSignals
from kernelwire._concurrency.task import Abandoned
from kernelwire._error import Error
from kernelwire._rpc.endpoint import Metadata
from kernelwire._rpc.retry import Idempotence
from kernelwire._rpc.session import Session
from kernelwire._rpc.transport import raise_if_set

Bytes: TypeAlias = NDArray[np.uint8]

_CHUNK_BYTES = 1 << 20
# A shorter stripe would not repay its threads and its RPC.
_MIN_STRIPE_BYTES = 8 * _CHUNK_BYTES
_LENGTH_DELIMITED = 2
_CHUNK_TAG = proto.UploadRequest.DESCRIPTOR.fields_by_name["chunk"].number << 3 | _LENGTH_DELIMITED


def stripe_count(session: Session, size_bytes: int) -> int:
    """How many connections an upload of this size is worth."""
    return max(1, min(size_bytes // _MIN_STRIPE_BYTES, session.upload_connections))


async def upload_new(
    session: Session, tensor: proto.AllocateRequest, data: Bytes, abandoned: Abandoned
) -> proto.UploadResponse:
    """Makes a tensor, over one connection."""
    return await _upload(session, proto.UploadRequest(create=tensor), data, abandoned)


async def upload_region(session: Session, tensor_id: str, offset_bytes: int, data: Bytes) -> None:
    """Overwrites a part of a tensor, over `stripe_count` connections.

    If the caller leaves early, no more chunks are sent. Those that are on their way still land, and
    the thread's next use of the tensor waits for that.
    """
    transport, accesses, abandoned = session.transport, [order.writing(tensor_id)], Abandoned()
    await order.wait(accesses, transport.timeout)
    try:
        with HeldSignals():
            work = _upload_stripes(session, tensor_id, offset_bytes, data, abandoned)
            task = transport.spawn("kw-write", work)
            order.record(task.ended, accesses, task.ended)
        await task.result(transport.timeout)
    finally:
        abandoned.set()


async def _upload_stripes(
    session: Session, tensor_id: str, offset_bytes: int, data: Bytes, abandoned: Abandoned
) -> None:
    async def upload(connection: int, start: int, end: int) -> None:
        region = {"tensor_id": tensor_id, "offset_bytes": offset_bytes + start}
        target = proto.UploadRequest(region=region)
        await _upload(session, target, data[start:end], abandoned, connection)

    count = stripe_count(session, data.size)
    if count == 1:
        await upload(0, 0, data.size)
        return

    failures: list[Exception] = []

    async def upload_stripe(connection: int, start: int, end: int) -> None:
        try:
            await upload(connection, start, end)
        except Exception as failure:  # noqa: BLE001 - it is raised below.
            failures.append(failure)
            abandoned.set()  # That stops the other stripes.

    chunks = -(-data.size // _CHUNK_BYTES)
    edges = [chunks * index // count * _CHUNK_BYTES for index in range(count + 1)]
    stripes = [
        session.transport.spawn("kw-upload", upload_stripe(connection, start, end))
        for connection, (start, end) in enumerate(itertools.pairwise(edges), 1)
    ]
    for stripe in stripes:
        await stripe.result()
    if failures:
        if isinstance(failures[0], Error):
            failures[0].run_began = True  # The other stripes may have been written.
        raise failures[0]


async def download(session: Session, tensor_id: str, offset_bytes: int, size_bytes: int) -> Bytes:
    transport, abandoned = session.transport, Abandoned()
    request = proto.DownloadRequest(
        tensor_id=tensor_id, offset_bytes=offset_bytes, size_bytes=size_bytes
    )
    data = np.empty(size_bytes, np.uint8)

    async def attempt(timeout: float | None, metadata: Metadata) -> Bytes:
        filled = 0

        async def take(reply: proto.DownloadResponse) -> None:
            nonlocal filled
            raise_if_set(abandoned)
            chunk = np.frombuffer(reply.chunk, np.uint8)
            data[filled : filled + chunk.size] = chunk
            filled += chunk.size

        raise_if_set(abandoned)
        rpc = transport.method("Download")(request, timeout=timeout, metadata=metadata)
        try:
            await transport.read_all(rpc, take)
        finally:
            rpc.cancel()
        return data[:filled]

    try:  # gRPC's iterator over the replies does not survive Ctrl-C.
        task = transport.spawn("kw-download", transport.run(attempt, Idempotence.READ_ONLY))
        return await task.result()
    finally:
        abandoned.set()


async def _upload(
    session: Session,
    target: proto.UploadRequest,
    data: Bytes,
    abandoned: Abandoned,
    connection: int = 0,
) -> proto.UploadResponse:
    step = await session.inline_bytes(min(data.size, _CHUNK_BYTES))

    def requests() -> Iterator[bytes]:
        # gRPC may still hold the last two. A buffer that it holds would be copied, not changed.
        buffers = itertools.cycle([io.BytesIO() for _ in range(3)])
        yield _with_chunk(next(buffers), target.SerializeToString(), data[:step])
        for start in range(step, data.size, max(step, 1)):
            if abandoned.is_set():
                return
            yield _with_chunk(next(buffers), b"", data[start : start + step])

    return await session.transport.call_to_the_end("Upload", requests, abandoned, connection)


def _with_chunk(buffer: io.BytesIO, request: bytes, chunk: Bytes) -> bytes:
    """Appends the field to a serialized UploadRequest.

    Protobuf would copy it four times while holding the GIL. This copies it once, without, into
    memory that the result shares with `buffer`.
    """
    header, size = bytearray([*request, _CHUNK_TAG]), chunk.size
    while size > 0x7F:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    header.append(size)
    buffer.seek(len(header) + chunk.size - 1)
    buffer.write(b"\0")
    buffer.truncate()
    with buffer.getbuffer() as view:
        view[: len(header)] = header
        np.asarray(view)[len(header) :] = chunk
    return buffer.getvalue()
