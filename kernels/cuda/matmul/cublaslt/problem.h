#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "base/data_type.h"
#include "base/epilogue.h"

namespace kernelwire::cuda {

// Equally spaced matrices in the device's memory. Strides are in elements.
struct BlasMatrix {
  void* data = nullptr;
  DataType type = DataType::kUnset;
  bool column_major = false;
  int64_t leading = 0;  // From one row to the next, or from one column if column_major.
  int64_t batch_stride = 0;
  const void* scale = nullptr;  // Of an FP8 input: one float32 in the device's memory.
};

// c[m, n] = activation(a[m, k] x b[k, n] + bias[n] + addend[m, n]), `batch` times. No size is 0.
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
  void* addend = nullptr;                     // Of c's type and layout.
  bool tf32 = false;
};

// The product's transpose, b' x a', which has the same elements at the same addresses.
BlasProblem Transposed(BlasProblem problem);

// Two problems that together do the work of one with a column-major c: halves of the batch, or else
// of a very long side of c. Nothing if it is too small for that to help.
std::optional<std::array<BlasProblem, 2>> Halves(const BlasProblem& problem);

}  // namespace kernelwire::cuda
