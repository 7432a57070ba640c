// LayerNorm and RMSNorm. A row that is one chunk for each block is read once.

#include <optional>

#include "kernels/cuda/rowwise/float_rows.cuh"
#include "kernels/cuda/rowwise/rowwise.h"

namespace kernelwire::cuda {
namespace {

struct Norm {
  static constexpr int kRowsAcross = 1;
  static constexpr bool kNeedsWholeRow = true;
  static constexpr bool kHasPlainKernels = true;

  static bool writes_rows() { return true; }
  Layouts layouts() const {
    Layouts layouts = LayoutsOf(x, y, kRowsAcross);
    for (const RowView& weights : {scale, bias}) {
      layouts.vectors &= weights.HasVectors(kFragmentSize);
      layouts.inner_vectors &= weights.HasVectors(1);
      layouts.one_type &= !weights.present() || weights.type == x.type;
    }
    return layouts;
  }

  __device__ bool writes_float32() const {
    return y.type == DataType::kFloat32 || mean.present() || inv_std.present();
  }

  template <typename Share>
  __device__ void Run(const RowTask& task) const {
    const Row in = task.Part(x);
    // A short kernel would wait for x and the weights in turn.
    constexpr bool kIsShort = Share::kCount == kFragmentSize;
    [[maybe_unused]] typename Share::Values scales;
    [[maybe_unused]] typename Share::Values biases;
    if constexpr (kIsShort && Share::kIsPlain) {
      const auto load = [&](const RowView& weights, float absent) {
        return Share(in, 0, weights.present() ? task.length() : 0).Load(task.Part(weights), absent);
      };
      scales = load(scale, 1);
      biases = load(bias, -0.0F);
    } else if constexpr (kIsShort) {
      const Share chunk(in, 0, task.length());
      if (scale.present()) chunk.Prefetch(task.Part(scale));
      if (bias.present()) chunk.Prefetch(task.Part(bias));
    }
    const bool is_held = task.IsOneChunk<Share>();
    typename Share::Values values = {};
    if constexpr (Share::kIsPlain) values = Share(in, 0, task.length()).Load(in, 0);
    float center = 0;
    float factor = 0;
    const auto subtract_center = [&](const Share& chunk) {
      if (!centered) return;
      ForEachIndex<Share::kCount>([&](int i) { values[i] -= chunk.Has(i) ? center : 0; });
    };
    // The variance takes a pass of its own: E[x^2] - E[x]^2 cancels when the mean is large.
#pragma unroll 1
    for (int power = centered ? 1 : 2; power <= 2; ++power) {
      float sum = 0;
      task.ForEachChunk<Share>(in, [&](const Share& chunk) {
        if (!Share::kIsPlain && (!is_held || power == 1 || !centered)) values = chunk.Load(in, 0);
        if (power == 1) {
          sum += MergeTerms<Share>([&](int i) { return values[i]; }, Plus())[0];
        } else {
          subtract_center(chunk);
          sum += MergeTerms<Share>([&](int i) { return values[i] * values[i]; }, Plus())[0];
        }
      });
      const float average = RowGroup::ReduceCluster(RowGroup::Reduce(sum, Plus()), Plus()) / count;
      if (power == 1) center = average;
      factor = Rsqrt(average + epsilon);
    }

    task.ForEachChunkBackwards<Share>(in, [&](const Share& chunk) {
      const auto read = [&](const RowView& weights, auto visit) {
        if constexpr (Share::kAccess == Access::kInnerVector) {
          chunk.ReadUnaligned(task.Part(weights), visit);
        } else {
          chunk.Read(task.Part(weights), 0, visit);
        }
      };
      if (!is_held) {
        values = chunk.Load(in, 0);
        subtract_center(chunk);
      }
      ForEachIndex<Share::kCount>([&](int i) { values[i] *= factor; });
      if constexpr (kIsShort && Share::kIsPlain) {
        ForEachIndex([&](int i) { values[i] = __fmul_rn(values[i], scales[i]) + biases[i]; });
      } else {
        if (scale.present()) read(scale, [&](int i, float weight) { values[i] *= weight; });
        if (bias.present()) read(bias, [&](int i, float weight) { values[i] += weight; });
      }
      chunk.Store(task.Part(y), values);
    });
    if (!task.leads() || blockIdx.y != 0) return;
    if (mean.present()) StoreResult(task.From(mean, 0), 0, center);
    if (inv_std.present()) StoreResult(task.From(inv_std, 0), 0, factor);
  }

  RowView x;
  RowView y;
  float count;
  float epsilon;
  bool centered;
  RowView scale;
  RowView bias;
  RowView mean;
  RowView inv_std;
};

}  // namespace

std::optional<cudaError_t> LaunchFloatRows(const NormRows& op, LaunchSite site) {
  const std::optional<RowSpace> space =
      FloatRowSpace(op.number, 4, {&op.x, &op.y, &op.scale, &op.bias, &op.mean, &op.inv_std});
  if (!space) return std::nullopt;
  const Norm norm = {.x = space->View(op.x),
                     .y = space->View(op.y),
                     .count = static_cast<float>(op.length()),
                     .epsilon = static_cast<float>(op.epsilon),
                     .centered = op.centered,
                     .scale = space->View(op.scale),
                     .bias = space->View(op.bias),
                     .mean = space->View(op.mean),
                     .inv_std = space->View(op.inv_std)};
  return LaunchFloatRowOp(norm, *space, 1, site);
}

}  // namespace kernelwire::cuda
