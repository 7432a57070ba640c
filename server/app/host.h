#pragma once

#include <cstdint>
#include <filesystem>

namespace kernelwire {

// What the process may use.
struct Host {
  int64_t memory_bytes = 0;
  int cores = 1;

  friend bool operator==(const Host&, const Host&) = default;
};

// The machine's memory and the cores of the process's affinity mask, within its cgroups' limits.
Host ThisHost();

// `machine`, lowered to the memory limits and CPU quotas of the process's cgroups (v1 or v2) and of
// their ancestors. `root` is where /proc and the cgroup mounts are found.
Host WithinCgroups(Host machine, const std::filesystem::path& root);

}  // namespace kernelwire
