#pragma once

#include <cuda_runtime_api.h>
#include <library_types.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "base/data_type.h"
#include "kernels/cuda/matmul/cublaslt/errata.h"
#include "kernels/cuda/matmul/cublaslt/problem.h"

struct cublasLtContext;

namespace kernelwire::cuda {

// cuBLASLt's name for `type`. InvalidArgument if it has none.
absl::StatusOr<cudaDataType_t> BlasTypeOf(DataType type);

// What an FP8 input's float32 scales cover, and how they lie. A line is a row of a or a column of
// b.
enum class BlasScaling : uint8_t {
  kTensor,
  kLines,    // [lines]. Either both inputs have this, or neither.
  kRuns,     // 128 elements of a line: [k / 128, lines].
  kSquares,  // 128 elements of 128 lines: [lines / 128, k / 128 rounded up to a multiple of 4].
};

struct BlasScalings {
  BlasScaling a = BlasScaling::kTensor;
  BlasScaling b = BlasScaling::kTensor;
};

// cuBLASLt, opened at run time so that the server starts on machines without it. Thread-safe.
class BlasLt {
 public:
  // What each stream should lend to Multiply, 256-byte aligned.
  static constexpr size_t kWorkspaceBytes = size_t{32} << 20;

  // FailedPrecondition, with the remedy, if this host lacks the library.
  static absl::Status CheckInstalled();

  // Opens the library and warms it up on the current device, to which the result belongs. It
  // fills in the version of that device's `errata`.
  static absl::StatusOr<std::unique_ptr<BlasLt>> Load(BlasErrata errata);

  BlasLt(const BlasLt&) = delete;
  BlasLt& operator=(const BlasLt&) = delete;
  ~BlasLt();

  const BlasErrata& errata() const { return errata_; }

  // Enqueues the product without allocating or waiting. The kernel depends only on the problem's
  // sizes, types and alignments. Unimplemented if cuBLASLt has none without errata for it, nor for
  // its parts.
  absl::Status Multiply(const BlasProblem& problem, std::span<std::byte> workspace,
                        cudaStream_t stream) const;
  // Likewise for one FP8 product with a row-major c, and scales that vary. It needs sm_90.
  absl::Status Multiply(const BlasProblem& problem, BlasScalings scalings,
                        std::span<std::byte> workspace, cudaStream_t stream) const;

 private:
  struct Api;

  BlasLt(std::unique_ptr<const Api> api, const BlasErrata& errata);

  absl::Status WarmUp() const;
  absl::Status LaunchInParts(const BlasProblem& problem, std::span<std::byte> workspace,
                             cudaStream_t stream) const;
  absl::Status Launch(const BlasProblem& problem, BlasScalings scalings,
                      std::span<std::byte> workspace, cudaStream_t stream) const;

  std::unique_ptr<const Api> api_;
  BlasErrata errata_;
  cublasLtContext* handle_ = nullptr;
};

}  // namespace kernelwire::cuda
