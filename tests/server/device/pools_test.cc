#include <algorithm>
#include <chrono>
#include <cstdint>
#include <future>
#include <random>
#include <stop_token>
#include <utility>
#include <vector>

#include "base/portable.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "server/device/memory_pool.h"
#include "server/device/stream_pool.h"
#include "tests/support/fake_device.h"
#include "tests/support/status_is.h"

namespace kernelwire {
namespace {

using ::testing::HasSubstr;

constexpr int64_t kKiB = 1024;
constexpr int64_t kMiB = 1024 * kKiB;
constexpr int64_t kGiB = 1024 * kMiB;
constexpr auto kScratch = MemoryPool::Use::kScratch;
constexpr auto kResident = MemoryPool::Use::kResident;

// Hands out addresses with no memory behind them, in a GPU's pages.
class AddressDevice final : public Device {
 public:
  const DeviceInfo& info() const override { return info_; }
  bool needs_polling() const override { return true; }
  int64_t page_bytes() const override { return 2 * kMiB; }

  std::byte* Allocate(MemoryKind /*kind*/, int64_t bytes) override {
    next_address_ += RoundUp(std::exchange(last_bytes_, bytes), page_bytes());
    return reinterpret_cast<std::byte*>(next_address_);
  }
  void Free(MemoryKind /*kind*/, std::byte* /*data*/) override {}
  absl::StatusOr<std::unique_ptr<Stream>> CreateStream() override {
    return absl::UnimplementedError("no streams");
  }

 private:
  DeviceInfo info_ = {.kind = DeviceKind::kCuda};
  int64_t next_address_ = kGiB;
  int64_t last_bytes_ = 0;
};

std::vector<Buffer> Fill(MemoryPool& pool, int64_t bytes) {
  std::vector<Buffer> buffers;
  while (Buffer buffer = pool.Allocate(kResident, bytes)) buffers.push_back(std::move(buffer));
  return buffers;
}

TEST(MemoryPoolTest, ReusesFreedMemoryWithoutAskingTheDevice) {
  FakeDevice device;
  MemoryPool pool(device, {.max_bytes = kMiB});
  EXPECT_FALSE(pool.AllocateFromReserve(kScratch, 100));
  std::byte* const first = pool.Allocate(kScratch, 100).data();
  EXPECT_EQ(pool.AllocateFromReserve(kScratch, 5000).data(), first);
  EXPECT_EQ(pool.stats().system_allocations, 1);
  EXPECT_EQ(pool.stats().used_bytes, 0);
}

TEST(MemoryPoolTest, RandomBlocksAreAlignedAndDisjointAndMergeAgain) {
  FakeDevice device;
  MemoryPool pool(device, {.max_bytes = 2 * kMiB});
  std::mt19937 random(1);
  std::vector<Buffer> live(32);
  for (int turn = 0; turn < 2000; ++turn) {
    const auto bytes = static_cast<int64_t>(random() % (16 * kKiB));
    Buffer fresh = pool.Allocate(random() % 2 == 0 ? kScratch : kResident, bytes);
    ASSERT_TRUE(fresh);
    ASSERT_GE(fresh.size(), bytes);
    ASSERT_EQ(reinterpret_cast<uintptr_t>(fresh.data()) % kMemoryAlignment, 0);
    ASSERT_TRUE(std::ranges::none_of(live, [&](const Buffer& other) {
      return other.data() < fresh.data() + fresh.size() &&
             fresh.data() < other.data() + other.size();
    }));
    live[random() % live.size()] = std::move(fresh);
    ASSERT_EQ(pool.stats().reserved_bytes, device.allocated_bytes());
  }
  live.clear();
  EXPECT_TRUE(pool.Allocate(kScratch, 2 * kMiB));
}

TEST(MemoryPoolTest, StopsAtItsLimitAndRecovers) {
  FakeDevice device;
  MemoryPool pool(device, {.max_bytes = kMiB});
  EXPECT_FALSE(pool.Allocate(kResident, INT64_MAX));
  Buffer most = pool.Allocate(kResident, kMiB - kKiB);
  EXPECT_FALSE(pool.Allocate(kResident, 2 * kKiB));
  most = {};
  EXPECT_TRUE(pool.Allocate(kResident, 2 * kKiB));
}

TEST(MemoryPoolTest, GivesUnusedSegmentsBackToMakeRoomAndAtItsEnd) {
  FakeDevice device;
  device.set_capacity_bytes(33 * kMiB);
  {
    MemoryPool pool(device, {.max_bytes = kGiB});
    Buffer small = pool.Allocate(kScratch, 1);
    EXPECT_FALSE(pool.Allocate(kResident, 2 * kMiB));
    small = {};
    EXPECT_TRUE(pool.Allocate(kResident, 2 * kMiB));
    EXPECT_EQ(pool.stats().reserved_bytes, 2 * kMiB);
  }
  EXPECT_EQ(device.allocated_bytes(), 0);
}

TEST(MemoryPoolTest, ASmallTensorDoesNotHoldOnToALargeSegment) {
  for (const auto use : {kScratch, kResident}) {
    AddressDevice device;
    MemoryPool pool(device, {.max_bytes = kGiB});
    ASSERT_TRUE(pool.Allocate(use, 600 * kMiB));
    const Buffer small = pool.Allocate(kResident, 1);
    EXPECT_TRUE(pool.Allocate(kResident, kGiB - 2 * kMiB));
  }
}

TEST(MemoryPoolTest, BuffersThatKeepGrowingLeaveFewSegmentsBehind) {
  for (const auto use : {kScratch, kResident}) {
    AddressDevice device;
    MemoryPool pool(device, {.max_bytes = kGiB});
    for (int64_t bytes = 33 * kMiB; bytes < 66 * kMiB; bytes += 64 * kKiB) {
      ASSERT_TRUE(pool.Allocate(use, bytes));
      ASSERT_LT(pool.stats().reserved_bytes, 4 * bytes);
    }
    if (use == kScratch) {
      EXPECT_LT(pool.stats().system_allocations, 12);
    }
  }
}

TEST(MemoryPoolTest, ARoundOfMixedSizesStopsAskingTheDevice) {
  AddressDevice device;
  MemoryPool pool(device, {.max_bytes = 16 * kGiB});
  const auto allocations_after_a_round = [&pool] {
    for (const int64_t bytes : {kKiB, 3 * kMiB, 50 * kMiB, 400 * kMiB, 9 * kMiB}) {
      const Buffer output = pool.Allocate(kResident, bytes);
      const Buffer first = pool.Allocate(kScratch, 5 * bytes);
      EXPECT_TRUE(output && first && pool.Allocate(kScratch, bytes));
    }
    return pool.stats().system_allocations;
  };
  const int64_t cold = allocations_after_a_round();
  EXPECT_EQ(allocations_after_a_round(), cold);
}

TEST(MemoryPoolTest, ScatteredSurvivorsLeaveRoomForALargeBuffer) {
  for (const int64_t bytes : {100 * kKiB, kMiB, 3 * kMiB, 7 * kMiB}) {
    AddressDevice device;
    MemoryPool pool(device, {.max_bytes = kGiB});
    std::vector<Buffer> buffers = Fill(pool, bytes);
    for (int64_t i = 0; i < std::ssize(buffers); ++i) {
      if (i % (32 * kMiB / bytes) != 0) buffers[i] = {};
    }
    EXPECT_TRUE(pool.Allocate(kResident, 400 * kMiB)) << bytes;
  }
}

TEST(MemoryPoolTest, TensorsOfAnySizeFillThePoolAndLeaveScratch) {
  for (int64_t bytes = 300 * kKiB; bytes < 100 * kMiB; bytes += bytes / 7) {
    AddressDevice device;
    MemoryPool pool(device, {.max_bytes = 10 * kGiB, .max_resident_bytes = 10 * kGiB / 100 * 95});
    const std::vector<Buffer> buffers = Fill(pool, bytes);
    EXPECT_GT(pool.stats().used_bytes, 9 * kGiB) << bytes;
    EXPECT_LE(pool.stats().used_bytes, pool.max_resident_bytes() + kMemoryAlignment) << bytes;
    EXPECT_TRUE(pool.Allocate(kScratch, kGiB / 4)) << bytes;
  }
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

TEST_F(StreamPoolTest, TakesScratchFromIdleSlots) {
  Slot& slot = *pool_->TryAcquire();
  ASSERT_TRUE(pool_->Grow(slot, {.scratch_bytes = 900 * kKiB}).ok());
  pool_->Release(slot);
  EXPECT_TRUE(pool_->Allocate(500 * kKiB).ok());
}

// One call runs with most of the memory, and a second waits for it.
class MemoryWaitTest : public testing::Test {
 protected:
  MemoryWaitTest() {
    EXPECT_TRUE(pool_->Grow(running_, most_).ok());
    waiter_ = StartGrowing(waiting_, most_, cancel_.get_token());
    EXPECT_TRUE(IsWaiting(waiter_));
  }

  std::future<absl::Status> StartGrowing(Slot& slot, const StreamPool::Needs& needs,
                                         std::stop_token cancelled = {}) {
    std::promise<absl::Status> grown;
    std::future<absl::Status> result = grown.get_future();
    pool_->Grow(
        slot, needs, std::move(cancelled),
        [grown = std::move(grown)](const auto& status) mutable { grown.set_value(status); });
    return result;
  }

  bool IsWaiting(const std::future<absl::Status>& result) {
    // A cancelled request ends at once, but after all that the pool's thread had to do.
    std::stop_source cancelled;
    cancelled.request_stop();
    std::promise<void> ended;
    const std::future<void> end = ended.get_future();
    pool_->Allocate(
        1, cancelled.get_token(),
        [ended = std::move(ended)](const auto& /*buffer*/) mutable { ended.set_value(); });
    end.wait();
    return result.wait_for(std::chrono::seconds(0)) == std::future_status::timeout;
  }

  const StreamPool::Needs most_ = {.scratch_bytes = 900 * kKiB};
  const StreamPool::Needs little_ = {.scratch_bytes = kKiB};
  FakeDevice device_;
  std::unique_ptr<StreamPool> pool_ = *StreamPool::Create(
      device_, {.slots = 4, .max_memory_bytes = kMiB, .max_staging_bytes = kMiB});
  Slot& running_ = *pool_->TryAcquire();
  Slot& waiting_ = *pool_->TryAcquire();
  std::stop_source cancel_;
  std::future<absl::Status> waiter_;
};

TEST_F(MemoryWaitTest, ALargeCallQueuesBehindItAlthoughItWouldFit) {
  const StreamPool::Needs large = {.scratch_bytes = 32 * kKiB};
  Slot& slot = *pool_->TryAcquire();
  EXPECT_FALSE(pool_->GrowFromReserve(slot, large));
  std::future<absl::Status> later = StartGrowing(slot, large);
  EXPECT_TRUE(IsWaiting(later));
  pool_->Release(running_);
  EXPECT_TRUE(waiter_.get().ok());
  EXPECT_TRUE(later.get().ok());
}

TEST_F(MemoryWaitTest, EndsWhenItIsCancelledAndLetsTheNextGo) {
  const StreamPool::Needs large = {.scratch_bytes = 32 * kKiB};
  std::future<absl::Status> later = StartGrowing(*pool_->TryAcquire(), large);
  cancel_.request_stop();
  EXPECT_TRUE(absl::IsCancelled(waiter_.get()));
  EXPECT_TRUE(later.get().ok());
}

TEST_F(MemoryWaitTest, SmallCallsAndTensorsOvertakeIt) {
  Slot& slot = *pool_->TryAcquire();
  EXPECT_TRUE(pool_->Grow(slot, little_).ok());
  EXPECT_TRUE(pool_->GrowFromReserve(slot, little_));
  EXPECT_TRUE(pool_->Allocate(kKiB).ok());
  EXPECT_TRUE(IsWaiting(waiter_));
  pool_->Release(running_);
  EXPECT_TRUE(waiter_.get().ok());
}

TEST_F(MemoryWaitTest, SmallCallsCannotStarveACallThatNeedsAllTheMemory) {
  cancel_.request_stop();
  waiter_.wait();
  const StreamPool::Needs all = {.scratch_bytes = kMiB};
  std::future<absl::Status> greedy = StartGrowing(*pool_->TryAcquire(), all);
  ASSERT_TRUE(IsWaiting(greedy));
  Slot& overtaking = *pool_->TryAcquire();
  ASSERT_TRUE(pool_->Grow(overtaking, little_).ok());

  pool_->Release(running_);
  pool_->Release(waiting_);
  EXPECT_TRUE(IsWaiting(greedy));
  EXPECT_FALSE(pool_->GrowFromReserve(overtaking, little_));
  pool_->Release(overtaking);
  EXPECT_TRUE(greedy.get().ok());
}

TEST_F(StreamPoolTest, NobodyWaitsForRoomThatRunningCallsCannotGive) {
  const absl::StatusOr<Buffer> resident = pool_->Allocate(600 * kKiB);
  ASSERT_TRUE(pool_->Grow(*pool_->TryAcquire(), {.scratch_bytes = 100 * kKiB}).ok());
  EXPECT_THAT(pool_->Grow(*pool_->TryAcquire(), {.scratch_bytes = 500 * kKiB}),
              StatusIs(absl::StatusCode::kResourceExhausted, HasSubstr("--max_memory_bytes")));
}

TEST(CpuStreamPoolTest, StagesInItsScratchWithinTheLimit) {
  const std::unique_ptr<Device> cpu = OpenCpuDevice(1);
  const auto pool = *StreamPool::Create(*cpu, {.slots = 1, .max_memory_bytes = kMiB});
  Slot& slot = *pool->TryAcquire();
  ASSERT_TRUE(pool->Grow(slot, {.scratch_bytes = kMiB, .staging_bytes = kMiB}).ok());
  EXPECT_EQ(slot.staging.data(), slot.scratch.data());
  EXPECT_EQ(pool->staging().stats().reserved_bytes, 0);
  EXPECT_THAT(pool->Grow(slot, {.staging_bytes = 2 * kMiB}),
              StatusIs(absl::StatusCode::kResourceExhausted, HasSubstr("--max_memory_bytes")));
}

TEST_F(StreamPoolTest, NamesTheStagingLimit) {
  EXPECT_THAT(pool_->Grow(*pool_->TryAcquire(), {.staging_bytes = 2 * kMiB}),
              StatusIs(absl::StatusCode::kResourceExhausted, HasSubstr("--max_staging_bytes")));
}

}  // namespace
}  // namespace kernelwire
