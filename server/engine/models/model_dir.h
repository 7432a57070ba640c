#pragma once

#include <atomic>
#include <filesystem>

#include "absl/status/status.h"
#include "server/engine/models/model_repository.h"

namespace kernelwire {

// Loads each saved model among the folders in `directory`, or the one that it is itself. A broken
// folder is logged and passed over; it is an error if none loads, or if the device is lost. Once
// `stopping` is set, no further model is begun.
absl::Status LoadModelDir(const std::filesystem::path& directory, ModelRepository& models,
                          const Executor& executor, const std::atomic<bool>& stopping);

}  // namespace kernelwire
