#include <algorithm>
#include <cstdint>
#include <random>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "server/device/memory_pool.h"
#include "server/device/stream_pool.h"
#include "tests/server/device/fake_device.h"
#include "tests/status_is.h"

namespace kernelwire {
namespace {

using ::testing::HasSubstr;

constexpr int64_t kKiB = 1024;
constexpr int64_t kMiB = 1024 * kKiB;

TEST(MemoryPoolTest, ReusesFreedMemoryWithoutAskingTheDevice) {
  FakeDevice device;
  MemoryPool pool(device, MemoryKind::kDevice, kMiB);
  EXPECT_FALSE(pool.AllocateFromReserve(100));
  std::byte* const first = pool.Allocate(100).data();
  EXPECT_EQ(pool.AllocateFromReserve(5000).data(), first);
  EXPECT_EQ(pool.stats().system_allocations, 1);
  EXPECT_EQ(pool.stats().used_bytes, 0);
}

TEST(MemoryPoolTest, RandomBlocksAreAlignedAndDisjointAndMergeAgain) {
  FakeDevice device;
  MemoryPool pool(device, MemoryKind::kDevice, kMiB);
  std::mt19937 random(1);
  std::vector<Buffer> live(32);
  for (int turn = 0; turn < 2000; ++turn) {
    const auto bytes = static_cast<int64_t>(random() % (16 * kKiB));
    Buffer fresh = pool.Allocate(bytes);
    ASSERT_TRUE(fresh);
    ASSERT_GE(fresh.size(), bytes);
    ASSERT_EQ(reinterpret_cast<uintptr_t>(fresh.data()) % kMemoryAlignment, 0);
    ASSERT_TRUE(std::ranges::none_of(live, [&](const Buffer& other) {
      return other.data() < fresh.data() + fresh.size() &&
             fresh.data() < other.data() + other.size();
    }));
    live[random() % live.size()] = std::move(fresh);
  }
  live.clear();
  EXPECT_TRUE(pool.AllocateFromReserve(kMiB));
}

TEST(MemoryPoolTest, StopsAtItsLimitAndRecovers) {
  FakeDevice device;
  MemoryPool pool(device, MemoryKind::kDevice, kMiB);
  EXPECT_FALSE(pool.Allocate(INT64_MAX));
  Buffer most = pool.Allocate(kMiB - kKiB);
  EXPECT_FALSE(pool.Allocate(2 * kKiB));
  most = {};
  EXPECT_TRUE(pool.Allocate(2 * kKiB));
}

TEST(MemoryPoolTest, GivesUnusedSegmentsBackToMakeRoomAndAtItsEnd) {
  constexpr int64_t kSegment = MemoryPool::kSegmentBytes;
  FakeDevice device;
  device.set_capacity_bytes(kSegment + kMiB);
  {
    MemoryPool pool(device, MemoryKind::kDevice, 10 * kSegment);
    Buffer small = pool.Allocate(1);
    EXPECT_FALSE(pool.Allocate(kSegment + kKiB));
    small = {};
    EXPECT_TRUE(pool.Allocate(kSegment + kKiB));
    EXPECT_EQ(pool.stats().reserved_bytes, kSegment + kKiB);
  }
  EXPECT_EQ(device.allocated_bytes(), 0);
}

TEST(MemoryPoolTest, ASmallBufferDoesNotHoldOnToALargeSegment) {
  constexpr int64_t kSegment = MemoryPool::kSegmentBytes;
  FakeDevice device;
  MemoryPool pool(device, MemoryKind::kDevice, 3 * kSegment);
  ASSERT_TRUE(pool.Allocate(kSegment + kMiB));
  const Buffer small = pool.Allocate(1);
  EXPECT_TRUE(pool.Allocate(2 * kSegment));
}

TEST(MemoryPoolTest, BuffersOfJustOverHalfASegmentFillThePool) {
  constexpr int64_t kBytes = MemoryPool::kSegmentBytes / 2 + kMiB;
  FakeDevice device;
  MemoryPool pool(device, MemoryKind::kDevice, 2 * kBytes);
  const Buffer first = pool.Allocate(kBytes);
  EXPECT_TRUE(pool.Allocate(kBytes));
}

class StreamPoolTest : public testing::Test {
 protected:
  FakeDevice device_;
  std::unique_ptr<StreamPool> pool_ = *StreamPool::Create(
      device_, {.slots = 2, .max_memory_bytes = kMiB, .max_staging_bytes = kMiB});
};

TEST_F(StreamPoolTest, LendsEachSlotOnceAndTheWarmOneFirst) {
  Slot* first = pool_->TryAcquire();
  Slot* second = pool_->TryAcquire();
  EXPECT_NE(first, second);
  EXPECT_EQ(pool_->TryAcquire(), nullptr);
  pool_->Release(*first);
  pool_->Release(*second);
  EXPECT_EQ(pool_->TryAcquire(), second);
  EXPECT_EQ(pool_->stats().busy_slots, 1);
  EXPECT_EQ(pool_->stats().peak_busy_slots, 2);
}

TEST_F(StreamPoolTest, TakesScratchFromIdleSlotsButNotFromBusyOnes) {
  Slot* slot = pool_->TryAcquire();
  ASSERT_TRUE(pool_->GrowFromReserve(*slot, {.scratch_bytes = 900 * kKiB}));
  EXPECT_THAT(pool_->Allocate(500 * kKiB).status(),
              StatusIs(absl::StatusCode::kResourceExhausted, HasSubstr("--max_memory_bytes")));
  pool_->Release(*slot);
  EXPECT_TRUE(pool_->Allocate(500 * kKiB).ok());
}

TEST_F(StreamPoolTest, NamesTheStagingLimit) {
  EXPECT_THAT(pool_->Grow(*pool_->TryAcquire(), {.staging_bytes = 2 * kMiB}),
              StatusIs(absl::StatusCode::kResourceExhausted, HasSubstr("--max_staging_bytes")));
}

}  // namespace
}  // namespace kernelwire
