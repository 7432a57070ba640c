#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "server/engine/generate/generator.h"
#include "server/engine/models/batcher.h"
#include "server/plan/bound_plan.h"

namespace kernelwire {

// A saved model that has been loaded. It is every tenant's, and no call changes it. Its calls keep
// it alive. Thread-safe.
class Model : public std::enable_shared_from_this<Model> {
 public:
  // Sums over the calls of all tenants.
  struct Statistics {
    int64_t successes = 0;
    int64_t failures = 0;
    int64_t rows = 0;      // Of the successes.
    int64_t launches = 0;  // That succeeded.
    std::chrono::nanoseconds success_time{0};
    std::chrono::nanoseconds failure_time{0};
    // Parts of success_time.
    std::chrono::nanoseconds queue_time{0};
    std::chrono::nanoseconds copy_time{0};
    std::chrono::nanoseconds device_time{0};
    absl::Time last_call = absl::UnixEpoch();
  };

  // From a name to its index in inputs() or outputs().
  using NameIndex = absl::flat_hash_map<std::string_view, size_t>;
  // Contents by name.
  using Files = std::map<std::string, std::string>;

  Model(std::string name, std::shared_ptr<const BoundPlan> bound, std::optional<SymbolId> batch_dim,
        Files files);

  const std::string& name() const { return name_; }
  const std::shared_ptr<const BoundPlan>& bound() const { return bound_; }
  const Files& files() const { return files_; }
  const Graph& graph() const { return *bound_->named().graph; }
  std::optional<SymbolId> batch_dim() const { return batch_dim_; }
  // What calls supply and get: not the weights, the constants or the fresh seeds.
  std::span<const TensorId> inputs() const { return inputs_; }
  std::span<const TensorId> outputs() const { return bound_->open_outputs(); }
  const NameIndex& input_index() const { return input_index_; }
  const NameIndex& output_index() const { return output_index_; }

  // Knows the sizes that the weights settle.
  SizeSolver WeightSizes() const { return Bindings::Extending(bound_->fixed()).sizes(); }

  // Null if its calls run one by one. It is set before the first of them.
  Batcher* batcher() const { return batcher_.get(); }
  void set_batcher(std::shared_ptr<Batcher> batcher) { batcher_ = std::move(batcher); }
  // Null unless it is a language model. Likewise.
  const std::shared_ptr<Generator>& generator() const { return generator_; }
  void set_generator(std::shared_ptr<Generator> generator) { generator_ = std::move(generator); }

  // Makes `done` count its call, which has the given sizes if it is valid. The reply must come with
  // timings, and is passed on without them unless `keep_timings`.
  Done<v1::ExecuteResponse> Counting(Batcher::Time admitted, Sizes sizes, bool keep_timings,
                                     Done<v1::ExecuteResponse> done);
  // Counting sees only the launches of calls that ran alone.
  void CountMergedLaunch();
  Statistics statistics() const;

 private:
  const std::string name_;
  const std::shared_ptr<const BoundPlan> bound_;
  const std::optional<SymbolId> batch_dim_;
  const Files files_;
  std::vector<TensorId> inputs_;
  NameIndex input_index_;
  NameIndex output_index_;
  std::shared_ptr<Batcher> batcher_;
  std::shared_ptr<Generator> generator_;

  mutable absl::Mutex mutex_;
  Statistics statistics_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace kernelwire
