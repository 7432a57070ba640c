#include "server/app/host.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/strings/str_split.h"
#include "base/portable.h"

namespace kernelwire {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

// Nothing if the file is missing.
std::vector<Words> ReadTable(const fs::path& path, auto separator) {
  std::vector<Words> rows;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    rows.emplace_back() = absl::StrSplit(line, separator);
  }
  return rows;
}

// The `index`th word of a file, if it is a positive number. "max" and -1 stand for no limit.
std::optional<int64_t> ReadLimit(const fs::path& path, int index = 0) {
  std::ifstream file(path);
  int64_t number = 0;
  for (int i = 0; i <= index; ++i) file >> number;
  return file && number > 0 ? std::optional(number) : std::nullopt;
}

void ApplyCgroup(const fs::path& cgroup, Host& host) {
  for (const char* name : {"memory.max", "memory.high", "memory.limit_in_bytes"}) {
    host.memory_bytes = std::min(host.memory_bytes, ReadLimit(cgroup / name).value_or(INT64_MAX));
  }
  const auto apply_quota = [&host](std::optional<int64_t> quota, std::optional<int64_t> period) {
    if (!quota || !period) return;
    host.cores = static_cast<int>(std::min<int64_t>(host.cores, CeilDiv(*quota, *period)));
  };
  apply_quota(ReadLimit(cgroup / "cpu.max"), ReadLimit(cgroup / "cpu.max", 1));
  apply_quota(ReadLimit(cgroup / "cpu.cfs_quota_us"), ReadLimit(cgroup / "cpu.cfs_period_us"));
}

// Whether a line of mountinfo mounts the hierarchy of these controllers, which v2 leaves empty. It
// reads "ID PARENT DEVICE ROOT MOUNT_POINT ... - TYPE SOURCE OPTIONS".
bool Mounts(const Words& mount, std::string_view controllers) {
  if (mount.size() < 10) return false;
  const std::string& type = mount[mount.size() - 3];
  if (controllers.empty()) return type == "cgroup2";
  const Words options = absl::StrSplit(mount.back(), ',');
  return type == "cgroup" &&
         absl::c_linear_search(options, controllers.substr(0, controllers.find(',')));
}

}  // namespace

Host ThisHost() {
  cpu_set_t cores;
  return WithinCgroups(
      {.memory_bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE),
       .cores = sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1},
      "/");
}

Host WithinCgroups(Host machine, const fs::path& root) {
  const std::vector<Words> mounts = ReadTable(root / "proc/self/mountinfo", ' ');
  // Each line reads "ID:CONTROLLERS:PATH".
  for (const Words& membership : ReadTable(root / "proc/self/cgroup", absl::MaxSplits(':', 2))) {
    for (const Words& mount : mounts) {
      if (membership.size() != 3 || !Mounts(mount, membership[1])) continue;
      const fs::path below_mount = fs::path(membership[2]).lexically_relative(mount[3]);
      if (below_mount.empty() || *below_mount.begin() == "..") continue;
      fs::path cgroup = root / fs::path(mount[4]).relative_path();
      ApplyCgroup(cgroup, machine);
      for (const fs::path& child : below_mount) ApplyCgroup(cgroup /= child, machine);
    }
  }
  return machine;
}

}  // namespace kernelwire
