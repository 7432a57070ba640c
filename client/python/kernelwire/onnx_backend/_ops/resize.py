"""Resize, one axis at a time: each result is a weighted sum of a few gathered neighbours."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from kernelwire._tensors import dtypes
from kernelwire._tensors.dim import Size
from kernelwire._tensors.dtypes import FLOAT64, INT64
from kernelwire.builder.views import replace_axis
from kernelwire.onnx_backend import _sizes
from kernelwire.onnx_backend._arithmetic import apply, cast, working_type
from kernelwire.onnx_backend._ops.reductions import along
from kernelwire.onnx_backend._refusal import RefusalError, require
from kernelwire.onnx_backend._table import Node, converts
from kernelwire.onnx_backend._value import Value

# How far from its centre each filter reaches.
_RADII = {b"nearest": 0, b"linear": 1, b"cubic": 2}
# The rounding of each nearest_mode, and what is added before it.
_ROUNDINGS = {
    b"round_prefer_floor": ("ceil", -0.5),
    b"round_prefer_ceil": ("floor", 0.5),
    b"floor": ("floor", 0),
    b"ceil": ("ceil", 0),
}
_CROP = b"tf_crop_and_resize"


class _Stretch(NamedTuple):
    """What becomes of one axis."""

    axis: int
    old: Size
    new: Size
    scale: Fraction | None  # Unset, it is new / old.


@converts("Resize", since=11)
def resize(
    _: Node,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: bytes = b"half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: bytes = b"stretch",
    mode: bytes = b"nearest",
    nearest_mode: bytes = b"round_prefer_floor",
) -> Value:
    require(mode in _RADII, f"mode {mode!r} is unknown")
    require(nearest_mode in _ROUNDINGS, f"nearest_mode {nearest_mode!r} is unknown")
    require(mode == b"nearest" or dtypes.is_wide_float(x.dtype), f"it cannot blend {x.dtype}")
    chosen = _sizes.axes_in(range(x.rank) if axes is None else axes, x.rank)
    crops = coordinate_transformation_mode == _CROP
    region = roi.elements("roi") if crops and roi else [0] * len(chosen) + [1] * len(chosen)
    require(len(region) == 2 * len(chosen), f"roi does not suit {len(chosen)} axes")

    y, insides = x, []
    for index, each in enumerate(_stretches(x, chosen, scales, sizes, keep_aspect_ratio_policy)):
        ends = region[index :: len(chosen)]
        if each.new == each.old and each.scale in (None, 1) and ends == [0, 1]:
            continue
        places = _places(x, each, coordinate_transformation_mode, ends)
        if mode == b"nearest":
            rounding, shift = _ROUNDINGS[nearest_mode]
            y = y.take(_clamped(apply(rounding, apply("add", places, shift)), each.old), each.axis)
        else:
            narrowing = min(float(_fixed_scale(each)), 1.0) if antialias else 1.0
            taps, distances = _neighbours(places, _RADII[mode], narrowing)
            weights = _filter(mode, distances, cubic_coeff_a)
            if exclude_outside:
                weights = apply("select", _is_inside(taps, each.old), weights, 0)
            y = _blend(y, each, taps, weights)
        if crops:
            column = replace_axis((1,) * x.rank, each.axis, each.new)
            insides.append(_is_inside(places, each.old).reshape(column))
    for is_inside in insides:
        y = apply("select", is_inside, y, extrapolation_value)
    return cast(y, x.dtype)


def _stretches(
    x: Value, axes: Sequence[int], scales: Value | None, sizes: Value | None, policy: bytes
) -> list[_Stretch]:
    factors = scales.elements("scales") if scales else []
    wanted = sizes.elements("sizes") if sizes else []
    counts = sorted([len(factors), len(wanted)])
    require(counts == [0, len(axes)], f"it needs either {len(axes)} scales or as many sizes")
    require(all(0 < factor < math.inf for factor in factors), f"its scales are {factors}")
    for size in wanted:
        x.target.assume_at_least(size, 1)
    olds = [x.shape[axis] for axis in axes]
    if factors:
        ratios = list(map(Fraction, factors))
        floor = x.target.quotients.floor
        news = [floor(n * r.numerator, r.denominator) for n, r in zip(olds, ratios, strict=True)]
        return list(map(_Stretch, axes, olds, news, ratios))
    stretches = list(map(_Stretch, axes, olds, wanted, [None] * len(axes)))
    if policy == b"stretch":
        return stretches
    require(policy in (b"not_larger", b"not_smaller"), f"the policy {policy!r} is unknown")
    ratio = (min if policy == b"not_larger" else max)(map(_fixed_scale, stretches))
    news = [math.floor(ratio * _sizes.static(old, "a size") + Fraction(1, 2)) for old in olds]
    return list(map(_Stretch, axes, olds, news, [ratio] * len(axes)))


def _fixed_scale(stretch: _Stretch) -> Fraction:
    what = "with antialias or a kept aspect ratio, a size"
    return stretch.scale or Fraction(*(_sizes.static(n, what) for n in (stretch.new, stretch.old)))


def _places(x: Value, stretch: _Stretch, transformation: bytes, roi: Sequence[float]) -> Value:
    """Where each result lies in the input."""
    index = _Real(cast(Value.iota(x.target, stretch.new), FLOAT64))
    old, new = (_Real(x.constant(size, FLOAT64)) for size in (stretch.old, stretch.new))
    # The new length before it was rounded. Dividing by it last keeps whole places exact.
    exact = (
        new if stretch.scale is None else old * stretch.scale.numerator / stretch.scale.denominator
    )
    centred = (index + 0.5) * old / exact - 0.5
    match transformation:
        case b"half_pixel":
            return centred.value
        case b"half_pixel_symmetric":
            return (centred + (exact - new) / exact * old / 2).value
        case b"asymmetric":
            return (index * old / exact).value
        case b"pytorch_half_pixel":
            several, single = centred, 0.0
        case b"align_corners":
            several, single = index * (old - 1) / (exact - 1), 0.0
        case b"pytorch_align_corners":
            several, single = index * (old - 1) / (new - 1), 0.0
        case b"tf_crop_and_resize":
            start, end = roi
            several = index * (old - 1) * (end - start) / (exact - 1) + (old - 1) * start
            single = (start + end) / 2
        case _:
            raise RefusalError(f"coordinate_transformation_mode {transformation!r} is unknown")
    return apply("select", apply("gt", new.value, 1), several.value, ((old - 1) * single).value)


def _neighbours(places: Value, radius: int, narrowing: float) -> tuple[Value, _Real]:
    """The taps around each place, as [places, taps], and their distances within the filter."""
    reach = math.ceil(radius / narrowing)
    column = places.reshape([*places.shape, 1])
    taps = apply("add", apply("floor", column), places.constant(range(1 - reach, reach + 1)))
    return taps, _Real(apply("abs", apply("sub", taps, column))) * narrowing


def _filter(mode: bytes, d: _Real, a: float) -> Value:
    if mode == b"linear":
        return apply("max", (d * -1 + 1).value, 0)
    near = (d * (a + 2) - (a + 3)) * d * d + 1
    far = (((d - 5) * d + 8) * d - 4) * a
    outer = apply("select", apply("lt", d.value, 2), far.value, 0)
    return apply("select", apply("le", d.value, 1), near.value, outer)


def _blend(x: Value, stretch: _Stretch, taps: Value, weights: Value) -> Value:
    axis, wide = stretch.axis, working_type(x.dtype)
    weights = apply("div", weights, along("sum", weights, [1]), dtype=wide)
    weights = weights.reshape(replace_axis((1,) * x.rank, axis, *taps.shape))
    terms = apply("mul", x.take(_clamped(taps, stretch.old), axis), weights, dtype=wide)
    return along("sum", terms, [axis + 1]).reshape(replace_axis(x.shape, axis, stretch.new))


def _clamped(places: Value, size: Size) -> Value:
    return apply("min", apply("max", cast(places, INT64), 0), size - 1)


def _is_inside(places: Value, size: Size) -> Value:
    return apply("and", apply("ge", places, 0), apply("le", places, size - 1))


class _Real:
    """Lets a formula on float64 values be written with operators."""

    def __init__(self, value: Value) -> None:
        self.value = value

    def _apply(self, mode: str, other: Any) -> _Real:
        return _Real(apply(mode, self.value, other.value if isinstance(other, _Real) else other))

    def __add__(self, other: _Real | float) -> _Real:
        return self._apply("add", other)

    def __sub__(self, other: _Real | float) -> _Real:
        return self._apply("sub", other)

    def __mul__(self, other: _Real | float) -> _Real:
        return self._apply("mul", other)

    def __truediv__(self, other: _Real | float) -> _Real:
        return self._apply("div", other)
