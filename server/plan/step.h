#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>

#include "absl/status/status.h"
#include "graph/ir/dim.h"
#include "kernels/common/data_fault.h"
#include "kernels/common/tensor_ref.h"
#include "server/device/launch_context.h"
#include "server/plan/ir/value.h"

namespace kernelwire {

// The addresses and sizes of one call.
struct Invocation {
  // By TensorId: the first element of each of the graph's inputs, by-value scalars included, and
  // outputs, in the device's memory. Other entries are not read.
  std::span<void* const> tensors;
  Sizes sizes;
  std::byte* workspace = nullptr;  // 256-byte aligned. It may hold anything.
  LaunchContext launch_context;
};

// Where a value's first element is: in a bound tensor or, without one, in the workspace.
struct Placement {
  std::optional<TensorId> tensor;
  int64_t offset_bytes = 0;
  Dim offset_elements;
};

// What a step sees of one call.
class StepContext {
 public:
  StepContext(const Invocation& invocation, std::span<const Value> values,
              std::span<const Placement> placements, int32_t node, bool& has_launched)
      : invocation_(invocation),
        values_(values),
        placements_(placements),
        node_(node),
        has_launched_(has_launched) {}

  TensorRef operator[](ValueId value) const;
  TensorRef operator[](std::optional<ValueId> value) const {
    return value ? (*this)[*value] : TensorRef{};
  }
  int64_t Evaluate(const Dim& dim) const { return dim.Evaluate(invocation_.sizes); }
  const LaunchContext& launch_context() const { return invocation_.launch_context; }
  FaultSink faults() const { return {.fault = invocation_.launch_context.fault, .node = node_}; }
  // Called by a step that is certain to launch a kernel. Returns whether an earlier step of this
  // call did so too. Only then may the kernel use programmatic dependent launch, since the earlier
  // kernel has waited for the call's inputs.
  bool AnnounceLaunch() const { return std::exchange(has_launched_, true); }

 private:
  const Invocation& invocation_;
  std::span<const Value> values_;
  std::span<const Placement> placements_;
  int32_t node_;
  bool& has_launched_;
};

// One launch, or a few. Immutable, and shared by concurrent calls.
class Step {
 public:
  virtual ~Step() = default;

  // On CUDA it neither allocates nor waits, so it can be captured. It is not called when all the
  // outputs of its operation are empty; inputs may be.
  virtual absl::Status Enqueue(const StepContext& context) const = 0;
};

}  // namespace kernelwire
