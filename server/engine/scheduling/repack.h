#pragma once

#include <memory>
#include <vector>

#include "server/device/footprint.h"
#include "server/engine/scheduling/job.h"
#include "server/plan/cost.h"

namespace kernelwire {

// A job that transposes a part of a resident tensor in place. It needs no buffer.
struct Repack {
  std::unique_ptr<Job> job;
  Cost cost;
};

// Adds the jobs that must run, in this order, for each of the footprint's views to find its bytes
// packed as it expects. The tensors count as packed so from now on. Hence the caller must order
// those jobs before any later call of this function, and must never drop one.
void ArrangeFor(const Footprint& footprint, std::vector<Repack>& repacks);

}  // namespace kernelwire
