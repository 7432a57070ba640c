#include "kernels/cuda/matmul/cublaslt/problem.h"

#include <algorithm>
#include <bit>
#include <cstddef>
#include <utility>

namespace kernelwire::cuda {
namespace {

// No kernel of cuBLASLt has trouble with a side of up to this length.
constexpr int64_t kMaxWholeSide = 65'536;

void Advance(BlasMatrix& matrix, int64_t batches, int64_t rows, int64_t columns) {
  const int64_t in_matrix =
      matrix.column_major ? rows + columns * matrix.leading : rows * matrix.leading + columns;
  matrix.data = static_cast<std::byte*>(matrix.data) +
                BytesOf(matrix.type, batches * matrix.batch_stride + in_matrix);
}

// Cuts at a power of two, which keeps the second part as aligned as the first. Returns the cut.
int64_t Cut(int64_t& first_size, int64_t& second_size) {
  first_size = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(first_size - 1)));
  second_size -= first_size;
  return first_size;
}

}  // namespace

BlasProblem Transposed(BlasProblem problem) {
  std::swap(problem.m, problem.n);
  std::swap(problem.a, problem.b);
  for (BlasMatrix* matrix : {&problem.a, &problem.b, &problem.c}) {
    matrix->column_major = !matrix->column_major;
  }
  return problem;
}

std::optional<std::array<BlasProblem, 2>> Halves(const BlasProblem& problem) {
  if (problem.batch == 1 && std::max(problem.m, problem.n) <= kMaxWholeSide) return std::nullopt;
  BlasProblem first = problem;
  BlasProblem second = problem;
  const int64_t batches = problem.batch > 1 ? Cut(first.batch, second.batch) : 0;
  const int64_t rows = batches == 0 && problem.m > problem.n ? Cut(first.m, second.m) : 0;
  const int64_t columns = batches == 0 && rows == 0 ? Cut(first.n, second.n) : 0;
  Advance(second.a, batches, rows, 0);
  Advance(second.b, batches, 0, columns);
  Advance(second.c, batches, rows, columns);
  if (problem.bias != nullptr) {
    second.bias = static_cast<const std::byte*>(problem.bias) + BytesOf(problem.c.type, rows);
  }
  if (problem.addend != nullptr) {
    second.addend =
        static_cast<std::byte*>(problem.addend) +
        (static_cast<std::byte*>(second.c.data) - static_cast<std::byte*>(first.c.data));
  }
  return std::array{first, second};
}

}  // namespace kernelwire::cuda
