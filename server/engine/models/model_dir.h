#pragma once

#include <atomic>
#include <filesystem>

#include "absl/status/status.h"
#include "server/engine/engine.h"

namespace kernelwire {

// Loads each saved model among the folders in `directory`, or the one that it is itself. A broken
// folder is logged and passed over; it is an error if none loads. Once `stopping` is set, no
// further model is begun.
absl::Status LoadModelDir(const std::filesystem::path& directory, Engine& engine,
                          const std::atomic<bool>& stopping);

}  // namespace kernelwire
