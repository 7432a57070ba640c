#pragma once

#include <memory>
#include <vector>

#include "server/device/footprint.h"
#include "server/engine/scheduling/job.h"
#include "server/plan/cost.h"

namespace kernelwire {

// A job that transposes parts of resident tensors in place. It needs no buffer.
struct Repack {
  std::unique_ptr<Job> job;
  Cost cost;
};

// Adds a job, if one must run for each of the footprint's views to find its bytes in the order that
// it expects. The tensors count as arranged from now on, so the caller must order that job before
// those of any later call of this function, and must never drop it.
void ArrangeFor(const Footprint& footprint, std::vector<Repack>& repacks);

}  // namespace kernelwire
