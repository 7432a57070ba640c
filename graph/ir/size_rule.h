#pragma once

#include "graph/ir/dim.h"
#include "graph/validate/fault.h"

namespace kernelwire {

// Something that holds at some sizes and not at others, so each call must check it.
struct SizeRule {
  Dim slack;  // Must not be negative.
  Fault fault;
};

}  // namespace kernelwire
