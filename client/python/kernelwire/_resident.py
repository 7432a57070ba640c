"""Tensors that stay on the server."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any

from kernelwire import _dtypes, _layout, proto
from kernelwire._dtypes import Array, DType
from kernelwire._error import invalid
from kernelwire._layout import Ints
from kernelwire._session import Handle, Session


@dataclasses.dataclass(frozen=True, eq=False)
class ResidentTensor:
    """A tensor on the server's device, or a view of one. Strides and offset count elements.

    Views share their tensor's storage. It is freed by `release` on any of them, soon after the last
    of them is garbage collected, or when the client closes.
    """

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

    def numpy(self) -> Array:
        """Downloads the elements."""
        skipped = self.offset % _dtypes.group_size(self.dtype)
        count = skipped + _layout.span(self.shape, self.strides)
        data = self._session.download(
            self.id,
            _dtypes.size_bytes(self.dtype, self.offset - skipped),
            _dtypes.size_bytes(self.dtype, count),
        )
        storage = _dtypes.unpack(data, self.dtype, count)[skipped:]
        array = _layout.from_storage(storage, self.shape, self.strides)
        return array if array.flags.c_contiguous else array.copy()

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        """Lets NumPy, `upload` and `write` take a resident tensor, by downloading it."""
        if copy is False:
            raise ValueError("a resident tensor cannot be seen without a copy")
        return self.numpy().astype(self.dtype if dtype is None else dtype, copy=False)

    def write(self, values: Any) -> None:
        """Overwrites the elements, which must be contiguous and start and end on a byte."""
        array = _dtypes.as_array(values, self.dtype)
        if (array.dtype, array.shape) != (self.dtype, self.shape):
            raise invalid(f"cannot write {array.dtype} {list(array.shape)} to {self}")
        group = _dtypes.group_size(self.dtype)
        packed = _layout.same_layout(self.shape, self.strides, _layout.packed_strides(self.shape))
        if not packed or self.offset % group or self.size % group:
            raise invalid(f"can only write to contiguous, whole bytes, not to {self}")
        offset_bytes = _dtypes.size_bytes(self.dtype, self.offset)
        region = proto.UploadRequest.Region(tensor_id=self.id, offset_bytes=offset_bytes)
        self._session.upload(_dtypes.pack(array), region=region)

    def release(self) -> None:
        """Frees the storage. Releasing it again, or after its client closed, does nothing."""
        self._handle.release()

    def __enter__(self) -> ResidentTensor:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def view(
        self, shape: Sequence[int], strides: Sequence[int] | None = None, offset: int = 0
    ) -> ResidentTensor:
        """Any view of the storage, from `offset` past this view's start. The server checks it."""
        shape = tuple(map(operator.index, shape))
        strides = _layout.packed_strides(shape) if strides is None else tuple(map(int, strides))
        if len(strides) != len(shape) or min((*shape, *strides, self.offset + offset)) < 0:
            raise invalid(f"no view has shape {shape}, strides {strides} and offset {offset}")
        return dataclasses.replace(
            self, shape=shape or (1,), strides=strides or (1,), offset=self.offset + offset
        )

    def __getitem__(self, index: Any) -> ResidentTensor:
        """Takes integers, slices with positive steps, `...` and None."""
        shape, strides, offset = [], [], 0
        axes = zip(self.shape, self.strides, strict=True)
        for entry in _layout.expand_index(index, self.ndim):
            size, stride = (1, 1) if entry is None else next(axes)
            kept = range(size) if entry is None else range(size)[entry]
            if isinstance(kept, range):
                shape.append(len(kept))
                strides.append(stride * kept.step)
                offset += stride * kept.start if kept else 0
            else:
                offset += stride * kept
        return self.view(shape, strides, offset)

    def transpose(self, *permutation: int | Sequence[int]) -> ResidentTensor:
        axes = _layout.spread(permutation)
        if sorted(axis + self.ndim * (axis < 0) for axis in axes) != list(range(self.ndim)):
            raise invalid(f"{list(axes)} is not a permutation of {self.ndim} dimensions")
        return self.view([self.shape[axis] for axis in axes], [self.strides[axis] for axis in axes])

    @property
    def T(self) -> ResidentTensor:  # noqa: N802
        """Swaps the last two dimensions."""
        return self.transpose(*range(self.ndim - 2), -1, -2) if self.ndim > 1 else self

    def reshape(self, *shape: int | Sequence[int]) -> ResidentTensor:
        """One -1 is inferred. Fails where NumPy would copy."""
        sizes = _layout.spread(shape)
        known = math.prod(size for size in sizes if size != -1)
        new_shape = tuple(self.size // max(known, 1) if size == -1 else size for size in sizes)
        if math.prod(new_shape) != self.size or min(new_shape, default=0) < 0:
            raise invalid(f"cannot reshape {list(self.shape)} to {list(sizes)}")
        strides = _layout.reshaped_strides(self.shape, self.strides, new_shape)
        if strides is None:
            raise invalid(f"reshaping {self} to {list(sizes)} takes a copy; do it in a graph")
        return self.view(new_shape, strides)


def allocate(session: Session, shape: Sequence[int], dtype: DType) -> ResidentTensor:
    reply = session.lease.create(lambda lease: session.rpc.Allocate(_request(lease, shape, dtype)))
    return _adopt(session, reply.tensor)


def upload(session: Session, array: Array) -> ResidentTensor:
    data = _dtypes.pack(array)
    tensor = session.lease.create(
        lambda lease: session.upload(data, create=_request(lease, array.shape, array.dtype))
    )
    return _adopt(session, tensor)


def _request(lease_id: str, shape: Sequence[int], dtype: DType) -> proto.AllocateRequest:
    return proto.AllocateRequest(lease_id=lease_id, data_type=_dtypes.TO_WIRE[dtype], dims=shape)


def _adopt(session: Session, tensor: proto.ResidentTensor) -> ResidentTensor:
    shape = tuple(tensor.dims)
    handle = Handle(session, proto.ReleaseRequest(tensor_ids=[tensor.tensor_id]))
    dtype = _dtypes.FROM_WIRE[tensor.data_type]
    return ResidentTensor(
        tensor.tensor_id, dtype, shape, _layout.packed_strides(shape), 0, session, handle
    )
