#pragma once

#include <filesystem>

#include "absl/status/statusor.h"
#include "kernelwire/v1/graph.pb.h"

namespace kernelwire {

// Reads a graph in Protobuf's JSON, text or binary format, told apart by content. It does not
// validate it. The error for a broken file gives the place and the cause.
absl::StatusOr<v1::Graph> ReadGraphFile(const std::filesystem::path& path);

}  // namespace kernelwire
