#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "client/cli/arguments.h"

namespace kernelwire::cli::load {

// One kind of call in a mix.
struct WorkloadSpec {
  double weight = 1;
  Arguments arguments;  // Only those that say what to send count.
};

// The lines of the --scenario file, or else the one kind of call that the command line describes.
absl::StatusOr<std::vector<WorkloadSpec>> ReadScenario(const Arguments& arguments);

}  // namespace kernelwire::cli::load
