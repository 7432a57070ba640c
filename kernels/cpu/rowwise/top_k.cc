#include "kernels/cpu/rowwise/top_k.h"

#include <algorithm>
#include <cstdint>

namespace kernelwire::cpu {
namespace {

constexpr int64_t kElementsPerChunk = 1 << 14;

// The best k elements so far form a heap, whose top is the worst of them.
template <typename Number>
void SelectRow(const TopKArgs& args, int64_t row, const Workers& workers) {
  const StridedSpan x = RowOf(args.x, row);
  RankedElement* const heap = args.scratch + row * args.k();
  int64_t size = 0;
  for (int64_t begin = 0; begin < x.length && !workers.stopped(); begin += kFragmentSize) {
    const Fragment<Number> fragment = x.LoadFragment<Number>(begin);
    for (int i = 0; i < x.CountFrom(begin); ++i) {
      const RankedElement element = {.key = args.KeyOf(fragment[i]), .index = begin + i};
      if (size == args.k()) {
        if (heap[0] < element) continue;
        std::pop_heap(heap, heap + size--);
      }
      heap[size++] = element;
      std::push_heap(heap, heap + size);
    }
  }
  while (size > 0 && !workers.stopped()) {
    args.Write<Number>(row, size - 1, heap[0].index);
    std::pop_heap(heap, heap + size--);
  }
}

}  // namespace

void TopK(const TopKArgs& args, Workers& workers) {
  const auto select = IsFloat(args.x.type) ? SelectRow<double> : SelectRow<int64_t>;
  workers.ParallelFor(RowCount(args.x), kElementsPerChunk / (args.length() + kFragmentSize),
                      [&](int64_t begin, int64_t end) {
                        for (int64_t row = begin; row < end; ++row) select(args, row, workers);
                      });
}

}  // namespace kernelwire::cpu
