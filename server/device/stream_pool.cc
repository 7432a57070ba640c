#include "server/device/stream_pool.h"

#include <algorithm>

#include "absl/memory/memory.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"

namespace kernelwire {
namespace {

// A larger buffer goes back to its pool after the call, where every slot can find it.
constexpr int64_t kMaxKeptBytes = int64_t{16} << 20;

bool GrowFromReserveOf(MemoryPool& pool, Buffer& buffer, int64_t bytes) {
  if (buffer.size() >= bytes) return true;
  buffer = {};  // First, so that it can be part of the larger one.
  buffer = pool.AllocateFromReserve(bytes);
  return static_cast<bool>(buffer);
}

}  // namespace

StreamPool::StreamPool(Device& device, const Options& options)
    : memory_(device, MemoryKind::kDevice, options.max_memory_bytes, options.exact_allocations),
      staging_(device, MemoryKind::kPinned, options.max_staging_bytes),
      slots_(options.slots) {}

absl::StatusOr<std::unique_ptr<StreamPool>> StreamPool::Create(Device& device,
                                                               const Options& options) {
  auto pool = absl::WrapUnique(new StreamPool(device, options));
  for (Slot& slot : pool->slots_) {
    ABSL_ASSIGN_OR_RETURN(slot.lane, device.CreateLane());
    if (slot.lane->can_record() && options.replay_cache_entries > 0 && !options.exact_allocations) {
      slot.replays = std::make_unique<ReplayCache>(
          *slot.lane, options.replay_cache_entries, options.clock,
          [&pool = *pool] { return pool.memory_.generation() + pool.staging_.generation(); });
    }
    pool->Release(slot);
  }
  // Reserves each pool's first segment, so that small calls are warm from the start.
  ABSL_RETURN_IF_ERROR(pool->Grow(pool->slots_.back(), {.scratch_bytes = 1, .staging_bytes = 1}));
  return pool;
}

Slot* StreamPool::TryAcquire() {
  const absl::MutexLock lock(mutex_);
  if (idle_.empty()) return nullptr;
  Slot* slot = idle_.back();
  idle_.pop_back();
  peak_busy_slots_ = std::max(peak_busy_slots_, static_cast<int>(slots_.size() - idle_.size()));
  return slot;
}

void StreamPool::Release(Slot& slot) {
  if (slot.scratch.size() > kMaxKeptBytes) slot.scratch = {};
  if (slot.staging.size() > kMaxKeptBytes) slot.staging = {};
  slot.separate.clear();
  const absl::MutexLock lock(mutex_);
  idle_.push_back(&slot);
}

absl::Status StreamPool::Grow(Slot& slot, const Needs& needs) {
  if (!GrowFromReserveOf(memory_, slot.scratch, needs.scratch_bytes)) {
    ABSL_ASSIGN_OR_RETURN(slot.scratch, Allocate(memory_, needs.scratch_bytes));
  }
  if (!GrowFromReserveOf(staging_, slot.staging, needs.staging_bytes)) {
    ABSL_ASSIGN_OR_RETURN(slot.staging, Allocate(staging_, needs.staging_bytes));
  }
  for (const int64_t bytes : needs.separate_bytes) {
    ABSL_ASSIGN_OR_RETURN(slot.separate.emplace_back(), Allocate(memory_, bytes));
  }
  return absl::OkStatus();
}

bool StreamPool::GrowFromReserve(Slot& slot, const Needs& needs) {
  return needs.separate_bytes.empty() &&
         GrowFromReserveOf(memory_, slot.scratch, needs.scratch_bytes) &&
         GrowFromReserveOf(staging_, slot.staging, needs.staging_bytes);
}

void StreamPool::Poll() {
  for (const Slot& slot : slots_) slot.lane->Poll();
}

StreamPool::Stats StreamPool::stats() const {
  ReplayCache::Stats replays;
  for (const Slot& slot : slots_) {
    if (slot.replays) slot.replays->AddTo(replays);
  }
  const absl::MutexLock lock(mutex_);
  return {.slots = static_cast<int>(slots_.size()),
          .busy_slots = static_cast<int>(slots_.size() - idle_.size()),
          .peak_busy_slots = peak_busy_slots_,
          .replays = replays};
}

absl::StatusOr<Buffer> StreamPool::Allocate(MemoryPool& pool, int64_t bytes) {
  if (Buffer buffer = pool.Allocate(bytes)) return buffer;
  const bool is_staging = &pool == &staging_;
  if (bytes <= pool.max_bytes()) {
    {
      const absl::MutexLock lock(mutex_);
      for (Slot* slot : idle_) (is_staging ? slot->staging : slot->scratch) = {};
    }
    if (Buffer buffer = pool.Allocate(bytes)) return buffer;
  }
  return absl::ResourceExhaustedError(absl::StrFormat(
      "out of %s memory: no room for %d bytes beside the %d in use; --max_%s_bytes is %d",
      is_staging ? "pinned host" : "device", bytes, pool.stats().used_bytes,
      is_staging ? "staging" : "memory", pool.max_bytes()));
}

}  // namespace kernelwire
