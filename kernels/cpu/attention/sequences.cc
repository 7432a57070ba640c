#include <cstdint>

#include "kernels/cpu/attention/attention.h"

namespace kernelwire::cpu {

void CheckSequences(const SequenceCheck& check) {
  const bool offsets_are_good = check.CheckOffsets(0, 1);
  for (int64_t index = 0; index < check.batch; ++index) {
    const Sequence sequence = check.Describe(index, offsets_are_good);
    check.Store(index, sequence, check.CheckPages(index, sequence.kv_len, 0, 1));
  }
}

}  // namespace kernelwire::cpu
