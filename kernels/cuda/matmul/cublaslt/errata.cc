#include "kernels/cuda/matmul/cublaslt/errata.h"

#include <algorithm>
#include <array>

namespace kernelwire::cuda {
namespace {

// The kernels that load through TMA, from Hopper on.
constexpr int32_t kTmaAlgorithm = 66;
constexpr int32_t kWideSpanAlgorithm = 68;
// The K of every kernel's pipeline stage is a multiple of this.
constexpr int64_t kLeastStageK = 8;
// The release notes speak of "a few hundred KB".
constexpr int64_t kMaxOverreadBytes = int64_t{1} << 20;

// A matrix as `lines` contiguous runs of `length` elements.
struct Extent {
  Extent(const BlasMatrix& matrix, int64_t rows, int64_t columns)
      : matrix(matrix),
        length(matrix.column_major ? rows : columns),
        lines(matrix.column_major ? columns : rows) {}

  int64_t span() const { return (lines - 1) * matrix.leading + length; }

  bool IsSmallAndSharedBy(int64_t batch) const {
    const int64_t stride = matrix.batch_stride;
    const bool interleaves = stride >= length && (batch - 1) * stride + length <= matrix.leading;
    return batch > 1 && stride < span() && !interleaves &&
           BytesOf(matrix.type, lines * length) < kMaxOverreadBytes;
  }

  const BlasMatrix& matrix;
  int64_t length;
  int64_t lines;
};

std::array<Extent, 3> ExtentsOf(const BlasProblem& problem) {
  return {Extent(problem.a, problem.m, problem.k), Extent(problem.b, problem.k, problem.n),
          Extent(problem.c, problem.m, problem.n)};
}

}  // namespace

std::optional<std::string_view> BlasErrata::Against(DataType input_type) const {
  if (input_type == DataType::kInt8 && version < 130002) {
    return "cuBLAS 13.0.0 can get int8 products wrong (CUB-8874)";
  }
  if (IsOcpFp8(input_type) && is_geforce && version < 130300) {
    return "before 13.3, cuBLAS can read FP8 out of bounds on a GeForce (5846563)";
  }
  return std::nullopt;
}

std::optional<std::string_view> BlasErrata::Against(const BlasProblem& problem) const {
  const auto is_shared = [&](const Extent& input) {
    return input.IsSmallAndSharedBy(problem.batch);
  };
  if (compute_capability / 10 == 12 && version >= 130100 &&
      std::ranges::any_of(ExtentsOf(problem), is_shared)) {
    return "a batch that shares a small input can be read out of bounds (6040940)";
  }
  return std::nullopt;
}

std::optional<std::string_view> BlasErrata::Against(const BlasProblem& problem,
                                                    BlasAlgorithm algorithm) const {
  const std::array<Extent, 3> extents = ExtentsOf(problem);
  if (algorithm.id == kWideSpanAlgorithm && version >= 130600 &&
      std::ranges::any_of(extents, [](const Extent& x) { return x.span() > INT32_MAX; })) {
    return "a matrix that spans 2^31 elements fails";
  }
  if (algorithm.id != kTmaAlgorithm) return std::nullopt;

  if (version < 130800 && algorithm.k_splits > 1 && problem.k % algorithm.k_splits != 0 &&
      problem.k / algorithm.k_splits % kLeastStageK == 0) {
    return "split-K drops the end of the sum (6580689)";
  }
  if (version >= 130300) return std::nullopt;
  if (compute_capability / 10 == 10 || compute_capability / 10 == 11) {
    return "kernels on other streams corrupt its tensor memory (5807900)";
  }
  const auto overflows = [](const Extent& x) {
    return BytesOf(x.matrix.type, x.matrix.leading) > INT32_MAX;
  };
  if (std::ranges::any_of(extents, overflows)) return "a stride of 2 GiB overflows (CUB-9572)";
  return std::nullopt;
}

}  // namespace kernelwire::cuda
