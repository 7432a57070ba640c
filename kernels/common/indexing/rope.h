#pragma once

#include <cstdint>

#include "kernels/common/broadcast_ref.h"
#include "kernels/common/data_fault.h"
#include "kernels/common/fragment.h"
#include "kernels/common/indexing/extent.h"

namespace kernelwire {

// Within a head, an item rotates a fragment of pairs or copies a fragment of the elements after
// them. The pairs of a token whose position is bad are written as if both tables held zeros.
template <typename Real>
struct Rope {
  int64_t items() const { return batch * seq.size() * heads.size() * items_per_head.size(); }

  static Extent ItemsPerHead(int64_t head_dim, int64_t pairs) {
    return Extent(CeilDiv(pairs, kFragmentSize) + CeilDiv(head_dim - 2 * pairs, kFragmentSize));
  }

  KW_HOST_DEVICE bool writes_float32() const { return y.type == DataType::kFloat32; }

  KW_HOST_DEVICE void operator()(int64_t item) const {
    const int64_t fragment = items_per_head.Take(item);
    const int64_t head = heads.Take(item);
    const int64_t token = seq.Take(item);
    const auto span_of = [&, sequence = item](const BroadcastRef<4>& tensor, int64_t begin,
                                              int64_t end) {
      return tensor.SpanAt({sequence, token, head, begin}, end);
    };
    if (fragment >= RotatedFragments()) {
      const int64_t begin = 2 * pairs + (fragment - RotatedFragments()) * kFragmentSize;
      return span_of(y, begin, head_dim)
          .StoreFragment(0, span_of(x, begin, head_dim).template LoadFragment<Real>(0));
    }

    // Either way, the pairs' elements are two fragments.
    const int64_t pair = fragment * kFragmentSize;
    const int64_t low_begin = interleaved ? 2 * pair : pair;
    const int64_t low_end = interleaved ? 2 * pairs : pairs;
    const int64_t high_begin = low_begin + (interleaved ? kFragmentSize : pairs);
    const FragmentLoad<Real> low_load(span_of(x, low_begin, low_end));
    const FragmentLoad<Real> high_load(span_of(x, high_begin, 2 * pairs));

    BroadcastRef<3>::Coordinates angle = {item, token, pair};
    int64_t angle_end = pairs;
    if (positions.present()) {
      const int64_t position = positions.Index({item, token});
      const bool is_good = faults.Check(IndexKind::kPosition, position, 0, table_rows - 1);
      angle = {0, is_good ? position : 0, pair};
      if (!is_good) angle_end = 0;
    }
    const FragmentLoad<Real> cos_load(cos.SpanAt(angle, angle_end));
    const FragmentLoad<Real> sin_load(sin.SpanAt(angle, angle_end));

    Fragment<Real> low = low_load.Get();
    Fragment<Real> high = high_load.Get();
    Rotate(cos_load.Get(), sin_load.Get(), low, high);
    span_of(y, low_begin, low_end).StoreFragment(0, low);
    span_of(y, high_begin, 2 * pairs).StoreFragment(0, high);
  }

  KW_HOST_DEVICE void Rotate(const Fragment<Real>& cosines, const Fragment<Real>& sines,
                             Fragment<Real>& low, Fragment<Real>& high) const {
    const auto rotate = [&](int pair, Real& a, Real& b) {
      const Real rotated_a = a * cosines[pair] - b * sines[pair];
      b = b * cosines[pair] + a * sines[pair];
      a = rotated_a;
    };
    if (!interleaved) return ForEachIndex([&](int i) { rotate(i, low[i], high[i]); });
    ForEachIndex<kFragmentSize / 2>([&](int i) {
      rotate(i, low[2 * i], low[2 * i + 1]);
      rotate(i + kFragmentSize / 2, high[2 * i], high[2 * i + 1]);
    });
  }

  KW_HOST_DEVICE int64_t RotatedFragments() const { return CeilDiv(pairs, kFragmentSize); }

  BroadcastRef<4> x;  // [batch, seq, heads, head_dim].
  BroadcastRef<4> y;
  BroadcastRef<3> cos;  // [batch, seq, pairs], or with positions [1, table_rows, pairs].
  BroadcastRef<3> sin;
  BroadcastRef<2> positions;  // Optional. [batch, seq].
  int64_t batch = 0;
  Extent seq;
  Extent heads;
  Extent items_per_head;
  int64_t head_dim = 0;
  int64_t pairs = 0;
  int64_t table_rows = 0;
  bool interleaved = false;
  FaultSink faults;
};

}  // namespace kernelwire
