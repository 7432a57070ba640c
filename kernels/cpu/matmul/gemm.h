#pragma once

#include <algorithm>
#include <cstdint>

namespace kernelwire::cpu {

// A matrix in memory, with strides in elements. To transpose it, swap them.
template <typename Number>
struct GemmInput {
  const Number* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 1;
};

// c[m, n] = a[m, k] x b[k, n], or with `accumulate`, c += a x b.
template <typename Number>
struct GemmArgs {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  GemmInput<Number> a;
  GemmInput<Number> b;
  Number* c = nullptr;
  int64_t c_row_stride = 0;
  bool accumulate = false;
};

// Whether Gemm can read a matrix in place: either its rows or its columns are contiguous and do
// not overlap.
constexpr bool IsGemmLayout(int64_t rows, int64_t columns, int64_t row_stride,
                            int64_t column_stride) {
  return std::max(row_stride, column_stride) <= INT32_MAX &&
         ((column_stride == 1 && row_stride >= columns) ||
          (row_stride == 1 && column_stride >= rows));
}

// Multiplies one tile on the calling thread. Thread-safe. Both inputs satisfy IsGemmLayout, and
// the sizes, which may be 0, fit 32 bits. Integers wrap around.
void Gemm(const GemmArgs<float>& args);
void Gemm(const GemmArgs<double>& args);
void Gemm(const GemmArgs<int64_t>& args);

}  // namespace kernelwire::cpu
