#pragma once

#include <atomic>
#include <filesystem>
#include <string_view>

#include "absl/status/status.h"
#include "server/engine/models/model_loader.h"
#include "server/engine/models/model_repository.h"

// A model directory holds saved models as its folders, or is one itself. Both functions block.

namespace kernelwire {

// Loads every model. A broken folder is logged and passed over; it is an error if none loads, or if
// the device is lost. Once `stopping` is set, no further model is begun.
absl::Status LoadModelDir(const std::filesystem::path& directory, ModelLoader& loader,
                          ModelRepository& models, const std::atomic<bool>& stopping);

// Loads the one that a client has named.
absl::Status LoadFromModelDir(const std::filesystem::path& directory, std::string_view name,
                              ModelLoader& loader, ModelRepository& models);

}  // namespace kernelwire
