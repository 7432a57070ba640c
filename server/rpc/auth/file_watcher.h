#pragma once

#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"

namespace kernelwire {

// For each path, the file's bytes or why it cannot be read.
using FileContents = std::vector<absl::StatusOr<std::string>>;

FileContents ReadFiles(const std::vector<std::string>& paths);

// Starts a thread that reads the files every second, and calls `on_change` when they differ from
// `known` and have stopped changing. Starts none if a file is a pipe, which can be read only once.
std::jthread WatchFiles(std::vector<std::string> paths, FileContents known,
                        std::function<void(const FileContents&)> on_change);

}  // namespace kernelwire
