#include "kernels/cpu/rowwise/rowwise.h"

#include <cstdint>
#include <variant>

namespace kernelwire::cpu {
namespace {

constexpr int64_t kElementsPerChunk = 1 << 14;

struct OneThread {
  static int rank() { return 0; }
  static int size() { return 1; }
  bool stopped() const { return workers.stopped(); }

  template <typename T, typename Merge>
  static T Reduce(T value, Merge /*merge*/) {
    return value;
  }

  const Workers& workers;
};

template <typename Number, typename Op>
void RunAs(const Op& op, Workers& workers) {
  const int64_t tasks_per_chunk = kElementsPerChunk / (op.length() + kFragmentSize);
  workers.ParallelFor(op.tasks(), tasks_per_chunk, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task)
      op.template Run<Number>(OneThread{workers}, task);
  });
}

}  // namespace

// One thread adds up a whole row term by term, which takes float64 to stay accurate.
void RunRows(const RowOp& op, Workers& workers) {
  std::visit(
      [&]<typename Op>(const Op& rows) {
        if constexpr (kTakesIntegers<Op>) {
          if (rows.number == DataType::kInt64) return RunAs<int64_t>(rows, workers);
        }
        RunAs<double>(rows, workers);
      },
      op);
}

}  // namespace kernelwire::cpu
