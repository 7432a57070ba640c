#include "server/device/stream_pool.h"

#include <algorithm>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/memory/memory.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"

namespace kernelwire {
namespace {

// A larger buffer goes back to its pool after the call, where every slot can find it.
constexpr int64_t kMaxKeptBytes = int64_t{16} << 20;

}  // namespace

StreamPool::StreamPool(Device& device, const Options& options)
    : needs_staging_(device.has_own_memory()),
      memory_(device, {.kind = MemoryKind::kDevice,
                       .max_bytes = options.max_memory_bytes,
                       .max_resident_bytes = options.max_resident_bytes,
                       .is_exact = options.exact_allocations}),
      staging_(device, {.kind = MemoryKind::kPinned, .max_bytes = options.max_staging_bytes}),
      slots_(options.slots) {}

absl::StatusOr<std::unique_ptr<StreamPool>> StreamPool::Create(Device& device,
                                                               const Options& options) {
  auto pool = absl::WrapUnique(new StreamPool(device, options));
  for (Slot& slot : pool->slots_) {
    ABSL_ASSIGN_OR_RETURN(slot.stream, device.CreateStream());
    if (slot.stream->can_record() && options.replay_cache_entries > 0 &&
        !options.exact_allocations) {
      slot.replays = std::make_unique<ReplayCache>(
          *slot.stream, options.replay_cache_entries, options.clock,
          [&pool = *pool] { return pool.memory_.generation() + pool.staging_.generation(); });
    }
    pool->Release(slot);
  }
  // Reserves each pool's first segment, so that small calls are warm from the start.
  Slot& first = *pool->TryAcquire();
  ABSL_RETURN_IF_ERROR(pool->Grow(first, {.scratch_bytes = 1, .staging_bytes = 1}));
  pool->Release(first);
  const absl::MutexLock lock(pool->mutex_);
  pool->peak_busy_slots_ = 0;
  return pool;
}

Slot* StreamPool::TryAcquire() {
  const absl::MutexLock lock(mutex_);
  if (idle_.empty()) return nullptr;
  Slot* slot = idle_.back();
  idle_.pop_back();
  SetState(*slot, Slot::State::kRunning);
  peak_busy_slots_ = std::max(peak_busy_slots_, static_cast<int>(slots_.size() - idle_.size()));
  return slot;
}

void StreamPool::Release(Slot& slot) {
  if (slot.scratch.size() > kMaxKeptBytes) slot.scratch = {};
  if (slot.pinned.size() > kMaxKeptBytes) slot.pinned = {};
  slot.separate.clear();
  const absl::MutexLock lock(mutex_);
  SetState(slot, Slot::State::kIdle);
  idle_.push_back(&slot);
}

template <typename Allocator>
bool StreamPool::GrowWith(Slot& slot, const Needs& needs, Allocator allocate) {
  const auto grow = [&allocate](MemoryPool& pool, Buffer& buffer, int64_t bytes) {
    if (buffer.size() >= bytes) return true;
    buffer = {};  // First, so that it can be part of the larger one.
    buffer = allocate(pool, bytes);
    return static_cast<bool>(buffer);
  };
  Buffer& staging = needs_staging_ ? slot.pinned : slot.scratch;
  if (!grow(memory_, slot.scratch, needs.scratch_bytes) ||
      !grow(needs_staging_ ? staging_ : memory_, staging, needs.staging_bytes)) {
    return false;
  }
  slot.staging = {staging.data(), staging.data() + staging.size()};
  return std::ranges::all_of(needs.separate_bytes, [&](int64_t bytes) {
    return grow(memory_, slot.separate.emplace_back(), std::max<int64_t>(bytes, 1));
  });
}

bool StreamPool::GrowFromReserve(Slot& slot, const Needs& needs) {
  if (reclaimers_ > 0 || !needs.separate_bytes.empty()) return false;
  return GrowWith(slot, needs, [](MemoryPool& pool, int64_t bytes) {
    return pool.AllocateFromReserve(Use::kScratch, bytes);
  });
}

void StreamPool::Grow(Slot& slot, const Needs& needs,
                      absl::AnyInvocable<void(absl::Status)> grown) {
  Enter(slot, Slot::State::kAwaitingMemory);
  allocator_.Post(
      [this, &slot, &needs, grown = std::move(grown)]() mutable { grown(Grow(slot, needs)); });
}

absl::Status StreamPool::Grow(Slot& slot, const Needs& needs) {
  Enter(slot, Slot::State::kGrowing);
  absl::Status status;
  GrowWith(slot, needs, [&](MemoryPool& pool, int64_t bytes) {
    absl::StatusOr<Buffer> buffer = Allocate(pool, Use::kScratch, bytes);
    status = buffer.status();
    return buffer.ok() ? *std::move(buffer) : Buffer();
  });
  Enter(slot, Slot::State::kRunning);
  return status;
}

void StreamPool::Allocate(int64_t bytes,
                          absl::AnyInvocable<void(absl::StatusOr<Buffer>)> allocated) {
  allocator_.Post(
      [this, bytes, allocated = std::move(allocated)]() mutable { allocated(Allocate(bytes)); });
}

absl::StatusOr<Buffer> StreamPool::Allocate(int64_t bytes) {
  return Allocate(memory_, Use::kResident, bytes);
}

void StreamPool::Poll() {
  for (const Slot& slot : slots_) slot.stream->Poll();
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

absl::StatusOr<Buffer> StreamPool::Allocate(MemoryPool& pool, Use use, int64_t bytes) {
  if (Buffer buffer = pool.Allocate(use, bytes)) return buffer;
  if (Buffer buffer = bytes <= pool.max_bytes() ? Reclaim(pool, use, bytes) : Buffer()) {
    return buffer;
  }
  return OutOfMemory(pool, use, bytes);
}

Buffer StreamPool::Reclaim(MemoryPool& pool, Use use, int64_t bytes) {
  ++reclaimers_;
  const absl::Cleanup leave = [this] { --reclaimers_; };
  while (true) {
    absl::ReleasableMutexLock lock(mutex_);
    for (Slot& slot : slots_) {
      if (slot.state != Slot::State::kIdle && slot.state != Slot::State::kAwaitingMemory) continue;
      (&pool == &staging_ ? slot.pinned : slot.scratch) = {};
    }
    const bool is_any_running = running_slots_ > 0;
    const auto has_one_stopped = [this, seen = stops_] {
      mutex_.AssertReaderHeld();
      return stops_ != seen;
    };
    lock.Release();

    if (Buffer buffer = pool.Allocate(use, bytes)) return buffer;
    if (Buffer buffer = pool.AllocateFromGaps(use, bytes)) return buffer;
    if (!is_any_running || !pool.WouldFitWithoutScratch(use, bytes)) return {};
    const absl::MutexLock wait(mutex_, absl::Condition(&has_one_stopped));
  }
}

absl::Status StreamPool::OutOfMemory(const MemoryPool& pool, Use use, int64_t bytes) const {
  const bool is_staging = &pool == &staging_;
  const int64_t kept_bytes = pool.max_bytes() - pool.max_resident_bytes();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "out of %s memory: no room for %d bytes beside the %d in use%s; --max_%s_bytes is %d",
      is_staging ? "pinned host" : "device", bytes, pool.stats().used_bytes,
      use == Use::kResident && kept_bytes > 0
          ? absl::StrFormat(" and the %d kept for scratch", kept_bytes)
          : "",
      is_staging ? "staging" : "memory", pool.max_bytes()));
}

void StreamPool::Enter(Slot& slot, Slot::State state) {
  const absl::MutexLock lock(mutex_);
  SetState(slot, state);
}

void StreamPool::SetState(Slot& slot, Slot::State state) {
  if (std::exchange(slot.state, state) == Slot::State::kRunning) {
    --running_slots_;
    ++stops_;
  }
  if (state == Slot::State::kRunning) ++running_slots_;
}

}  // namespace kernelwire
