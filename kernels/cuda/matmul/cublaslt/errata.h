#pragma once

// The known issues in cuBLAS 13's release notes that our matmuls can hit. Hosts bring their own
// cuBLAS, so each is avoided on every version that may have it. Pure, and tested without a GPU.

#include <cstdint>
#include <optional>
#include <string_view>

#include "base/data_type.h"
#include "kernels/cuda/matmul/cublaslt/problem.h"

namespace kernelwire::cuda {

// What the errata need to know of a kernel that cuBLASLt proposes.
struct BlasAlgorithm {
  int32_t id = 0;
  int32_t k_splits = 1;
};

struct BlasErrata {
  // The known issue that every kernel may have with inputs of this type, if any.
  std::optional<std::string_view> Against(DataType input_type) const;
  // Likewise for every kernel on this problem. A part of the problem may be free of it.
  std::optional<std::string_view> Against(const BlasProblem& problem) const;
  // Likewise for one kernel.
  std::optional<std::string_view> Against(const BlasProblem& problem,
                                          BlasAlgorithm algorithm) const;

  int version = INT32_MAX;  // As cublasLtGetVersion gives it: 130201 for 13.2.1.
  int compute_capability = 0;
  bool is_geforce = false;
};

}  // namespace kernelwire::cuda
