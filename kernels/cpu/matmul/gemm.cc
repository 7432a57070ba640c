#include "kernels/cpu/matmul/gemm.h"

#include <cblas.h>

#include <algorithm>

namespace kernelwire::cpu {
namespace {

// OpenBLAS repacks both inputs, which takes longer than the product itself up to this many rows.
constexpr int64_t kMaxStreamedRows = 8;

struct BlasLayout {
  CBLAS_TRANSPOSE transpose;
  int leading;
};

template <typename Number>
BlasLayout LayoutOf(const GemmInput<Number>& input, int64_t columns) {
  if (input.column_stride == 1 && input.row_stride >= columns) {
    return {CblasNoTrans, static_cast<int>(input.row_stride)};
  }
  return {CblasTrans, static_cast<int>(input.column_stride)};
}

template <typename Number>
void ClearUnlessAccumulating(const GemmArgs<Number>& args) {
  if (args.accumulate) return;
  for (int64_t row = 0; row < args.m; ++row) {
    std::fill_n(args.c + row * args.c_row_stride, args.n, Number{0});
  }
}

template <auto kGemm, auto kGemv, typename Number>
void BlasGemm(const GemmArgs<Number>& args) {
  // Callers spread tiles over their own threads.
  [[maybe_unused]] static const bool kSingleThreaded = (openblas_set_num_threads(1), true);

  const auto m = static_cast<int>(args.m);
  const auto n = static_cast<int>(args.n);
  const auto k = static_cast<int>(args.k);
  if (m == 0 || n == 0 || k == 0) return ClearUnlessAccumulating(args);

  const BlasLayout b = LayoutOf(args.b, n);
  if (m > kMaxStreamedRows) {
    const BlasLayout a = LayoutOf(args.a, k);
    return kGemm(CblasRowMajor, a.transpose, b.transpose, m, n, k, 1, args.a.data, a.leading,
                 args.b.data, b.leading, args.accumulate ? 1 : 0, args.c,
                 static_cast<int>(args.c_row_stride));
  }
  // The first row streams b from memory, and the others find it in the cache.
  ClearUnlessAccumulating(args);
  for (int64_t row = 0; row < m; ++row) {
    kGemv(b.transpose == CblasNoTrans ? CblasColMajor : CblasRowMajor, CblasNoTrans, n, k, 1,
          args.b.data, b.leading, args.a.data + row * args.a.row_stride,
          static_cast<int>(args.a.column_stride), 1, args.c + row * args.c_row_stride, 1);
  }
}

}  // namespace

void Gemm(const GemmArgs<float>& args) { BlasGemm<cblas_sgemm, cblas_sgemv>(args); }

void Gemm(const GemmArgs<double>& args) { BlasGemm<cblas_dgemm, cblas_dgemv>(args); }

void Gemm(const GemmArgs<int64_t>& args) {
  ClearUnlessAccumulating(args);
  for (int64_t row = 0; row < args.m; ++row) {
    for (int64_t column = 0; column < args.n; ++column) {
      const int64_t* a = args.a.data + row * args.a.row_stride;
      const int64_t* b = args.b.data + column * args.b.column_stride;
      int64_t& c = args.c[row * args.c_row_stride + column];
      auto sum = static_cast<uint64_t>(c);
      for (int64_t i = 0; i < args.k; ++i) {
        sum += static_cast<uint64_t>(a[i * args.a.column_stride]) * b[i * args.b.row_stride];
      }
      c = static_cast<int64_t>(sum);
    }
  }
}

}  // namespace kernelwire::cpu
