#include "server/device/stream_pool.h"

#include <algorithm>
#include <future>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"

namespace kernelwire {
namespace {

// A larger buffer goes back to its pool after the call, where every slot can find it.
constexpr int64_t kMaxKeptBytes = int64_t{16} << 20;
// A buffer is small if it is also at most one part in this many of its pool.
constexpr int64_t kSmallParts = 64;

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
    if (slot.stream->can_capture() && options.replay_cache_entries > 0 &&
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

bool StreamPool::MayOvertake(const MemoryPool& pool, int64_t bytes) const {
  const Gate gate = gate_;
  return gate == Gate::kOpen || (gate == Gate::kSmallOnly &&
                                 bytes <= std::min(kMaxKeptBytes, pool.max_bytes() / kSmallParts));
}

bool StreamPool::GrowFromReserve(Slot& slot, const Needs& needs) {
  if (gate_ == Gate::kClosed || !needs.separate_bytes.empty()) return false;
  return GrowWith(slot, needs, [this](MemoryPool& pool, int64_t bytes) {
    return MayOvertake(pool, bytes) ? pool.AllocateFromReserve(Use::kScratch, bytes) : Buffer();
  });
}

void StreamPool::Grow(Slot& slot, const Needs& needs, std::stop_token cancelled,
                      absl::AnyInvocable<void(absl::Status)> grown) {
  Enter(slot, Slot::State::kAwaitingMemory);
  Post({.slot = &slot,
        .needs = &needs,
        .cancelled = std::move(cancelled),
        .done = [this, &slot, grown = std::move(grown)](const auto& result) mutable {
          Enter(slot, Slot::State::kRunning);
          grown(result.status());
        }});
}

void StreamPool::Allocate(int64_t bytes, std::stop_token cancelled, Allocated allocated) {
  Post({.resident_bytes = bytes, .cancelled = std::move(cancelled), .done = std::move(allocated)});
}

absl::Status StreamPool::Grow(Slot& slot, const Needs& needs) {
  std::packaged_task<absl::Status(absl::Status)> deliver([](auto status) { return status; });
  auto result = deliver.get_future();
  Grow(slot, needs, {}, std::move(deliver));
  return result.get();
}

absl::StatusOr<Buffer> StreamPool::Allocate(int64_t bytes) {
  using Result = absl::StatusOr<Buffer>;
  std::packaged_task<Result(Result)> deliver([](Result buffer) { return buffer; });
  auto result = deliver.get_future();
  Allocate(bytes, {}, std::move(deliver));
  return result.get();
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

void StreamPool::Post(Request request) {
  allocator_.Post([this, request = std::move(request)]() mutable {
    request.on_cancel = std::make_unique<std::stop_callback<std::function<void()>>>(
        request.cancelled, [this] { allocator_.Post([this] { Serve(/*retry_oldest=*/false); }); });
    requests_.push_back(std::move(request));
    Serve(/*retry_oldest=*/false);
  });
}

void StreamPool::Serve(bool retry_oldest) {
  for (auto next = requests_.begin(); next != requests_.end();) {
    const auto request = next++;
    const bool is_oldest = request == requests_.begin();
    std::optional<absl::StatusOr<Buffer>> result;
    if (request->cancelled.stop_requested()) {
      result.emplace(absl::CancelledError("the wait for memory was cancelled"));
    } else if (is_oldest ? retry_oldest || gate_ == Gate::kOpen : gate_ != Gate::kClosed) {
      result = Attempt(*request, is_oldest);
    }
    if (!result) continue;

    if (is_oldest) {
      const absl::MutexLock lock(mutex_);
      gate_ = Gate::kOpen;
    }
    Allocated done = std::move(request->done);
    requests_.erase(request);
    done(*std::move(result));
  }
}

std::optional<absl::StatusOr<Buffer>> StreamPool::Attempt(const Request& request, bool is_oldest) {
  absl::Status refusal;
  const auto allocate = [&](MemoryPool& pool, int64_t bytes) {
    const Use use = request.slot != nullptr ? Use::kScratch : Use::kResident;
    if (!is_oldest) return MayOvertake(pool, bytes) ? pool.Allocate(use, bytes) : Buffer();
    absl::StatusOr<Buffer> buffer = AllocateOrReclaim(pool, use, bytes);
    refusal = buffer.status();
    return buffer.ok() ? *std::move(buffer) : Buffer();
  };
  if (request.slot != nullptr) {
    Enter(*request.slot, Slot::State::kGrowing);
    if (GrowWith(*request.slot, *request.needs, allocate)) return Buffer();
    request.slot->separate.clear();
    Enter(*request.slot, Slot::State::kAwaitingMemory);
  } else if (Buffer buffer = allocate(memory_, request.resident_bytes)) {
    return buffer;
  }
  if (refusal.ok()) return std::nullopt;
  return refusal;
}

absl::StatusOr<Buffer> StreamPool::AllocateOrReclaim(MemoryPool& pool, Use use, int64_t bytes) {
  if (Buffer buffer = pool.Allocate(use, bytes)) return buffer;
  if (bytes > pool.max_bytes()) return OutOfMemory(pool, use, bytes);

  absl::ReleasableMutexLock lock(mutex_);
  const bool is_any_running = running_slots_ > 0;
  if (gate_ == Gate::kOpen) {
    for (Slot& slot : slots_) slot.is_awaited = slot.state == Slot::State::kRunning;
    gate_ = is_any_running ? Gate::kSmallOnly : Gate::kClosed;
  }
  for (Slot& slot : slots_) {
    if (slot.state != Slot::State::kIdle && slot.state != Slot::State::kAwaitingMemory) continue;
    (&pool == &staging_ ? slot.pinned : slot.scratch) = {};
  }
  lock.Release();

  if (Buffer buffer = pool.Allocate(use, bytes)) return buffer;
  if (Buffer buffer = pool.AllocateFromGaps(use, bytes)) return buffer;
  if (is_any_running && pool.WouldFitWithoutScratch(use, bytes)) return Buffer();
  return OutOfMemory(pool, use, bytes);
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
  const bool has_stopped = std::exchange(slot.state, state) == Slot::State::kRunning;
  running_slots_ += (state == Slot::State::kRunning ? 1 : 0) - (has_stopped ? 1 : 0);
  if (!has_stopped || gate_ == Gate::kOpen) return;

  // The end of a call that overtook is no news to the oldest request until the gate has closed.
  if (!std::exchange(slot.is_awaited, false) && gate_ != Gate::kClosed) return;
  if (std::ranges::none_of(slots_, &Slot::is_awaited)) gate_ = Gate::kClosed;
  allocator_.Post([this] { Serve(/*retry_oldest=*/true); });
}

}  // namespace kernelwire
