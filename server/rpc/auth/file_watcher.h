#pragma once

#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"

namespace kernelwire {

// The bytes of each of some files, or why it cannot be read.
using FileContents = std::vector<absl::StatusOr<std::string>>;

FileContents ReadFiles(const std::vector<std::string>& paths);

// A thread that reads the files every second, and calls `on_change` when they differ from what is
// `known` and have stopped changing. If one is a pipe, which can be read only once, it does
// nothing.
std::jthread WatchFiles(std::vector<std::string> paths, FileContents known,
                        std::function<void(const FileContents&)> on_change);

}  // namespace kernelwire
