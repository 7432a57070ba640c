#pragma once

#include <type_traits>
#include <variant>

#include "kernels/common/rowwise/norms.h"
#include "kernels/common/rowwise/reductions.h"
#include "kernels/common/rowwise/sampling.h"

namespace kernelwire {

using RowOp = std::variant<NormRows, SoftmaxRows, ReduceRows, ArgmaxRows, SampleRows>;

// Whether an op's `number` may be int64.
template <typename Op>
inline constexpr bool kTakesIntegers =
    std::is_same_v<Op, ReduceRows> || std::is_same_v<Op, ArgmaxRows>;

}  // namespace kernelwire
