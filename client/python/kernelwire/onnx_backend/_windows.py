"""The sliding windows of convolution and pooling.

A *tap* is one position within the kernel. What it sees in all windows is a strided slice of the
padded input.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernelwire._tensors.dim import Size
from kernelwire.builder.views import replace_axis
from kernelwire.onnx_backend import _sizes
from kernelwire.onnx_backend._refusal import require
from kernelwire.onnx_backend._value import Value, concatenate

# Windows that are laid side by side take at most this many times the room of the op's input or
# output. A 3 x 3 kernel just fits; a larger one goes in several parts.
MAX_EXPANSION = 9


class Axis(NamedTuple):
    size: Size
    taps: int
    stride: int
    dilation: int
    before: int  # The padding at each end.
    after: int
    windows: Size


class Windows:
    """Takes the attributes that Conv and the pools share, for an `x` of [N, C, *spatial]."""

    def __init__(
        self,
        x: Value,
        kernel: Sequence[int],
        strides: Sequence[int] | None,
        dilations: Sequence[int] | None,
        pads: Sequence[int] | None,
        auto_pad: bytes,
        ceil_mode: int = 0,
    ) -> None:
        rank = x.rank - 2
        require(1 <= rank <= 3, f"its input has rank {x.rank}; expected 3 to 5")
        require(auto_pad == b"NOTSET" or not any(pads or ()), "it has both pads and auto_pad")
        strides, dilations = strides or [1] * rank, dilations or [1] * rank
        pads = pads or [0] * (2 * rank)
        fit = len(kernel) == len(strides) == len(dilations) == rank and len(pads) == 2 * rank
        require(fit, f"its kernel, strides, dilations or pads do not suit {rank} spatial axes")
        require(min(*kernel, *strides, *dilations) > 0, "a kernel, stride or dilation is below 1")
        require(min(pads) >= 0, f"its pads are {list(pads)}")
        self._rounds_up = bool(ceil_mode) and auto_pad == b"NOTSET"
        self.taps = math.prod(kernel)
        self.axes: list[Axis] = []
        for index, size in enumerate(x.shape[2:]):
            taps, stride, dilation = kernel[index], strides[index], dilations[index]
            span = dilation * (taps - 1) + 1
            before, after = pads[index::rank]
            if auto_pad not in (b"NOTSET", b"VALID"):
                before, after = _same_padding(auto_pad, size, span, stride)
            # How far past the input's end a window may start. It never starts in the padding only
            # because the count was rounded up.
            reach = min(after - span + stride - 1, -1) if self._rounds_up else after - span
            count = x.target.quotients.floor(before + size + reach, stride) + 1
            x.target.assume_at_least(count, 1)
            self.axes.append(Axis(size, taps, stride, dilation, before, after, count))
        self.counts = [axis.windows for axis in self.axes]

    def parts(self, x: Value, fill: float, widening: int = 1) -> Iterator[tuple[range, Value]]:
        """Some taps at a time, and what they see as [N, *windows, taps, C].

        `fill` pads x. The op's output has `widening` times x's channels.
        """
        x = channels_last(x)
        for index, axis in enumerate(self.axes, 1):
            overhang = axis.stride - 1 if self._rounds_up else 0
            before, after = (
                x.constant(fill).broadcast(replace_axis(x.shape, index, width))
                for width in (axis.before, axis.after + overhang)
            )
            x = concatenate([before, x, after], index)
        if all(axis.taps == axis.stride and axis.dilation == 1 for axis in self.axes):
            yield range(self.taps), self._tiles(x)
            return
        most = MAX_EXPANSION * max(math.prod(axis.stride for axis in self.axes), widening)
        places = list(itertools.product(*(range(axis.taps) for axis in self.axes)))
        for first in range(0, self.taps, most):
            taps = range(first, min(first + most, self.taps))
            yield taps, concatenate([self._seen(x, places[tap]) for tap in taps], x.rank - 1)

    def _seen(self, x: Value, place: Sequence[int]) -> Value:
        for index, (axis, tap) in enumerate(zip(self.axes, place, strict=True), 1):
            begin = tap * axis.dilation
            x = x.slice(index, begin, begin + (axis.windows - 1) * axis.stride + 1, axis.stride)
        return x.reshape([*x.shape[:-1], 1, x.shape[-1]])

    def _tiles(self, x: Value) -> Value:
        """Windows that just touch, as in a patch embedding, are the input in another order."""
        for index, axis in enumerate(self.axes, 1):
            x = x.slice(index, 0, axis.windows * axis.taps)
        batch, *_, channels = x.shape
        x = x.reshape([batch, *(n for a in self.axes for n in (a.windows, a.taps)), channels])
        last = x.rank - 1
        x = x.transpose(0, *range(1, last, 2), *range(2, last, 2), last)
        return x.reshape([batch, *self.counts, self.taps, channels])


def channels_last(x: Value) -> Value:
    return x.transpose(0, *range(2, x.rank), 1)


def channels_first(x: Value) -> Value:
    return x.transpose(0, x.rank - 1, *range(1, x.rank - 1))


def _same_padding(auto_pad: bytes, size: Size, span: int, stride: int) -> tuple[int, int]:
    require(auto_pad in (b"SAME_UPPER", b"SAME_LOWER"), f"auto_pad={auto_pad!r} is unknown")
    rest = 0 if stride == 1 else (_sizes.static(size, "with auto_pad, a strided size") - 1) % stride
    total = max(span - 1 - rest, 0)
    before = total // 2 if auto_pad == b"SAME_UPPER" else total - total // 2
    return before, total - before
