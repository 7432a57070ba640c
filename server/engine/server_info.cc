#include "server/engine/engine.h"

namespace kernelwire {

absl::StatusOr<v1::GetServerInfoResponse> Engine::GetServerInfo(
    const Caller& caller, const v1::GetServerInfoRequest& /*request*/) {
  v1::GetServerInfoResponse info;
  info.set_version(options_.version);
  info.set_tenant(caller.tenant);

  v1::GetServerInfoResponse::Device& device = *info.mutable_device();
  device.set_kind(executor_.device().kind == DeviceKind::kCpu ? "cpu" : "cuda");
  device.set_name(executor_.device().name);
  device.set_compute_capability(executor_.device().compute_capability);
  device.set_memory_bytes(executor_.device().memory_bytes);

  auto& limits = *info.mutable_limits();
  for (const LimitFlag& flag : kLimitFlags) limits[flag.name] = options_.limits.*flag.limit;
  limits["max_memory_bytes"] = options_.pool.max_memory_bytes;
  limits["max_staging_bytes"] = options_.pool.max_staging_bytes;
  limits["streams"] = options_.pool.slots;
  limits["replay_cache_entries"] = options_.pool.replay_cache_entries;
  limits["max_batch_launches"] = options_.models.max_batch_launches;

  const MemoryPool::Stats pooled = executor_.pool().memory().stats();
  const LeaseTable::Stats leased = tensors_.leases().stats();
  v1::GetServerInfoResponse::Memory& memory = *info.mutable_memory();
  memory.set_reserved_bytes(pooled.reserved_bytes);
  memory.set_used_bytes(pooled.used_bytes);
  memory.set_resident_bytes(tensors_.resident_bytes().used());
  memory.set_tenant_resident_bytes(tensors_.resident_bytes().used(caller.tenant));
  memory.set_inflight_bytes(admission_.inflight_bytes());
  memory.set_resident_tensors(leased.tensors);
  memory.set_leases(leased.leases);
  memory.set_system_allocations(pooled.system_allocations +
                                executor_.pool().staging().stats().system_allocations);

  const PlanCache::Stats plans = plans_.stats();
  v1::GetServerInfoResponse::PlanCache& cache = *info.mutable_plan_cache();
  cache.set_plans(plans.plans);
  cache.set_size_bytes(plans.size_bytes);
  cache.set_hits(plans.hits);
  cache.set_misses(plans.misses);
  cache.set_evictions(plans.evictions);

  const StreamPool::Stats slots = executor_.pool().stats();
  v1::GetServerInfoResponse::StreamPool& streams = *info.mutable_stream_pool();
  streams.set_slots(slots.slots);
  streams.set_busy_slots(slots.busy_slots);
  int64_t queued_calls = executor_.scheduler().queued();
  for (const auto& [name, model] : models_.all()) {
    info.add_models(name);
    if (model->batcher() != nullptr) queued_calls += model->batcher()->waiting();
  }
  streams.set_queued_calls(queued_calls);
  streams.set_peak_busy_slots(slots.peak_busy_slots);

  v1::GetServerInfoResponse::Replay& replay = *info.mutable_replay();
  replay.set_graphs(slots.replays.graphs);
  replay.set_captures(slots.replays.captures);
  replay.set_hits(slots.replays.hits);
  replay.set_evictions(slots.replays.evictions);
  return info;
}

}  // namespace kernelwire
