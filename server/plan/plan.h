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

  Plan(std::unique_ptr<const Program> program, const Graph& graph, DeviceInfo device,
       std::vector<std::string> disabled_kernels);

  Bucket BucketOf(Sizes sizes) const;
  // Returns the variant that is kept, which is another if someone else was faster.
  std::shared_ptr<const Variant> Keep(const Bucket& bucket,
                                      const std::shared_ptr<const Variant>& variant) const;

  const std::unique_ptr<const Program> program_;
  const Bucket maxima_;
  const CostModel cost_;
  const DeviceInfo device_;
  const std::vector<std::string> disabled_kernels_;

  mutable absl::Mutex mutex_;
  mutable LruCache<Bucket, std::shared_ptr<const Variant>> variants_ ABSL_GUARDED_BY(mutex_);
  mutable std::atomic<int64_t> size_bytes_;
};

}  // namespace kernelwire
