#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "server/device/device_info.h"
#include "server/plan/ir/operation.h"
#include "server/plan/ir/value.h"
#include "server/plan/step.h"

namespace kernelwire {

// What a lowering knows of the variant being planned, and how it adds to it.
class VariantBuilder {
 public:
  virtual ~VariantBuilder() = default;

  virtual const DeviceInfo& device() const = 0;
  virtual bool allow_tf32() const = 0;
  // The reference lasts as long as the builder. Takes an operand field as it is.
  virtual const Value& value(int64_t id) const = 0;
  // The most that `dim` can be in a call of this variant.
  virtual int64_t Largest(const Dim& dim) const = 0;
  // Whether it lies in an input of the graph that no step writes.
  virtual bool IsReadOnly(ValueId id) const = 0;

  // Uninitialized workspace that lasts for the current operation. Empty strides mean contiguous.
  virtual ValueId Temporary(DataType type, Dims dims, Dims strides = {}) = 0;
  // A view of the storage of `base`, starting `offset` elements into `base`.
  virtual ValueId View(ValueId base, Dims dims, Dims strides, const Dim& offset = 0) = 0;

  // Adds the steps of another operation on values, so that one lowering can build on others.
  virtual absl::Status Lower(const Operation& operation) = 0;
  // Adds steps that copy `from` to `to`, broadcasting and converting it.
  absl::Status Copy(ValueId from, ValueId to);
  // Returns `id` if it is contiguous and of `type`. Otherwise makes a copy that is, and notes it in
  // `explain` under the name `operand`.
  absl::StatusOr<ValueId> Contiguous(ValueId id, DataType type, std::string_view operand);

  // Adds a line to the current operation's explanation. It must not depend on names.
  virtual void Note(std::string note) = 0;
  virtual void AddStep(std::unique_ptr<const Step> step) = 0;

  // Adds a step that calls `absl::Status enqueue(const StepContext&)`.
  template <typename Function>
  void Emit(Function enqueue) {
    struct FunctionStep final : Step {
      explicit FunctionStep(Function function) : function(std::move(function)) {}
      absl::Status Enqueue(const StepContext& context) const override { return function(context); }
      Function function;
    };
    AddStep(std::make_unique<FunctionStep>(std::move(enqueue)));
  }
};

// One way to run an op. The first entry of a device's table that supports an operation gets it.
struct Lowering {
  v1::Node::OpCase op;
  std::string_view kernel;  // As `explain` prints it and --disable_kernels takes it.
  // A pure function; null accepts every operation. A refusal's message goes into `explain` and says
  // what would work. It is empty where nobody would have expected this kernel.
  absl::Status (*supports)(const Operation& operation, const VariantBuilder& builder);
  absl::Status (*lower)(const Operation& operation, VariantBuilder& builder);
  // Whether `supports` and `lower` handle Operation::fusion.
  bool takes_fusion = false;
  // For a general kernel: whether it handles this operation's fusion. It is asked only where it
  // would run the operation without that too, so that saving a launch never costs a faster kernel.
  bool (*also_fuses)(const Operation& operation, const VariantBuilder& builder) = nullptr;
};

using Lowerings = std::span<const Lowering>;

// The refusal of a `supports` function.
template <typename... Parts>
absl::Status Decline(const Parts&... parts) {
  return absl::UnimplementedError(absl::StrCat(parts...));
}

}  // namespace kernelwire
