#include "kernels/cpu/rowwise/rowwise.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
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

  const Workers& workers;
};

// See shortlist.h.
class Histogram {
 public:
  void Clear() { counts_.fill(0); }
  void Add(int bin, uint32_t count) { counts_[bin] += count; }

  Quantile Find(uint32_t k) const {
    uint32_t needed = std::min(k, std::reduce(counts_.begin(), counts_.end()));
    int bin = 0;
    for (; counts_[bin] < needed; ++bin) needed -= counts_[bin];
    return {.bin = bin, .count = counts_[bin], .needed = needed};
  }

 private:
  std::array<uint32_t, kHistogramBins> counts_;
};

class Ranking {
 public:
  void Clear() { count_ = 0; }
  void Add(uint64_t rank) {
    if (count_ < kMaxRanked) ranks_[count_] = rank;
    ++count_;
  }

  uint32_t Sort() {
    if (count_ <= kMaxRanked) std::sort(ranks_.begin(), ranks_.begin() + count_, std::greater());
    return count_;
  }
  uint64_t operator[](uint32_t place) const { return ranks_[place]; }

 private:
  std::array<uint64_t, kMaxRanked> ranks_;
  uint32_t count_ = 0;
};

// See striped_row.h.
class SamplingThread : public OneThread {
 public:
  explicit SamplingThread(const OneThread& thread) : OneThread(thread) {}

  static Tally Combine(const Tally& own) { return own; }
  static void Sync() {}

  void ClearFlags() { flags_ = 0; }
  void SetFlags(int /*member*/, uint32_t bits) { flags_ |= bits; }
  uint32_t flags() const { return flags_; }

  Histogram& histogram() { return histogram_; }
  Ranking& ranking() { return ranking_; }

 private:
  uint32_t flags_ = 0;
  Histogram histogram_;
  Ranking ranking_;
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
    SamplingThread group(thread);
    op.Run(group, row);
  });
}

}  // namespace

void RunRows(const RowOp& op, Workers& workers) {
  std::visit([&](const auto& rows) { Run(rows, workers); }, op);
}

}  // namespace kernelwire::cpu
