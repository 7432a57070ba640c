// Reductions and argmax. Each part of a row gives one result.

#include <cmath>
#include <cstdint>
#include <optional>

#include "kernels/cuda/rowwise/float_rows.cuh"
#include "kernels/cuda/rowwise/rowwise.h"

namespace kernelwire::cuda {
namespace {

struct Reduce {
  static constexpr int kRowsAcross = 8;
  static constexpr bool kNeedsWholeRow = false;
  static constexpr bool kHasPlainKernels = true;

  Layouts layouts() const { return LayoutsOf(x, x, kRowsAcross); }

  // Only a second run reads the results of parts.
  __device__ bool writes_float32() const { return y.type == DataType::kFloat32 && gridDim.y == 1; }

  template <typename Share>
  __device__ void Run(const RowTask& task) const {
    constexpr int kRows = Share::kRows;
    const Row in = task.Part(x);
    auto results = ForEachRow<Share>(identity);
    task.ForEachChunk<Share>(in, [&](const Share& chunk) {
      const typename Share::Values values = chunk.Load(in, identity);
      WithMerge([&](auto merge) {
        results =
            RowByRow(merge)(results, MergeTerms<Share>([&](int i) { return values[i]; }, merge));
      });
    });
    WithMerge([&](auto merge) { results = RowGroup::Reduce(results, RowByRow(merge)); });
    if (!task.leads()) return;

    if (divisor != 1) ForEachIndex<kRows>([&](int row) { results[row] /= divisor; });
    const Row out = task.From(y, blockIdx.y);
    if (kRows > 1 && has_vector_results) {
      return WithFloatRowType(y.type, [&](auto type) {
        using Vector = Packed<decltype(type)::value, kRows>;
        Vector::Write(out.At<typename Vector::Code>(0), [&](int row) { return results[row]; });
      });
    }
    ForEachIndex<kRows>([&](int row) { StoreResult(out, row * y.row_strides[0], results[row]); });
  }

  template <typename Body>
  __device__ void WithMerge(Body body) const {
    using enum ReduceRows::Mode;
    if (mode == kSum) return body(Plus());
    if (mode == kMax) return body(Larger());
    if (mode == kMin) return body([](float u, float v) { return Min(u, v); });
    body([](float u, float v) { return u * v; });
  }

  RowView x;
  RowView y;
  ReduceRows::Mode mode;
  bool has_vector_results;
  float identity;
  float divisor;
};

__device__ void StoreIndex(const Row& row, int64_t offset, int64_t index) {
  if (row.type == DataType::kInt64) {
    *row.At<int64_t>(offset) = index;
  } else {
    *row.At<int32_t>(offset) = static_cast<int32_t>(index);
  }
}

struct Argmax {
  static constexpr int kRowsAcross = 4;
  static constexpr bool kNeedsWholeRow = false;
  static constexpr bool kHasPlainKernels = false;

  Layouts layouts() const { return LayoutsOf(x, x, kRowsAcross); }

  __device__ static bool writes_float32() { return false; }

  template <typename Share>
  __device__ void Run(const RowTask& task) const {
    using Best = Candidate<float, int>;
    constexpr int kRows = Share::kRows;
    const auto better = RowByRow([](Best u, Best v) { return Best::Better(u, v); });
    const Row in = task.Part(x);
    auto best = ForEachRow<Share>(Best::None());
    task.ForEachChunk<Share>(in, [&](const Share& chunk) {
      const typename Share::Values values = chunk.Load(in, Bottom<float>());
      const auto largest = MergeTerms<Share>([&](int i) { return values[i]; }, Larger());
      // Padding wins no tie, since it comes after the first element.
      const auto indices = chunk.FindFirst([&](int i) { return values[i] == largest[i % kRows]; });
      PerRow<Share, Best> found;
      ForEachIndex<kRows>([&](int row) {
        found[row] = {largest[row], indices[row]};
        if (!std::isnan(largest[row])) return;
        found[row].index = chunk.FindFirst([&](int i) { return std::isnan(values[i]); })[row];
      });
      best = better(best, found);
    });
    best = RowGroup::Reduce(best, better);
    if (!task.leads()) return;

    const Row out = task.From(indices, blockIdx.y);
    ForEachIndex<kRows>([&](int row) {
      const int64_t index = task.length() > 0 ? task.begin() + best[row].index : 0;
      StoreIndex(out, row * indices.row_strides[0], index);
    });
  }

  RowView x;
  RowView indices;  // Int32 or int64.
};

// The second run of an argmax whose rows were split. `grid` has the rows of the finalists.
__global__ void ArgmaxOfFinalists(const __grid_constant__ Argmax op,
                                  const __grid_constant__ RowView finalists,
                                  const __grid_constant__ RowGrid grid) {
  using Best = Candidate<float, int>;
  const RowTask task(grid, 1);
  FollowEarlierKernels(/*writes_float32=*/false);
  const Row in = task.From(op.x, 0);
  Best best = Best::None();
  for (int i = RowGroup::rank(); i < task.length(); i += RowGroup::size()) {
    const auto index = static_cast<int>(*task.From(finalists, i).At<int64_t>(0));
    WithFloatRowType(in.type, [&](auto type) {
      using Element = Packed<decltype(type)::value, 1>;
      Element::Unpack(*in.At<typename Element::Code>(index * in.stride),
                      [&](int, float value) { best = Best::Better(best, {value, index}); });
    });
  }
  best = RowGroup::Reduce(best, [](Best u, Best v) { return Best::Better(u, v); });
  if (task.leads()) StoreIndex(task.From(op.indices, 0), 0, best.index);
}

cudaError_t LaunchFinal(const ArgmaxRows& op, LaunchSite site) {
  constexpr unsigned kThreads = 256;
  const std::optional<RowSpace> space = RowSpace::Of({&op.finalists, &op.x, &op.indices});
  if (!space) return cudaErrorInvalidValue;
  const unsigned members = PowerOfTwoFor(std::max<int64_t>(space->length(), 4), kThreads);
  const GridShape shape = {
      .blocks = static_cast<unsigned>(CeilDiv(space->rows(), kThreads / members)),
      .threads = dim3(1, members, kThreads / members)};
  return LaunchOverlapped<ArgmaxOfFinalists>(shape, site,
                                             Argmax{space->View(op.x), space->View(op.indices)},
                                             space->View(op.finalists), RowGrid(*space, 1));
}

}  // namespace

std::optional<cudaError_t> LaunchFloatRows(const ReduceRows& op, LaunchSite site) {
  const std::optional<RowSpace> space = FloatRowSpace(op.number, 1, {&op.x, &op.y});
  if (!space) return std::nullopt;
  const int64_t parts = op.y.dim(-1);
  RowView y = space->View(op.y);
  if (parts == 1) y.stride = 0;
  const Reduce reduce = {
      .x = space->View(op.x),
      .y = y,
      .mode = op.mode,
      .has_vector_results = IsFloatRowType(y.type) && y.HasVectorsAcross(Reduce::kRowsAcross),
      .identity = op.Identity<float>(),
      .divisor = static_cast<float>(op.divisor)};
  return LaunchFloatRowOp(reduce, *space, parts, site);
}

std::optional<cudaError_t> LaunchFloatRows(const ArgmaxRows& op, LaunchSite site) {
  const std::optional<RowSpace> space =
      FloatRowSpace(op.number, 1, {&op.x, &op.indices, &op.finalists});
  const bool has_indices =
      op.indices.type == DataType::kInt32 || op.indices.type == DataType::kInt64;
  if (!space || !has_indices || space->length() == 0) return std::nullopt;
  if (op.finalists.present()) return LaunchFinal(op, site);
  return LaunchFloatRowOp(Argmax{space->View(op.x), space->View(op.indices)}, *space,
                          op.indices.dim(-1), site);
}

}  // namespace kernelwire::cuda
