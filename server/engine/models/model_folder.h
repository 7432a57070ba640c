#pragma once

// The folder of one saved model, which model.proto defines.

#include <filesystem>
#include <map>
#include <string>

#include "absl/status/statusor.h"
#include "kernelwire/v1/model.pb.h"
#include "server/engine/models/weights.h"

namespace kernelwire {

struct ModelFolder {
  v1::SavedModel saved;
  WeightEntries entries;  // Their file stays open, and is read as its chunks go to the device.
  std::map<std::string, std::string> files;
};

bool HoldsModel(const std::filesystem::path& folder);

// While a save replaces the model, this gives all of the old one or all of the new one.
absl::StatusOr<ModelFolder> OpenModelFolder(const std::filesystem::path& folder);

}  // namespace kernelwire
