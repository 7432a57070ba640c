#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "kernelwire/v1/service.pb.h"
#include "server/device/replay_cache.h"
#include "server/device/trace_range.h"
#include "server/engine/execution/histogram.h"
#include "server/engine/execution/inline_tensor.h"
#include "server/engine/execution/launch.h"
#include "server/engine/scheduling/job.h"
#include "server/plan/bindings.h"
#include "server/plan/bound_plan.h"
#include "server/plan/plan.h"

namespace kernelwire {

// Where executions have spent their time, in the terms of v1::Timings.
struct CallTimes {
  Histogram queue;
  Histogram copy;
  Histogram device;
};

// One run of a plan. It lays out the slot's scratch, and its staging likewise, as
//
//   | inline inputs and scalars | status block | inline outputs | workspace (scratch only) |
//
// so that one copy in brings the inputs and zeroes the status block, and one copy out fetches the
// status block and the outputs. For a memory checker, it can instead give each input, each output
// and the workspace a separate buffer on the device. On the CPU device the staging is the scratch
// itself, and neither copy happens.
class Execution final : public Job {
 public:
  using Clock = std::chrono::steady_clock;

  // What it refers to must outlive the job.
  struct Context {
    v1::ExecuteResponse& response;  // Gets the inline outputs, and the timings on request.
    CallTimes& times;
    Clock::time_point admitted;
    bool separate_buffers = false;
    bool is_pipelined = false;
  };

  // `bound` may be null.
  Execution(NamedPlan named, std::shared_ptr<const BoundPlan> bound, v1::ExecuteRequest request,
            const Context& context);
  ~Execution() override;

  // Checks the request's bindings and settles the sizes.
  absl::Status Bind(Bindings::FindResident find, int64_t max_message_bytes);
  const v1::ExecuteRequest& request() const { return request_; }
  const NamedPlan& named() const { return named_; }
  Sizes sizes() const { return sizes_; }
  // Of the reply's tensors and their names.
  int64_t reply_bytes() const { return reply_bytes_; }

  // The last thing before it is submitted.
  void set_variant(std::shared_ptr<const Variant> variant) { variant_ = std::move(variant); }

  Demands demands() const override;
  bool EnqueuesQuickly(const Slot& slot) override;
  absl::Status Stage(std::byte* staging) override;
  absl::Status Enqueue(const Slot& slot) override;
  absl::Status Collect(const std::byte* staging) override;

 private:
  static constexpr int kUnbound = -1;
  struct Staged {
    TensorId tensor = 0;
    int binding = kUnbound;  // An input without one has its value in the graph, or is a fresh seed.
    InlineTensor layout;
    int64_t offset_bytes = 0;
  };

  const Graph& graph() const { return *named_.graph; }
  const TensorInfo& Info(const Staged& staged) const { return graph().tensors()[staged.tensor]; }
  absl::Status ObserveInline(const BindingSite& site, const v1::Binding& binding);
  absl::Status CheckInputsAreBound() const;
  absl::Status LayOut(std::span<const BindingSite> sites, int64_t max_message_bytes);
  // Gives the inline tensors their addresses in the slot, whose buffers then must not change.
  void Place(const Slot& slot);
  // These two come after Place. Launches with equal keys are equal.
  ReplayKey KeyOn(const Slot& slot) const;
  Launch LaunchOn(const Slot& slot) const;
  void ReportTimes();
  std::span<const TensorId> open_inputs() const;
  std::span<const TensorId> open_outputs() const;

  const NamedPlan named_;
  const std::shared_ptr<const BoundPlan> bound_;
  const v1::ExecuteRequest request_;
  const Context context_;
  const TraceRange trace_{"kernelwire call"};

  Bindings bindings_;
  std::vector<int64_t> sizes_;
  std::shared_ptr<const Variant> variant_;

  std::vector<Staged> inputs_;
  std::vector<Staged> outputs_;
  int64_t status_offset_bytes_ = 0;
  int64_t staging_bytes_ = 0;
  int64_t reply_bytes_ = 0;

  Clock::time_point began_;
  const Stream* stream_ = nullptr;  // Set by Place.
  std::optional<ReplayKey> key_;    // Likewise, if the slot keeps CUDA graphs.
};

}  // namespace kernelwire
