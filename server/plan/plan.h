#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "base/lru_cache.h"
#include "graph/ir/graph.h"
#include "server/device/device_info.h"
#include "server/plan/cost.h"
#include "server/plan/passes/repacking.h"
#include "server/plan/step.h"

namespace kernelwire {

struct Program;

struct PlanOptions {
  bool fuse = true;
  std::vector<std::string> disabled_kernels;
};

// How one operation runs, and why.
struct Choice {
  std::vector<NodeId> nodes;
  std::string kernel;
  std::vector<std::string> notes;
};

// A plan specialized for one bucket of sizes: its kernel launches and workspace layout. Immutable.
class Variant {
 public:
  struct ScheduledStep {
    std::unique_ptr<const Step> step;
    NodeId node = 0;
    // The output element counts of the operations that the step belongs to. It is skipped if one is
    // 0.
    std::vector<Dim> volumes;
  };
  struct Parts {
    std::vector<ScheduledStep> steps;
    std::vector<Choice> choices;
    std::vector<Value> values;          // By ValueId.
    std::vector<Placement> placements;  // Likewise.
    int64_t workspace_bytes = 0;
  };

  explicit Variant(Parts parts) : parts_(std::move(parts)) {}

  int64_t workspace_bytes() const { return parts_.workspace_bytes; }
  std::span<const Choice> choices() const { return parts_.choices; }
  // A view has none, and a concatenation has one for each input.
  int64_t step_count() const { return std::ssize(parts_.steps); }
  // An estimate of the host memory that it holds.
  int64_t size_bytes() const;

  absl::Status Enqueue(const Invocation& invocation) const;

  // A hint that its kernels are loaded, and so launch without a wait.
  bool has_run() const { return has_run_.load(std::memory_order_relaxed); }
  void set_has_run() const { has_run_.store(true, std::memory_order_relaxed); }

 private:
  Parts parts_;
  mutable std::atomic<bool> has_run_ = false;
};

// A compiled graph, shared by all graphs with the same plan key. It holds no names and no
// addresses. Thread-safe.
//
// A method that takes a graph accepts any with that key, and uses only its names, for errors.
class Plan {
 public:
  // Beyond this many, the least recently used variant is evicted. It stays valid for its holders.
  static constexpr int kMaxVariants = 64;

  // Also plans the variant at the maxima, so that a graph without a kernel fails here.
  static absl::StatusOr<std::shared_ptr<const Plan>> Compile(const Graph& graph,
                                                             const DeviceInfo& device,
                                                             const PlanOptions& options = {});

  ~Plan();

  // The inputs that it would run faster on, were they transposed in memory.
  std::span<const Repacking> repackings() const { return repackings_; }
  // The plan that reads some of those transposed. Callers that ask for the same ones share it.
  absl::StatusOr<std::shared_ptr<const Plan>> Repacked(const Graph& graph,
                                                       std::span<const Repacking> chosen) const;

  // Sizes share a variant when they round up to the same powers of two; 0 stays 0.
  //
  // The variant for these sizes, if it is already planned. Never waits for planning.
  std::shared_ptr<const Variant> FindVariant(Sizes sizes) const;
  absl::StatusOr<std::shared_ptr<const Variant>> GetOrPlanVariant(const Graph& graph,
                                                                  Sizes sizes) const;

  Cost cost(Sizes sizes) const { return cost_.At(sizes); }
  // An estimate of the host memory that it holds, which changes as variants come and go.
  int64_t size_bytes() const { return size_bytes_.load(std::memory_order_relaxed); }

 private:
  // The largest size of each named dimension that a variant serves.
  using Bucket = absl::InlinedVector<int64_t, 8>;

  static absl::StatusOr<std::shared_ptr<const Plan>> Compile(const Graph& graph,
                                                             const DeviceInfo& device,
                                                             const PlanOptions& options,
                                                             std::span<const Repacking> repacked);
  Plan(std::unique_ptr<const Program> program, std::vector<Repacking> repackings,
       const Graph& graph, DeviceInfo device, PlanOptions options);

  Bucket BucketOf(Sizes sizes) const;
  // Returns the variant that is kept, which is another if someone else was faster.
  std::shared_ptr<const Variant> Keep(const Bucket& bucket,
                                      const std::shared_ptr<const Variant>& variant) const;

  const std::unique_ptr<const Program> program_;
  const std::vector<Repacking> repackings_;
  const Bucket maxima_;
  const CostModel cost_;
  const DeviceInfo device_;
  const PlanOptions options_;

  mutable absl::Mutex mutex_;
  mutable LruCache<Bucket, std::shared_ptr<const Variant>> variants_ ABSL_GUARDED_BY(mutex_);
  // The latest result of Repacked, and for which tensors.
  mutable std::weak_ptr<const Plan> repacked_ ABSL_GUARDED_BY(mutex_);
  mutable std::vector<TensorId> repacked_tensors_ ABSL_GUARDED_BY(mutex_);
  mutable std::atomic<int64_t> size_bytes_;
};

}  // namespace kernelwire
