#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "client/cli/arguments.h"

namespace kernelwire::cli {

// Each prints its results to stdout and its notes to stderr.
absl::Status Validate(const Arguments& arguments);
absl::Status Explain(const Arguments& arguments);
absl::Status Info(const Arguments& arguments);
absl::Status Run(const Arguments& arguments);
absl::Status Load(const Arguments& arguments);
absl::Status Generate(const Arguments& arguments);
absl::Status LoadModel(const Arguments& arguments);
absl::Status UnloadModel(const Arguments& arguments);

// The devices that `explain --target` plans for.
std::vector<std::string> ExplainTargets();

}  // namespace kernelwire::cli
