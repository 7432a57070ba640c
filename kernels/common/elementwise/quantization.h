#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/common/broadcast_ref.h"
#include "kernels/common/fragment.h"
#include "kernels/common/sub_byte.h"

namespace kernelwire {

// Quantizes or dequantizes contiguous x, seen as [outer, axis, inner], to contiguous y. An item is
// a fragment.
template <typename Real>
struct Quantization {
  int64_t items() const { return CeilDiv(volume, kFragmentSize); }

  KW_HOST_DEVICE void operator()(int64_t item) const {
    const int64_t first = item * kFragmentSize;
    const int64_t count = volume - first;
    Fragment<Real> values =
        FragmentLoad<Real>({.data = x.data, .type = x.type, .offset = first, .length = count})
            .Get();

    int64_t outer = first;
    int64_t inner = TakeCoordinate(outer, inner_size);
    int64_t along = TakeCoordinate(outer, axis_size);
    int64_t block = along;
    int64_t in_block = TakeCoordinate(block, block_size);
    int64_t loaded = -1;
    Real factor = 1;
    Real zero = 0;
    ForEachIndex([&](int i) {
      if (i >= count) return;
      if (const int64_t offset = scale.Offset({outer, block, inner}); offset != loaded) {
        loaded = offset;
        factor = LoadAnyElement<Real>(scale.data, scale.type, offset);
        if (zero_point.present())
          zero = LoadAnyElement<Real>(zero_point.data, zero_point.type, offset);
      }
      values[i] = quantizes ? Quantize(values[i], factor, zero) : (values[i] - zero) * factor;

      if (++inner < inner_size) return;
      inner = 0;
      if (++along == axis_size) {
        ++outer;
        along = block = in_block = 0;
      } else if (++in_block == block_size) {
        ++block;
        in_block = 0;
      }
    });

    if (count <= kFragmentSize) ClearLastByte(y.data, y.type, volume);
    const StridedSpan out = {.data = y.data, .type = y.type, .offset = first, .length = count};
    out.StoreFragment(0, values, quantizes ? Overflow::kSaturate : Overflow::kAsCast);
  }

  // The store rounds to a float type; an integer is rounded before its zero point is added.
  KW_HOST_DEVICE Real Quantize(Real value, Real factor, Real zero) const {
    const Real quotient = IsFloat(y.type) ? value / factor : std::rint(value / factor);
    return zero == 0 ? quotient : quotient + zero;
  }

  bool quantizes = false;
  BroadcastRef<1> x;
  BroadcastRef<1> y;
  BroadcastRef<3> scale;       // [outer, blocks, inner].
  BroadcastRef<1> zero_point;  // Optional. Laid out as the scale is.
  int64_t volume = 0;
  int64_t axis_size = 1;
  int64_t inner_size = 1;
  int64_t block_size = 1;
};

}  // namespace kernelwire
