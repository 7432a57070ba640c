#include <cstdint>

#include "kernels/cpu/attention/attention.h"

namespace kernelwire::cpu {

void MergeAttention(const MergeParams& params, Workers& workers) {
  constexpr int64_t kElementsPerChunk = 1 << 14;
  workers.ParallelFor(params.vectors(), kElementsPerChunk / (params.head_dim + 1),
                      [&](int64_t begin, int64_t end) {
                        for (int64_t vector = begin; vector < end; ++vector) {
                          params.Merge(vector, 0, 1);
                        }
                      });
}

}  // namespace kernelwire::cpu
