#include "server/device/memory_pool.h"

#include <algorithm>
#include <bit>
#include <iterator>
#include <vector>

#include "base/portable.h"

namespace kernelwire {
namespace {

// What small scratch buffers share, unless that is more than a 32nd of the pool.
constexpr int64_t kSharedSegmentBytes = int64_t{32} << 20;
// Larger scratch is rounded up, so that calls which grow a little each time seldom need a segment.
constexpr int64_t kScratchStepsPerDoubling = 8;
// At most one part in this many of a full slab is a gap.
constexpr int64_t kSlabParts = 16;
// A pool that has to grow first frees its unused segments, if they are over one part in this many
// of its limit. Freeing stalls a GPU and voids its CUDA graphs, so fewer are left alone.
constexpr int64_t kUnusedParts = 16;

}  // namespace

bool Buffer::is_on_host() const { return !data_.get_deleter().pool->device_.has_own_memory(); }

void Buffer::GiveBack::operator()(std::byte* data) const { pool->Free(data); }

MemoryPool::MemoryPool(Device& device, const Options& options)
    : device_(device),
      kind_(options.kind),
      max_bytes_(options.max_bytes),
      max_resident_bytes_(std::min(options.max_resident_bytes, options.max_bytes)),
      is_exact_(options.is_exact) {}

Buffer MemoryPool::Allocate(Use use, int64_t bytes) {
  if (Buffer buffer = AllocateFromReserve(use, bytes)) return buffer;
  if (bytes > max_bytes_) return {};
  bytes = BlockBytes(bytes);
  if (const absl::MutexLock lock(mutex_); !MayUse(use, bytes)) return {};

  const int64_t segment_bytes = SegmentBytes(use, bytes);
  FreeUnusedSegments(use, max_bytes_ / kUnusedParts);
  if (Buffer buffer = AllocateFromNewSegment(use, bytes, segment_bytes)) return buffer;
  FreeUnusedSegments();
  if (Buffer buffer = AllocateFromNewSegment(use, bytes, segment_bytes)) return buffer;
  return AllocateFromNewSegment(use, bytes, bytes);
}

Buffer MemoryPool::AllocateFromReserve(Use use, int64_t bytes) {
  if (bytes > max_bytes_ || is_exact_) return {};
  bytes = BlockBytes(bytes);
  const int64_t bin = use == Use::kScratch ? kScratchBin : SegmentBytes(use, bytes);
  return AllocateFromBins(use, bytes, bin, bin);
}

Buffer MemoryPool::AllocateFromGaps(Use use, int64_t bytes) {
  if (bytes > max_bytes_ || is_exact_) return {};
  return AllocateFromBins(use, BlockBytes(bytes), kScratchBin + 1, max_bytes_);
}

bool MemoryPool::WouldFitWithoutScratch(Use use, int64_t bytes) const {
  if (bytes > max_bytes_) return false;
  bytes = BlockBytes(bytes);
  const absl::MutexLock lock(mutex_);
  if (!MayUse(use, bytes) || !MayReserve(use, bytes)) return false;
  // If the limit had room, it was the device that had none.
  const int64_t spare_bytes = bytes <= unreserved_bytes() ? 0 : unreserved_bytes();
  return bytes <= spare_bytes + AccountOf(Use::kScratch).reserved_bytes;
}

int64_t MemoryPool::free_resident_bytes() const {
  const absl::MutexLock lock(mutex_);
  return std::min(max_resident_bytes_, max_bytes_) - AccountOf(Use::kResident).used_bytes;
}

MemoryPool::Stats MemoryPool::stats() const {
  const absl::MutexLock lock(mutex_);
  return {.reserved_bytes = max_bytes_ - unreserved_bytes(),
          .used_bytes = accounts_[0].used_bytes + accounts_[1].used_bytes,
          .system_allocations = system_allocations_};
}

int64_t MemoryPool::BlockBytes(int64_t bytes) const {
  return RoundUp(std::max<int64_t>(bytes, 1), is_exact_ ? int64_t{1} : kMemoryAlignment);
}

int64_t MemoryPool::SegmentBytes(Use use, int64_t block_bytes) const {
  if (is_exact_) return block_bytes;
  if (use == Use::kResident) {
    const int64_t page_bytes = device_.page_bytes();
    int64_t slab_bytes = RoundUp(block_bytes, page_bytes);
    while (slab_bytes % block_bytes > slab_bytes / kSlabParts) slab_bytes += page_bytes;
    return slab_bytes;
  }
  const int64_t shared_bytes = BlockBytes(std::min(kSharedSegmentBytes, max_bytes_ / 32));
  if (block_bytes <= shared_bytes / 4) return shared_bytes;
  const auto power_of_two = static_cast<int64_t>(std::bit_floor<uint64_t>(block_bytes));
  return RoundUp(block_bytes, power_of_two / kScratchStepsPerDoubling);
}

bool MemoryPool::MayUse(Use use, int64_t block_bytes) const {
  return use == Use::kScratch ||
         AccountOf(use).used_bytes + block_bytes <= BlockBytes(max_resident_bytes_);
}

bool MemoryPool::MayReserve(Use use, int64_t segment_bytes) const {
  return use == Use::kScratch ||
         AccountOf(use).reserved_bytes + segment_bytes <= (max_resident_bytes_ + max_bytes_) / 2;
}

Buffer MemoryPool::AllocateFromBins(Use use, int64_t block_bytes, int64_t first_bin,
                                    int64_t last_bin) {
  const absl::MutexLock lock(mutex_);
  if (!MayUse(use, block_bytes)) return {};
  for (auto fit = free_blocks_.lower_bound({first_bin, block_bytes});
       fit != free_blocks_.end() && fit->bin <= last_bin;
       fit = free_blocks_.lower_bound({fit->bin, block_bytes})) {
    if (fit->size < block_bytes) continue;
    const auto block = blocks_.find(fit->data);
    Unlist(block);
    return Cut(block, use, block_bytes);
  }
  return {};
}

Buffer MemoryPool::AllocateFromNewSegment(Use use, int64_t block_bytes, int64_t segment_bytes) {
  {
    const absl::MutexLock lock(mutex_);
    if (segment_bytes > unreserved_bytes() || !MayReserve(use, segment_bytes)) return {};
    AccountOf(use).reserved_bytes += segment_bytes;
    ++system_allocations_;
  }
  std::byte* segment = device_.Allocate(kind_, segment_bytes);
  const absl::MutexLock lock(mutex_);
  if (segment == nullptr) {
    AccountOf(use).reserved_bytes -= segment_bytes;
    return {};
  }
  const Block whole = {.segment = {segment, segment + segment_bytes},
                       .bin = use == Use::kScratch ? kScratchBin : segment_bytes,
                       .size = segment_bytes};
  return Cut(blocks_.emplace(segment, whole).first, use, block_bytes);
}

void MemoryPool::FreeUnusedSegments(Use use, int64_t allowance_bytes) {
  std::vector<std::byte*> unused;
  {
    const absl::MutexLock lock(mutex_);
    Account& account = AccountOf(use);
    if (account.unused_bytes <= allowance_bytes) return;
    account.reserved_bytes -= account.unused_bytes;
    unused.assign(account.unused_segments.begin(), account.unused_segments.end());
    for (std::byte* segment : unused) {
      const auto block = blocks_.find(segment);
      Unlist(block);
      blocks_.erase(block);
    }
  }
  generation_ += std::ssize(unused);
  for (std::byte* segment : unused) device_.Free(kind_, segment);
}

void MemoryPool::FreeUnusedSegments() {
  for (const Use use : {Use::kScratch, Use::kResident}) FreeUnusedSegments(use, 0);
}

Buffer MemoryPool::Cut(Blocks::iterator block, Use use, int64_t bytes) {
  auto& [data, front] = *block;
  if (front.size > bytes) {
    const Block rest = {.segment = front.segment, .bin = front.bin, .size = front.size - bytes};
    ListAsFree(blocks_.emplace_hint(std::next(block), data + bytes, rest));
  }
  front.size = bytes;
  front.use = use;
  AccountOf(use).used_bytes += bytes;
  return {*this, data, bytes};
}

void MemoryPool::Free(std::byte* data) {
  MarkFree(data);
  if (is_exact_) FreeUnusedSegments();
}

void MemoryPool::MarkFree(std::byte* data) {
  const absl::MutexLock lock(mutex_);
  auto block = blocks_.find(data);
  AccountOf(block->second.use).used_bytes -= block->second.size;

  const auto can_merge = [segment = block->second.segment.data()](Blocks::iterator neighbour) {
    return neighbour->second.is_free && neighbour->second.segment.data() == segment;
  };
  if (const auto next = std::next(block); next != blocks_.end() && can_merge(next)) {
    Unlist(next);
    block->second.size += next->second.size;
    blocks_.erase(next);
  }
  if (block != blocks_.begin() && can_merge(std::prev(block))) {
    Unlist(std::prev(block));
    std::prev(block)->second.size += block->second.size;
    block = std::prev(blocks_.erase(block));
  }
  ListAsFree(block);
}

void MemoryPool::ListAsFree(Blocks::iterator block) {
  auto& [data, listed] = *block;
  listed.is_free = true;
  free_blocks_.insert({listed.bin, listed.size, data});
  if (listed.size != std::ssize(listed.segment)) return;
  AccountOfBin(listed.bin).unused_segments.insert(data);
  AccountOfBin(listed.bin).unused_bytes += listed.size;
}

void MemoryPool::Unlist(Blocks::iterator block) {
  auto& [data, listed] = *block;
  listed.is_free = false;
  free_blocks_.erase({listed.bin, listed.size, data});
  if (listed.size != std::ssize(listed.segment)) return;
  AccountOfBin(listed.bin).unused_segments.erase(data);
  AccountOfBin(listed.bin).unused_bytes -= listed.size;
}

}  // namespace kernelwire
