#pragma once

#include <cuda_runtime_api.h>
#include <library_types.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "base/data_type.h"
#include "base/epilogue.h"

struct cublasLtContext;

namespace kernelwire::cuda {

// cuBLASLt's name for `type`. InvalidArgument if it has none.
absl::StatusOr<cudaDataType_t> BlasTypeOf(DataType type);

// Equally spaced matrices in the device's memory. Strides are in elements.
struct BlasMatrix {
  void* data = nullptr;
  DataType type = DataType::kUnset;
  bool column_major = false;
  int64_t leading = 0;  // From one row to the next, or from one column if column_major.
  int64_t batch_stride = 0;
  const void* scale = nullptr;  // Of an FP8 input: one float32 in the device's memory.
};

// c[m, n] = activation(a[m, k] x b[k, n] + bias[n]), `batch` times. No size is 0.
struct BlasProblem {
  int64_t batch = 1;
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  BlasMatrix a;
  BlasMatrix b;
  BlasMatrix c;
  const void* bias = nullptr;                 // Of c's type. Only for a row-major c.
  Activation activation = Activation::kNone;  // None, ReLU or GELU.
  bool tf32 = false;
};

// cuBLASLt, opened at run time so that the server starts on machines without it. Thread-safe.
class BlasLt {
 public:
  // What each stream should lend to Multiply, 256-byte aligned.
  static constexpr size_t kWorkspaceBytes = size_t{32} << 20;

  // Opens the library and warms it up on the current device, to which the result belongs.
  static absl::StatusOr<std::unique_ptr<BlasLt>> Load();

  BlasLt(const BlasLt&) = delete;
  BlasLt& operator=(const BlasLt&) = delete;
  ~BlasLt();

  // Enqueues the product without allocating or waiting. The kernel depends only on the problem's
  // sizes, types and alignments. Unimplemented if cuBLASLt has none for it.
  absl::Status Multiply(const BlasProblem& problem, std::span<std::byte> workspace,
                        cudaStream_t stream) const;

 private:
  struct Api;

  explicit BlasLt(std::unique_ptr<const Api> api);

  absl::Status WarmUp() const;
  absl::Status Launch(const BlasProblem& problem, std::span<std::byte> workspace,
                      cudaStream_t stream) const;

  std::unique_ptr<const Api> api_;
  cublasLtContext* handle_ = nullptr;
};

}  // namespace kernelwire::cuda
