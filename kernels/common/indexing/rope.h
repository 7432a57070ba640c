#pragma once

#include <cstdint>

#include "kernels/common/broadcast_ref.h"
#include "kernels/common/data_fault.h"
#include "kernels/common/run.h"

namespace kernelwire {

// Within a head, an item rotates a run of pairs or copies a run of the elements after them. The
// pairs of a token whose position is bad are written as if both tables held zeros.
template <typename Real>
struct Rope {
  int64_t items() const { return batch * seq * heads * ItemsPerHead(); }

  KW_HOST_DEVICE void operator()(int64_t item) const {
    const int64_t run = TakeCoordinate(item, ItemsPerHead());
    const int64_t head = TakeCoordinate(item, heads);
    const int64_t token = TakeCoordinate(item, seq);
    const auto run_of = [&, sequence = item](const BroadcastRef<4>& tensor, int64_t begin,
                                             int64_t end) {
      return tensor.RunAt({sequence, token, head, begin}, end);
    };
    if (run >= RotatedRuns()) {
      const int64_t begin = 2 * pairs + (run - RotatedRuns()) * kRunElements;
      return StoreRun(run_of(y, begin, head_dim), RunLoad<Real>(run_of(x, begin, head_dim)).Get());
    }

    // Either way, the pairs' elements are two runs.
    const int64_t pair = run * kRunElements;
    const int64_t low_begin = interleaved ? 2 * pair : pair;
    const int64_t low_end = interleaved ? 2 * pairs : pairs;
    const int64_t high_begin = low_begin + (interleaved ? kRunElements : pairs);
    const RunLoad<Real> low_load(run_of(x, low_begin, low_end));
    const RunLoad<Real> high_load(run_of(x, high_begin, 2 * pairs));

    BroadcastRef<3>::Coordinates angle = {item, token, pair};
    int64_t angle_end = pairs;
    if (positions.present()) {
      const int64_t position = positions.Index({item, token});
      const bool is_good = faults.Check(IndexKind::kPosition, position, 0, table_rows - 1);
      angle = {0, is_good ? position : 0, pair};
      if (!is_good) angle_end = 0;
    }
    const RunLoad<Real> cos_load(cos.RunAt(angle, angle_end));
    const RunLoad<Real> sin_load(sin.RunAt(angle, angle_end));

    Run<Real> low = low_load.Get();
    Run<Real> high = high_load.Get();
    Rotate(cos_load.Get(), sin_load.Get(), low, high);
    StoreRun(run_of(y, low_begin, low_end), low);
    StoreRun(run_of(y, high_begin, 2 * pairs), high);
  }

  KW_HOST_DEVICE void Rotate(const Run<Real>& cosines, const Run<Real>& sines, Run<Real>& low,
                             Run<Real>& high) const {
    const auto rotate = [&](int pair, Real& a, Real& b) {
      const Real rotated_a = a * cosines[pair] - b * sines[pair];
      b = b * cosines[pair] + a * sines[pair];
      a = rotated_a;
    };
    if (!interleaved) return ForRun([&](int i) { rotate(i, low[i], high[i]); });
    ForRun<kRunElements / 2>([&](int i) {
      rotate(i, low[2 * i], low[2 * i + 1]);
      rotate(i + kRunElements / 2, high[2 * i], high[2 * i + 1]);
    });
  }

  KW_HOST_DEVICE int64_t RotatedRuns() const { return CeilDiv(pairs, kRunElements); }
  KW_HOST_DEVICE int64_t ItemsPerHead() const {
    return RotatedRuns() + CeilDiv(head_dim - 2 * pairs, kRunElements);
  }

  BroadcastRef<4> x;  // [batch, seq, heads, head_dim].
  BroadcastRef<4> y;
  BroadcastRef<3> cos;  // [batch, seq, pairs], or with positions [1, table_rows, pairs].
  BroadcastRef<3> sin;
  BroadcastRef<2> positions;  // Optional. [batch, seq].
  int64_t batch = 0;
  int64_t seq = 0;
  int64_t heads = 0;
  int64_t head_dim = 0;
  int64_t pairs = 0;
  int64_t table_rows = 0;
  bool interleaved = false;
  FaultSink faults;
};

}  // namespace kernelwire
