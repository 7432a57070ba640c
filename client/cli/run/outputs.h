#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cli/arguments.h"
#include "client/cli/signature.h"
#include "client/cpp/host_tensor.h"

namespace kernelwire::cli {

// Whether a file could be made there.
absl::Status CheckWritable(const std::filesystem::path& path);

// The tensors that each file gets.
using OutputFiles = std::map<std::filesystem::path, std::vector<TensorId>>;

// Reads --output, and refuses what could not be written, before a run is spent on it.
absl::StatusOr<OutputFiles> PlanOutputFiles(const Signature& signature, const Arguments& arguments);

// A type that the format lacks is widened to one that holds it exactly, with a note on stderr.
absl::Status WriteOutputFile(const std::filesystem::path& path,
                             std::map<std::string, client::HostTensor> tensors);

// `y: float16 [2, 3] = 1, 2, 3, 4, 5, 6`, cut short if it is long.
std::string Summarize(const std::string& name, const client::HostTensor& tensor);

}  // namespace kernelwire::cli
