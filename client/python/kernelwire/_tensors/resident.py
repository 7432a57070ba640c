"""Tensors that stay on the server."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from kernelwire import proto
from kernelwire._concurrency import order
from kernelwire._concurrency.task import Abandoned
from kernelwire._error import Error, invalid
from kernelwire._rpc.blocking import block, block_to_free
from kernelwire._rpc.session import Handle, Session
from kernelwire._tensors import dtypes, gather, layout, transfers
from kernelwire._tensors.dtypes import Array, DType, DTypeLike
from kernelwire._tensors.layout import Ints

if TYPE_CHECKING:
    from typing_extensions import Self


@dataclasses.dataclass(frozen=True, eq=False)
class Resident:
    """What the resident tensors of both clients have in common: all that needs no call."""

    id: str = dataclasses.field(repr=False)
    dtype: DType
    shape: Ints
    strides: Ints
    offset: int
    _session: Session = dataclasses.field(repr=False)
    _handle: Handle = dataclasses.field(repr=False)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def view(
        self, shape: Sequence[int], strides: Sequence[int] | None = None, offset: int = 0
    ) -> Self:
        """Any view of the storage, from `offset` past this view's start. The server checks it."""
        shape = tuple(map(operator.index, shape))
        strides = layout.contiguous_strides(shape) if strides is None else strides
        strides, offset = tuple(map(operator.index, strides)), operator.index(offset)
        if len(strides) != len(shape) or min((*shape, *strides, self.offset + offset)) < 0:
            raise invalid(f"no view has shape {shape}, strides {strides} and offset {offset}")
        return dataclasses.replace(
            self, shape=shape or (1,), strides=strides or (1,), offset=self.offset + offset
        )

    def __getitem__(self, index: Any) -> Self:
        """Takes integers, slices with positive steps, `...` and None."""
        shape, strides, offset = [], [], 0
        axes = zip(self.shape, self.strides, strict=True)
        for entry in layout.expand_index(index, self.ndim):
            size, stride = (1, 1) if entry is None else next(axes)
            kept = range(size) if entry is None else range(size)[entry]
            if isinstance(kept, range):
                shape.append(len(kept))
                strides.append(stride * kept.step)
                offset += stride * kept.start if kept else 0
            else:
                offset += stride * kept
        return self.view(shape, strides, offset)

    def transpose(self, *permutation: int | Sequence[int]) -> Self:
        axes = layout.spread(permutation)
        if sorted(axis + self.ndim * (axis < 0) for axis in axes) != list(range(self.ndim)):
            raise invalid(f"{list(axes)} is not a permutation of {self.ndim} dimensions")
        return self.view([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    @property
    def T(self) -> Self:  # noqa: N802
        """Swaps the last two dimensions."""
        return self.transpose(*range(self.ndim - 2), -1, -2) if self.ndim > 1 else self

    def reshape(self, *shape: int | Sequence[int]) -> Self:
        """One -1 is inferred. Fails where NumPy would copy."""
        sizes = layout.spread(shape)
        known = math.prod(size for size in sizes if size != -1)
        new_shape = tuple(self.size // max(known, 1) if size == -1 else size for size in sizes)
        if math.prod(new_shape) != self.size or min(new_shape, default=0) < 0:
            raise invalid(f"cannot reshape {list(self.shape)} to {list(sizes)}")
        strides = layout.reshaped_strides(self.shape, self.strides, new_shape)
        if strides is None:
            raise invalid(f"reshaping {self} to {list(sizes)} takes a copy; do it in a graph")
        return self.view(new_shape, strides)


class ResidentTensor(Resident):
    """A tensor on the server's device, or a view of one. Strides and offset count elements.

    Views share their tensor's storage. It is freed by `release` on any of them, when the last of
    them is garbage collected, or when the client closes or the program ends.
    """

    def numpy(self) -> Array:
        """Downloads the elements."""
        return block(download(self))

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        """Lets NumPy take a resident tensor, by downloading it."""
        if copy is False:
            raise ValueError("a resident tensor cannot be seen without a copy")
        return self.numpy().astype(self.dtype if dtype is None else dtype, copy=False)

    def write(self, values: Any) -> None:
        """Overwrites the elements, which must be contiguous and start and end on a byte."""
        block(write(self, values))

    def release(self) -> None:
        """Frees the storage. Releasing it again, or after its client closed, does nothing."""
        block_to_free(self._handle.release())

    def __enter__(self) -> ResidentTensor:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()


_R = TypeVar("_R", bound=Resident)


async def allocate(kind: type[_R], session: Session, shape: Sequence[int], dtype: DTypeLike) -> _R:
    dims, element = [operator.index(size) for size in shape] or [1], dtypes.as_dtype(dtype)

    async def make(lease_id: str, abandoned: Abandoned) -> _R:
        request = _request(lease_id, dims, element)
        reply = await session.transport.call_to_the_end("Allocate", lambda: request, abandoned)
        return _adopt(kind, session, lease_id, reply.tensor)

    return await session.with_room(lambda: session.lease.create(make), session.transport.timeout)


async def upload(kind: type[_R], session: Session, values: Any) -> _R:
    """A failed upload leaves no tensor behind."""
    array = await _as_array(values)
    data = dtypes.pack(array)

    async def make(lease_id: str, abandoned: Abandoned) -> _R:
        request = _request(lease_id, array.shape, array.dtype)
        reply = await transfers.upload_new(session, request, data, abandoned)
        return _adopt(kind, session, lease_id, reply.tensor)

    if transfers.stripe_count(session, data.size) == 1:
        return await session.with_room(
            lambda: session.lease.create(make), session.transport.timeout
        )
    tensor = await allocate(kind, session, array.shape, array.dtype)
    try:
        await _write_bytes(tensor, data)
    except BaseException as failure:
        tensor._handle.release_later()
        if isinstance(failure, Error):  # An interrupted caller does not wait for that.
            await session.lease.collect_garbage()
        raise
    return tensor


async def download(tensor: Resident) -> Array:
    skipped = tensor.offset % dtypes.group_size(tensor.dtype)
    count = skipped + layout.span(tensor.shape, tensor.strides)
    await order.wait([order.reading(tensor.id)], tensor._session.transport.timeout)
    try:
        if gather.is_sparse(tensor.dtype, tensor.shape, tensor.strides):
            view = tensor.dtype, tensor.shape, tensor.strides, tensor.offset
            return await gather.gather(tensor._session, tensor.id, *view)
        data = await transfers.download(
            tensor._session,
            tensor.id,
            dtypes.size_bytes(tensor.dtype, tensor.offset - skipped),
            dtypes.size_bytes(tensor.dtype, count),
        )
    except Error as error:
        await tensor._session.lease.raise_if_lost(error, [tensor._handle.lease_id])
        raise
    storage = dtypes.unpack(data, tensor.dtype, count)[skipped:]
    array = layout.from_storage(storage, tensor.shape, tensor.strides)
    return array if array.flags.c_contiguous else array.copy()


async def write(tensor: Resident, values: Any) -> None:
    array = await _as_array(values, tensor.dtype)
    if (array.dtype, array.shape) != (tensor.dtype, tensor.shape):
        raise invalid(f"cannot write {array.dtype} {list(array.shape)} to {tensor}")
    group = dtypes.group_size(tensor.dtype)
    contiguous = layout.is_contiguous(tensor.shape, tensor.strides)
    if not contiguous or tensor.offset % group or tensor.size % group:
        raise invalid(f"can only write to contiguous, whole bytes, not to {tensor}")
    await _write_bytes(tensor, dtypes.pack(array))


async def _as_array(values: Any, dtype: DType | None = None) -> Array:
    if isinstance(values, Resident):
        return await download(values)
    return dtypes.as_array(values, dtype)


async def _write_bytes(tensor: Resident, data: transfers.Bytes) -> None:
    offset_bytes = dtypes.size_bytes(tensor.dtype, tensor.offset)
    try:
        await transfers.upload_region(tensor._session, tensor.id, offset_bytes, data)
    except Error as error:
        await tensor._session.lease.raise_if_lost(error, [tensor._handle.lease_id])
        raise


def _request(lease_id: str, shape: Sequence[int], dtype: DType) -> proto.AllocateRequest:
    return proto.AllocateRequest(lease_id=lease_id, data_type=dtypes.TO_WIRE[dtype], dims=shape)


def _adopt(kind: type[_R], session: Session, lease_id: str, tensor: proto.ResidentTensor) -> _R:
    shape = tuple(tensor.dims)
    handle = Handle(session, lease_id, proto.ReleaseRequest(tensor_ids=[tensor.tensor_id]))
    dtype = dtypes.FROM_WIRE[tensor.data_type]
    strides = layout.contiguous_strides(shape)
    return kind(tensor.tensor_id, dtype, shape, strides, 0, session, handle)
