"""Downloads a view whose elements lie far apart, by having the server copy them together."""

from __future__ import annotations

import math

import numpy as np

from kernelwire import proto
from kernelwire._rpc.retry import Idempotence
from kernelwire._rpc.session import Session
from kernelwire._tensors import dtypes
from kernelwire._tensors.dtypes import Array, DType
from kernelwire._tensors.layout import Ints, span

# Downloading fewer bytes than this for nothing is quicker than having a graph planned.
_MIN_SKIPPED_BYTES = 1 << 20
_MAX_PART_BYTES = 4 << 20
# A graph's tensors may have one axis more, which `_gather_part` can need.
_MAX_PART_RANK = 7


def is_sparse(dtype: DType, shape: Ints, strides: Ints) -> bool:
    """Whether a plain download, from the first element to the last, would be mostly waste."""
    size = math.prod(shape)
    skipped = span(shape, strides) - size
    return skipped >= size and dtypes.size_bytes(dtype, skipped) >= _MIN_SKIPPED_BYTES


async def gather(
    session: Session, tensor_id: str, dtype: DType, shape: Ints, strides: Ints, offset: int
) -> Array:
    """The elements of a view that is not empty, in one call for each few megabytes of them."""
    result = np.empty(shape, dtype)
    part_bytes = await session.inline_bytes(min(result.nbytes, _MAX_PART_BYTES))

    async def fill(part: Array, start: int) -> None:
        axes = [axis for axis, size in enumerate(part.shape) if size > 1]
        if part.nbytes <= part_bytes and len(axes) <= _MAX_PART_RANK:
            layout = [(part.shape[axis], strides[axis]) for axis in axes] or [(1, 1)]
            elements = await _gather_part(session, tensor_id, dtype, layout, start)
            part[...] = elements.reshape(part.shape)
        else:
            first, second = np.array_split(part, 2, axes[0])
            await fill(first, start)
            await fill(second, start + first.shape[axes[0]] * strides[axes[0]])

    await fill(result, offset)
    return result


async def _gather_part(
    session: Session, tensor_id: str, dtype: DType, layout: list[tuple[int, int]], offset: int
) -> Array:
    """`layout` has each axis's size and stride. The result is flat."""
    size = math.prod(size for size, _ in layout)
    # A view must start on a byte, so one that does not is the last row of a view that does.
    skipped = offset % dtypes.group_size(dtype)
    dims, strides = zip(*([(2, skipped)] if skipped else []), *layout, strict=True)
    count = math.prod(dims)
    graph = proto.Graph(
        io_data_type=dtypes.TO_WIRE[dtype],
        compute_data_type=proto.DATA_TYPE_FLOAT32,
        tensors=[{"uid": 0, "dims": dims, "strides": strides, "alignment": 1}, {"uid": 1}],
        nodes=[{"reshape": {"input": 0, "output": 1, "dims": [count]}}],
    )
    view = proto.TensorView(
        tensor_id=tensor_id, dims=dims, strides=strides, offset=offset - skipped
    )
    request = proto.ExecuteRequest(graph=graph, bindings=[{"uid": 0, "resident": view}])
    reply = await session.transport.call("Execute", request, Idempotence.READ_ONLY)
    data = np.frombuffer(reply.outputs[0].data.raw, np.uint8)
    return dtypes.unpack(data, dtype, count)[-size:]
