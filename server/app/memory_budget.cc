#include "server/app/memory_budget.h"

#include <algorithm>
#include <array>

#include "server/engine/admission/limits.h"

namespace kernelwire {
namespace {

constexpr int64_t kMiB = int64_t{1} << 20;
constexpr int64_t kGiB = int64_t{1} << 30;

// What no limit counts: code, stacks, the margin of gRPC's buffers, and on a GPU, CUDA's libraries.
constexpr int64_t kCpuProcessBytes = 256 * kMiB;
constexpr int64_t kCudaProcessBytes = 1280 * kMiB;

// One limit's claim on the host's memory.
struct Claim {
  int64_t MemoryBudget::* limit;
  int64_t copies;  // The bytes of host memory that each byte of the limit can take.
  int64_t weight;  // Its share, relative to the other limits.
  int64_t max_default;
};

}  // namespace

MemoryBudget WithDefaults(MemoryBudget given, int64_t host_bytes, const DeviceInfo& device) {
  constexpr Limits kMost;
  const bool is_gpu = device.kind == DeviceKind::kCuda;
  // The pool comes last, since it gets what the others leave.
  const auto claims = std::to_array<Claim>({
      // gRPC's buffers hold twice the sum of the first two. Replies lie outside them.
      {&MemoryBudget::max_message_bytes, 2, 4, kMost.max_message_bytes},
      {&MemoryBudget::max_inflight_bytes, 3, 8, kMost.max_inflight_bytes},
      // Counted twice: ExecuteStream pins as many plans again, and the graph registry may grow as
      // large as the plan cache.
      {&MemoryBudget::max_bound_plan_bytes, 2, 3, kMost.max_bound_plan_bytes},
      {&MemoryBudget::plan_cache_bytes, 2, 1, kMost.plan_cache_bytes},
      is_gpu ? Claim{&MemoryBudget::max_staging_bytes, 1, 20, 8 * kGiB}
             : Claim{&MemoryBudget::max_memory_bytes, 1, 60, host_bytes / 4 * 3},
  });

  int64_t free_bytes = host_bytes - (is_gpu ? kCudaProcessBytes : kCpuProcessBytes);
  int64_t weights = 0;
  for (const Claim& claim : claims) {
    free_bytes -= claim.copies * (given.*claim.limit);
    if (given.*claim.limit == 0) weights += claim.copies * claim.weight;
  }
  // Where the given limits alone pass the host's memory, the others must still let calls through.
  free_bytes = std::max(free_bytes, host_bytes / 16);

  MemoryBudget budget = given;
  for (const Claim& claim : claims) {
    if (given.*claim.limit != 0) continue;
    budget.*claim.limit = std::min(free_bytes / weights * claim.weight, claim.max_default);
    free_bytes -= claim.copies * (budget.*claim.limit);
    weights -= claim.copies * claim.weight;
  }

  // Whoever asks for large messages needs room for a request and its reply, in flight and staged.
  for (const auto limit : {&MemoryBudget::max_inflight_bytes, &MemoryBudget::max_staging_bytes}) {
    if (given.*limit == 0) budget.*limit = std::max(budget.*limit, 2 * given.max_message_bytes);
  }
  if (is_gpu && given.max_memory_bytes == 0) {
    budget.max_memory_bytes = device.memory_bytes / 100 * 90;
  }
  // The CPU device stages nothing outside its own pool.
  if (!is_gpu && given.max_staging_bytes == 0) budget.max_staging_bytes = budget.max_memory_bytes;
  return budget;
}

}  // namespace kernelwire
