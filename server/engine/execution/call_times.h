#pragma once

#include "server/engine/execution/histogram.h"

namespace kernelwire {

// Where executions have spent their time, in the terms of v1::Timings.
struct CallTimes {
  Histogram queue;
  Histogram copy;
  Histogram device;
};

}  // namespace kernelwire
