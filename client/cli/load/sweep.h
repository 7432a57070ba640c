#pragma once

#include <span>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "client/cli/load/options.h"
#include "client/cli/load/results.h"
#include "client/cli/load/sender.h"
#include "client/cli/load/workload.h"

namespace kernelwire::cli::load {

// Runs a step for each rate or concurrency, with progress on stderr, and adds it to `results`.
// Fails if SIGINT or SIGTERM cuts it short, if the server stops answering, or after a step in which
// every call failed. `results` then holds what was measured until then. A second signal ends the
// process.
absl::Status Sweep(const Options& options, absl::Duration timeout,
                   std::span<const Workload> workloads, std::span<const Channel> channels,
                   Results& results);

}  // namespace kernelwire::cli::load
