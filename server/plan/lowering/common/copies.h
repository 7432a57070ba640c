#pragma once

#include <vector>

#include "base/data_type.h"
#include "server/plan/ir/operation.h"
#include "server/plan/ir/value.h"
#include "server/plan/lowering/lowering.h"

namespace kernelwire {

// The pointwise identity that copies `from` to `to`. It computes in a type that holds every number
// of `from_type`, so it rounds at most once.
Operation CopyOperation(ValueId from, DataType from_type, ValueId to);

// The copy of each input of a concatenation to its part of `whole`, which has the output's dims.
std::vector<Operation> CopiesOfParts(const v1::Concatenate& concatenate, ValueId whole,
                                     VariantBuilder& builder);

// The lowerings that only copy, and so suit every device: concatenate.
Lowerings CopyLowerings();

}  // namespace kernelwire
