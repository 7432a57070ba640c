#include "server/app/memory_budget.h"

#include "gtest/gtest.h"

namespace kernelwire {
namespace {

constexpr int64_t kMiB = int64_t{1} << 20;
constexpr int64_t kGiB = int64_t{1} << 30;

DeviceInfo Cpu() { return {.kind = DeviceKind::kCpu}; }
DeviceInfo Gpu() { return {.kind = DeviceKind::kCuda, .memory_bytes = 80'000'000'000}; }

// With every limit reached at once, by the manual's account of each.
int64_t HostBytesOf(const MemoryBudget& budget, const DeviceInfo& device) {
  const int64_t grpc_buffers =
      2 * (budget.max_inflight_bytes + budget.max_message_bytes + 64 * kMiB);
  const int64_t replies = budget.max_inflight_bytes;
  const int64_t plans = 2 * budget.max_bound_plan_bytes + 2 * budget.plan_cache_bytes;
  const int64_t pool =
      device.kind == DeviceKind::kCpu ? budget.max_memory_bytes : budget.max_staging_bytes;
  return grpc_buffers + replies + plans + pool;
}

TEST(MemoryBudgetTest, TheDefaultsTogetherFitTheHostAndLetTheLargestCallThrough) {
  for (const DeviceInfo& device : {Cpu(), Gpu()}) {
    const int64_t least = device.kind == DeviceKind::kCpu ? 300 * kMiB : 2 * kGiB;
    for (int64_t host_bytes = least; host_bytes < 4096 * kGiB; host_bytes += host_bytes / 3) {
      const MemoryBudget budget = WithDefaults({}, host_bytes, device);
      EXPECT_LE(HostBytesOf(budget, device), host_bytes - 128 * kMiB) << host_bytes;
      EXPECT_GT(budget.max_message_bytes, kMiB) << host_bytes;
      EXPECT_GE(budget.max_inflight_bytes, 2 * budget.max_message_bytes) << host_bytes;
      EXPECT_GE(budget.max_staging_bytes, 2 * budget.max_message_bytes) << host_bytes;
    }
  }
}

TEST(MemoryBudgetTest, ALargeHostGetsTheHighestDefaults) {
  const MemoryBudget budget = WithDefaults({}, 1024 * kGiB, Gpu());
  EXPECT_EQ(budget.max_memory_bytes, 72'000'000'000);
  EXPECT_EQ(budget.max_staging_bytes, 8 * kGiB);
  EXPECT_EQ(budget.max_message_bytes, kGiB);
  EXPECT_EQ(budget.max_inflight_bytes, 8 * kGiB);
  EXPECT_EQ(budget.max_bound_plan_bytes, 16 * kGiB);
  EXPECT_EQ(budget.plan_cache_bytes, kGiB);
  EXPECT_EQ(WithDefaults({}, 1024 * kGiB, Cpu()).max_memory_bytes, 768 * kGiB);
}

TEST(MemoryBudgetTest, TheDefaultsMakeRoomForAGivenLimit) {
  const MemoryBudget budget = WithDefaults({.max_memory_bytes = 14 * kGiB}, 16 * kGiB, Cpu());
  EXPECT_EQ(budget.max_memory_bytes, 14 * kGiB);
  EXPECT_LE(HostBytesOf(budget, Cpu()), 16 * kGiB);
}

TEST(MemoryBudgetTest, GivenLimitsBeyondTheHostLeaveTheOthersUsable) {
  EXPECT_GT(WithDefaults({.max_memory_bytes = 99 * kGiB}, 8 * kGiB, Cpu()).max_message_bytes,
            16 * kMiB);
  EXPECT_GE(WithDefaults({.max_message_bytes = kGiB}, 4 * kGiB, Cpu()).max_inflight_bytes,
            2 * kGiB);
}

}  // namespace
}  // namespace kernelwire
