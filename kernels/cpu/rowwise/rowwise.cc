#include "kernels/cpu/rowwise/rowwise.h"

#include <array>
#include <cstdint>
#include <numeric>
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

  static uint64_t Largest(uint64_t value) { return value; }

  const Workers& workers;
};

// See shortlist.h.
class Histogram {
 public:
  void Clear() { masses_.fill(0); }
  void Add(int bin, uint32_t mass) { masses_[bin] += mass; }
  void Add(const Fragment<uint32_t>& bins, const Fragment<uint32_t>& masses) {
    ForEachIndex([&](int i) { masses_[bins[i]] += masses[i]; });
  }

  template <typename Goal>
  Quantile Find(Goal goal) const {
    uint64_t needed = goal(std::reduce(masses_.begin(), masses_.end()));
    int bin = 0;
    // The bins may fall short after a pass that was stopped.
    for (; bin < kHistogramBins - 1 && masses_[bin] < needed; ++bin) needed -= masses_[bin];
    return {.bin = bin, .mass = masses_[bin], .needed = needed};
  }

 private:
  std::array<uint64_t, kHistogramBins> masses_;
};

template <typename Op, typename RunTask>
void ForEachTask(const Op& op, Workers& workers, RunTask run) {
  const int64_t tasks_per_chunk = kElementsPerChunk / (op.length() + kFragmentSize);
  workers.ParallelFor(op.tasks(), tasks_per_chunk, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) run(OneThread{workers}, task);
  });
}

template <typename Number, typename Op>
void RunAs(const Op& op, Workers& workers) {
  ForEachTask(op, workers, [&](const OneThread& thread, int64_t task) {
    op.template Run<Number>(thread, task);
  });
}

// One thread adds up a whole row term by term, which takes float64 to stay accurate.
template <typename Op>
void Run(const Op& op, Workers& workers) {
  if constexpr (kTakesIntegers<Op>) {
    if (op.number == DataType::kInt64) return RunAs<int64_t>(op, workers);
  }
  RunAs<double>(op, workers);
}

void Run(const SampleRows& op, Workers& workers) {
  ForEachTask(op, workers, [&](const OneThread& thread, int64_t row) {
    Histogram histogram;
    op.Run(thread, histogram, row);
  });
}

}  // namespace

void RunRows(const RowOp& op, Workers& workers) {
  std::visit([&](const auto& rows) { Run(rows, workers); }, op);
}

}  // namespace kernelwire::cpu
