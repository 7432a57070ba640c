#pragma once

#include <compare>
#include <cstdint>

#include "kernels/common/grouped_matmul.h"
#include "kernels/cpu/workers.h"

namespace kernelwire::cpu {

struct GroupedPair {
  auto operator<=>(const GroupedPair&) const = default;

  int64_t group;
  int64_t pair;
};

// Any grouped matmul. It sorts the pairs by group in `scratch`, which has room for all of them, and
// multiplies each group's rows together.
void GroupedMatmul(const GroupedMatmulArgs& args, GroupedPair* scratch, Workers& workers);

}  // namespace kernelwire::cpu
