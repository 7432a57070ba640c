#pragma once

#include "graph/dim.h"
#include "graph/fault.h"

namespace kernelwire {

// Something that holds at some sizes and not at others, so each call must check it.
struct SizeRule {
  Dim slack;  // Must not be negative.
  Fault fault;
};

}  // namespace kernelwire
