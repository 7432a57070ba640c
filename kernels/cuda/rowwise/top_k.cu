// Top-k as a merge sort that drops all but the first k of each sorted run. A warp selects the first
// runs in its registers. Each later pass merges eight runs into one, until one is left.

#include <algorithm>
#include <cstdint>
#include <utility>

#include "kernels/cuda/for_each.cuh"
#include "kernels/cuda/rowwise/top_k.h"
#include "kernels/cuda/warp.cuh"

namespace kernelwire::cuda {
namespace {

constexpr int64_t kFirstSpan = kWarpSize * kFragmentSize;
constexpr int kFanIn = 8;

// The sorted runs of every row after one pass. Each stands for `span` adjacent elements of its row.
struct Runs {
  Runs(int64_t length, int64_t k, int64_t span, RankedElement* data)
      : length(length),
        span(span),
        count(CeilDiv(length, span)),
        width(std::min(k, span)),
        data(data) {}

  // Only a row's last run can be shorter than `width`.
  KW_HOST_DEVICE int64_t Size(int64_t run) const {
    return length - run * span < width ? length - run * span : width;
  }
  KW_HOST_DEVICE int64_t ElementsPerRow() const { return (count - 1) * width + Size(count - 1); }
  __device__ RankedElement* At(int64_t row, int64_t run) const {
    return data + row * ElementsPerRow() + run * width;
  }

  // A row's only run is its result.
  template <typename Number>
  __device__ void Put(const TopKArgs& args, int64_t row, int64_t run, int64_t place,
                      RankedElement element) const {
    if (count == 1) return args.Write<Number>(row, place, element.index);
    At(row, run)[place] = element;
  }

  int64_t length;
  int64_t span;
  int64_t count;
  int64_t width;
  RankedElement* data;
};

// The first lane among the contenders that has the highest key. Every lane must call it.
__device__ int WinningLane(bool contends, uint64_t key) {
  const auto high = static_cast<uint32_t>(key >> 32);
  const auto low = static_cast<uint32_t>(key);
  contends &= high == __reduce_max_sync(~0U, contends ? high : 0);
  contends &= low == __reduce_max_sync(~0U, contends ? low : 0);
  return __ffs(__ballot_sync(~0U, contends)) - 1;
}

// An item is a lane, so whole warps run together. A lane holds a fragment of the row, and in each
// round the warp takes the best element that is left.
template <typename Number>
struct Select {
  int64_t items() const { return RowCount(args.x) * to.count * kWarpSize; }

  __device__ void operator()(int64_t item) const {
    const int64_t row = item / kWarpSize / to.count;
    const int64_t run = item / kWarpSize % to.count;
    const int64_t begin = run * kFirstSpan + Lane() * kFragmentSize;
    const StridedSpan x = RowOf(args.x, row);
    const int held = begin < x.length ? x.CountFrom(begin) : 0;
    const Fragment<Number> fragment = held > 0 ? x.LoadFragment<Number>(begin) : Fragment<Number>{};
    Fragment<uint64_t> keys;
    ForEachIndex([&](int i) { keys[i] = args.KeyOf(fragment[i]); });

    uint32_t left = (1U << held) - 1;  // A bit for each element.
    uint64_t places = 0;               // A byte for each element.
    const auto rounds = static_cast<int>(to.Size(run));
    for (int place = 0; place < rounds; ++place) {
      uint64_t best_key = 0;
      int best = 0;
      ForEachIndex([&](int from_end) {
        const int i = kFragmentSize - 1 - from_end;
        if ((left >> i & 1) != 0 && keys[i] >= best_key) {
          best_key = keys[i];
          best = i;
        }
      });
      if (WinningLane(left != 0, best_key) == Lane()) {
        left &= ~(1U << best);
        places |= static_cast<uint64_t>(place) << 8 * best;
      }
    }
    for (uint32_t taken = (1U << held) - 1 - left; taken != 0; taken &= taken - 1) {
      const int i = __ffs(taken) - 1;
      // Indexing `keys` would take them out of registers.
      const RankedElement element = {args.KeyOf(x.Load<Number>(begin + i)), begin + i};
      to.Put<Number>(args, row, run, places >> 8 * i & 0xFF, element);
    }
  }

  TopKArgs args;
  Runs to;
};

// An item is an element of a run. Its new place is the number of elements before it in all the runs
// that merge with its own.
template <typename Number>
struct Merge {
  int64_t items() const { return RowCount(args.x) * from.ElementsPerRow(); }

  __device__ void operator()(int64_t item) const {
    const int64_t row = item / from.ElementsPerRow();
    const int64_t run = item % from.ElementsPerRow() / from.width / kFanIn;
    const RankedElement element = from.data[item];
    int64_t place = 0;
    for (int64_t source = run * kFanIn; source < (run + 1) * kFanIn && source < from.count;
         ++source) {
      const RankedElement* sorted = from.At(row, source);
      int64_t low = 0;
      for (int64_t high = from.Size(source); low < high;) {
        const int64_t middle = (low + high) / 2;
        if (sorted[middle] < element) {
          low = middle + 1;
        } else {
          high = middle;
        }
      }
      place += low;
      if (place >= to.width) return;
    }
    to.Put<Number>(args, row, run, place, element);
  }

  TopKArgs args;
  Runs from;
  Runs to;
};

template <typename Number>
cudaError_t LaunchAs(const TopKArgs& args, cudaStream_t stream) {
  Runs runs(args.length(), args.k(), kFirstSpan, args.scratch);
  cudaError_t error = ForEach(Select<Number>{args, runs}, stream);
  if (runs.count == 1) return error;
  RankedElement* spare = args.scratch + RowCount(args.x) * runs.ElementsPerRow();
  while (error == cudaSuccess && runs.count > 1) {
    const Runs merged(args.length(), args.k(), runs.span * kFanIn, std::exchange(spare, runs.data));
    error = ForEach(Merge<Number>{args, runs, merged}, stream);
    runs = merged;
  }
  return error;
}

}  // namespace

int64_t TopKScratch(int64_t length, int64_t k) {
  return length <= kFirstSpan ? 0 : 2 * Runs(length, k, kFirstSpan, nullptr).ElementsPerRow();
}

cudaError_t LaunchTopK(const TopKArgs& args, cudaStream_t stream) {
  if (!IsFloat(args.x.type)) return LaunchAs<int64_t>(args, stream);
  if (args.x.type == DataType::kFloat64) return LaunchAs<double>(args, stream);
  return LaunchAs<float>(args, stream);
}

}  // namespace kernelwire::cuda
