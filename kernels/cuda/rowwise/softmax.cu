// Online softmax: each sum is relative to the largest element that went into it. A row that is one
// chunk for each block is read once.

#include <cmath>
#include <optional>

#include "kernels/cuda/rowwise/float_rows.cuh"
#include "kernels/cuda/rowwise/rowwise.h"

namespace kernelwire::cuda {
namespace {

using Result = SoftmaxRows::Result;

constexpr float kLowest = Bottom<float>();

// The sum of exp(element - shift()) over some elements.
struct ExpSum {
  __device__ float shift() const { return largest == kLowest ? 0 : largest; }
  // What makes it relative to the shift of `whole`.
  __device__ float ScaleTo(const ExpSum& whole) const { return QuickExp(largest - whole.shift()); }

  __device__ static ExpSum Join(const ExpSum& u, const ExpSum& v) {
    ExpSum both = {Max(u.largest, v.largest)};
    both.sum = u.sum * u.ScaleTo(both) + v.sum * v.ScaleTo(both);
    return both;
  }

  float largest;
  float sum;
};

struct Softmax {
  static constexpr int kRowsAcross = 4;
  static constexpr bool kNeedsWholeRow = true;
  static constexpr bool kHasPlainKernels = true;

  bool writes_rows() const { return result != Result::kLogSumExp; }
  Layouts layouts() const { return LayoutsOf(x, writes_rows() ? y : x, kRowsAcross); }

  __device__ bool writes_float32() const { return y.type == DataType::kFloat32; }

  template <typename Share>
  __device__ void Run(const RowTask& task) const {
    constexpr int kRows = Share::kRows;
    const Row in = task.Part(x);
    const bool is_logarithmic = result != Result::kProbabilities;
    typename Share::Values values = {};
    auto own = ForEachRow<Share>(ExpSum{kLowest, 0});
    task.ForEachChunk<Share>(in, [&](const Share& chunk) {
      values = chunk.Load(in, kLowest);
      const auto largest = MergeTerms<Share>([&](int i) { return values[i]; }, Larger());
      ForEachIndex<kRows>([&](int row) {
        const ExpSum before = own[row];
        own[row].largest = Max(before.largest, largest[row]);
        own[row].sum *= before.ScaleTo(own[row]);
      });
      const auto power = [&](int i) { return QuickExp(values[i] - own[i % kRows].shift()); };
      const auto sums =
          is_logarithmic ? MergeTerms<Share>(power, Plus())
                         : MergeTerms<Share>([&](int i) { return values[i] = power(i); }, Plus());
      ForEachIndex<kRows>([&](int row) { own[row].sum += sums[row]; });
    });
    const PerRow<Share, ExpSum> whole = OverRows<Share>(own);

    if (result == Result::kLogSumExp) {
      if (!task.leads() || blockIdx.y != 0) return;
      return ForEachIndex<kRows>([&](int row) {
        StoreResult(task.From(y, 0), row * y.row_strides[0],
                    SoftmaxRows::LogSumExp(whole[row].largest, whole[row].sum));
      });
    }
    const bool is_held = task.IsOneChunk<Share>();
    PerRow<Share> factors;  // Or what to subtract.
    ForEachIndex<kRows>([&](int row) {
      const float share =
          (is_held ? own[row].ScaleTo(whole[row]) : 1) * QuickReciprocal(whole[row].sum);
      factors[row] = is_logarithmic                  ? std::log(whole[row].sum)
                     : whole[row].largest == kLowest ? 0
                                                     : share;
    });
    task.ForEachChunkBackwards<Share>(in, [&](const Share& chunk) {
      const auto update = [&](auto function) {
        ForEachIndex<Share::kCount>([&](int i) { values[i] = function(values[i], i % kRows); });
      };
      if (!is_held) values = chunk.Load(in, kLowest);
      if (is_logarithmic) {
        update([&](float value, int row) { return value - whole[row].largest - factors[row]; });
      } else {
        if (!is_held)
          update([&](float value, int row) { return QuickExp(value - whole[row].shift()); });
        update([&](float power, int row) { return power * factors[row]; });
      }
      chunk.Store(task.Part(y), values);
    });
  }

  // Two plain reductions within a block take fewer exponentials than one with Join.
  template <typename Share>
  __device__ static PerRow<Share, ExpSum> OverRows(const PerRow<Share, ExpSum>& own) {
    PerRow<Share, ExpSum> block;
    PerRow<Share> numbers;
    ForEachIndex<Share::kRows>([&](int row) { numbers[row] = own[row].largest; });
    numbers = RowGroup::Reduce(numbers, RowByRow(Larger()));
    ForEachIndex<Share::kRows>([&](int row) {
      block[row].largest = numbers[row];
      numbers[row] = own[row].sum * own[row].ScaleTo(block[row]);
    });
    numbers = RowGroup::Reduce(numbers, RowByRow(Plus()));
    ForEachIndex<Share::kRows>([&](int row) { block[row].sum = numbers[row]; });
    return RowGroup::ReduceCluster(block,
                                   RowByRow([](ExpSum u, ExpSum v) { return ExpSum::Join(u, v); }));
  }

  RowView x;
  RowView y;
  Result result;
};

}  // namespace

std::optional<cudaError_t> LaunchFloatRows(const SoftmaxRows& op, LaunchSite site) {
  const std::optional<RowSpace> space = FloatRowSpace(op.number, 2, {&op.x, &op.y});
  if (!space) return std::nullopt;
  return LaunchFloatRowOp(Softmax{space->View(op.x), space->View(op.y), op.result}, *space, 1,
                          site);
}

}  // namespace kernelwire::cuda
