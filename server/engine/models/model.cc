#include "server/engine/models/model.h"

#include "absl/time/clock.h"
#include "graph/ir/fresh_seed.h"

namespace kernelwire {

Model::Model(std::string name, std::shared_ptr<const BoundPlan> bound,
             std::optional<SymbolId> batch_dim, Files files)
    : name_(std::move(name)),
      bound_(std::move(bound)),
      batch_dim_(batch_dim),
      files_(std::move(files)) {
  for (const TensorId input : bound_->open_inputs()) {
    if (IsFreshSeed(graph(), input)) continue;
    const TensorInfo& info = graph().tensors()[input];
    const bool is_settable = info.is_runtime_value && !graph().descriptor(input).name().empty();
    if (!info.value_code || is_settable) inputs_.push_back(input);
  }
  const auto index = [this](std::span<const TensorId> tensors, NameIndex& names) {
    for (size_t i = 0; i < tensors.size(); ++i) names[graph().descriptor(tensors[i]).name()] = i;
  };
  index(inputs(), input_index_);
  index(outputs(), output_index_);
}

Done<v1::ExecuteResponse> Model::Counting(Batcher::Time admitted, Sizes sizes, bool keep_timings,
                                          Done<v1::ExecuteResponse> done) {
  const int64_t rows = batch_dim_ && !sizes.empty() ? sizes[*batch_dim_] : 1;
  return [this, self = shared_from_this(), admitted, rows, keep_timings,
          done = std::move(done)](absl::StatusOr<v1::ExecuteResponse> reply) mutable {
    const std::chrono::nanoseconds elapsed = Batcher::Time::clock::now() - admitted;
    {
      const absl::MutexLock lock(mutex_);
      statistics_.last_call = absl::Now();
      if (reply.ok()) {
        ++statistics_.successes;
        statistics_.rows += rows;
        if (reply->timings().batched_calls() == 1) ++statistics_.launches;
        statistics_.success_time += elapsed;
        statistics_.queue_time += std::chrono::nanoseconds(reply->timings().queue_ns());
        statistics_.copy_time += std::chrono::nanoseconds(reply->timings().copy_ns());
        statistics_.device_time += std::chrono::nanoseconds(reply->timings().device_ns());
      } else {
        ++statistics_.failures;
        statistics_.failure_time += elapsed;
      }
    }
    if (reply.ok() && !keep_timings) reply->clear_timings();
    done(std::move(reply));
  };
}

void Model::CountMergedLaunch() {
  const absl::MutexLock lock(mutex_);
  ++statistics_.launches;
}

Model::Statistics Model::statistics() const {
  const absl::MutexLock lock(mutex_);
  return statistics_;
}

}  // namespace kernelwire
