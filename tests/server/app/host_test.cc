#include "server/app/host.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"

namespace kernelwire {
namespace {

constexpr int64_t kGiB = int64_t{1} << 30;
constexpr Host kMachine = {.memory_bytes = 64 * kGiB, .cores = 32};

class CgroupTest : public testing::Test {
 protected:
  void TearDown() override { std::filesystem::remove_all(root_); }

  void Write(std::string_view path, std::string_view text) {
    std::filesystem::create_directories((root_ / path).parent_path());
    std::ofstream(root_ / path) << text << '\n';
  }
  void MountVersion2(std::string_view cgroup) {
    Write("proc/self/mountinfo",
          "21 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
          "30 21 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate");
    Write("proc/self/cgroup", absl::StrCat("0::", cgroup));
  }
  Host Read() const { return WithinCgroups(kMachine, root_); }

 private:
  const std::filesystem::path root_ = absl::StrCat(testing::TempDir(), "cgroups-", getpid());
};

TEST_F(CgroupTest, WithoutCgroupsTheMachineIsTheHost) { EXPECT_EQ(Read(), kMachine); }

TEST_F(CgroupTest, AContainersLimitsApplyAndAPartOfACoreCountsAsOne) {
  MountVersion2("/");
  Write("sys/fs/cgroup/memory.max", "2147483648");
  Write("sys/fs/cgroup/cpu.max", "250000 100000");
  EXPECT_EQ(Read(), (Host{2 * kGiB, 3}));
}

TEST_F(CgroupTest, TheTightestAncestorCounts) {
  MountVersion2("/pods/pod:1/server");
  Write("sys/fs/cgroup/pods/memory.max", "8589934592");
  Write("sys/fs/cgroup/pods/cpu.max", "50000 100000");
  Write("sys/fs/cgroup/pods/pod:1/memory.high", "4294967296");
  Write("sys/fs/cgroup/pods/pod:1/server/memory.max", "max");
  Write("sys/fs/cgroup/pods/pod:1/server/cpu.max", "max 100000");
  Write("sys/fs/cgroup/pods/other/memory.max", "1024");
  EXPECT_EQ(Read(), (Host{4 * kGiB, 1}));
}

TEST_F(CgroupTest, LimitsBeyondTheMachineChangeNothing) {
  MountVersion2("/");
  Write("sys/fs/cgroup/memory.max", "1099511627776");
  Write("sys/fs/cgroup/cpu.max", "6400000 100000");
  EXPECT_EQ(Read(), kMachine);
}

TEST_F(CgroupTest, Version1MountsEachControllerAndMayShowOnlyTheContainersPart) {
  Write("proc/self/mountinfo",
        "40 36 0:36 /docker/abc /sys/fs/cgroup/memory ro - cgroup cgroup rw,memory\n"
        "41 36 0:37 / /sys/fs/cgroup/cpu,cpuacct ro - cgroup cgroup rw,cpu,cpuacct");
  Write("proc/self/cgroup", "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/");
  Write("sys/fs/cgroup/memory/memory.limit_in_bytes", "1073741824");
  Write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1");
  Write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000");
  Write("sys/fs/cgroup/cpu,cpuacct/docker/abc/cpu.cfs_quota_us", "400000");
  Write("sys/fs/cgroup/cpu,cpuacct/docker/abc/cpu.cfs_period_us", "100000");
  EXPECT_EQ(Read(), (Host{kGiB, 4}));
}

}  // namespace
}  // namespace kernelwire
