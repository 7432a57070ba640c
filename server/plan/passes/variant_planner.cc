#include "server/plan/passes/variant_planner.h"

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/algorithm/container.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "graph/ir/operands.h"
#include "graph/validate/fault.h"
#include "server/plan/ir/strides.h"
#include "server/plan/passes/fuse_between_matmuls.h"
#include "server/plan/passes/fuse_dynamic_quantization.h"
#include "server/plan/passes/fuse_experts.h"
#include "server/plan/passes/passes.h"
#include "server/plan/passes/workspace.h"

namespace kernelwire {
namespace {

// The kernel name that `explain` prints for an operation that launches nothing.
constexpr std::string_view kNothingRuns = "view";

// Adds the caller's name for `node` to a lowering's error, since lowerings know no names.
absl::Status AtNode(const Graph& graph, NodeId node, const absl::Status& error) {
  std::string message = absl::StrCat(graph.NodeLabel(node), ": ", error.message());
  const auto refuse = [&](Reason reason) {
    return Refuse(reason, graph.NodeField(node), std::move(message));
  };
  switch (error.code()) {
    case absl::StatusCode::kUnimplemented:
      return refuse(Reason::kNoKernel);
    case absl::StatusCode::kResourceExhausted:
      return refuse(Reason::kLimitExceeded);
    case absl::StatusCode::kInvalidArgument:
      return refuse(Reason::kInvalidValue);
    default:
      return {error.code(), message};
  }
}

absl::Status Overflow() {
  return absl::ResourceExhaustedError(
      "the size of its intermediate results overflows; lower the dimensions or their maxima");
}

class VariantPlanner final : public VariantBuilder {
 public:
  // Adds values to `program`.
  VariantPlanner(Program& program, const Target& target)
      : program_(program), target_(target), values_(program.values) {}

  absl::Status SupportsFused(const Operation& operation) const {
    std::vector<std::string> refusals;
    if (FirstToAccept(operation, /*has_fusion=*/true, refusals) != nullptr) return absl::OkStatus();
    return absl::UnimplementedError(absl::StrJoin(refusals, "; "));
  }

  bool IsAlwaysEmpty(const Value& value) const {
    return std::ranges::any_of(value.dims, [this](const Dim& dim) { return Largest(dim) == 0; });
  }

  // Adds the next instruction's steps and its choice.
  absl::Status Add(const Instruction& instruction) {
    node_ = instruction.operation.sources.front();
    Choice& choice = parts_.choices.emplace_back(Choice{.nodes = instruction.operation.sources,
                                                        .kernel = std::string(kNothingRuns),
                                                        .notes = instruction.notes});
    std::ranges::sort(choice.nodes);
    if (instruction.kind != Instruction::Kind::kKernel) return absl::OkStatus();

    for (const ValueId id : instruction.reads) KeepAlive(id);
    for (const ValueId id : instruction.writes) KeepAlive(id);
    // The ops fused into a matmul have nothing to do when c is empty, however large their caches
    // are.
    const Operation& operation = instruction.operation;
    const ValueIds outputs =
        operation.fusion.empty() ? instruction.writes : ValueIds{instruction.writes.front()};
    ABSL_ASSIGN_OR_RETURN(choice.kernel, ChooseAndLower(operation, outputs));
    if (choice.kernel == kNothingRuns) Note("skipped: its outputs are empty at these sizes");
    return deferred_error_;
  }

  // Nothing if the workspace overflows.
  std::optional<Variant::Parts> Finish() && {
    buffers_.resize(values_.size());
    const std::optional<WorkspaceLayout> workspace = LayOutWorkspace(buffers_);
    if (!workspace) return std::nullopt;
    parts_.workspace_bytes = workspace->size_bytes;
    parts_.values.reserve(values_.size());
    parts_.placements.reserve(values_.size());
    for (ValueId id = 0; id < values_.size(); ++id) {
      parts_.values.push_back(values_[id]);
      parts_.placements.push_back({.tensor = values_.tensor(id),
                                   .offset_bytes = workspace->offsets_bytes[values_.storage(id)],
                                   .offset_elements = values_.offset(id)});
    }
    return std::move(parts_);
  }

  const DeviceInfo& device() const override { return target_.device; }
  bool allow_tf32() const override { return program_.allow_tf32; }
  const Value& value(int64_t id) const override { return values_[id]; }

  int64_t Largest(const Dim& dim) const override {
    return std::max<int64_t>(dim.UpperBound(target_.largest), 0);
  }

  bool IsReadOnly(ValueId id) const override {
    const std::optional<TensorId> tensor = values_.tensor(id);
    return tensor && !program_.is_written[*tensor];
  }

  ValueId Temporary(DataType type, Dims dims, Dims strides) override {
    const ValueId id = values_.AddTemporary(type, std::move(dims), std::move(strides));
    KeepAlive(id);
    return id;
  }

  ValueId View(ValueId base, Dims dims, Dims strides, const Dim& offset) override {
    const ValueId id = values_.AddView(base, std::move(dims), std::move(strides), offset);
    if (!values_.IsAddressable(id)) {
      deferred_error_.Update(Overflow());
    } else if (!FillsMultipleOf(1, values_[id].type, offset)) {
      deferred_error_.Update(absl::UnimplementedError(
          absl::StrCat("a part of a ", values_[id].type, " tensor does not start on a byte; ",
                       ByteAddressable(values_[id].type), " would work")));
    }
    return id;
  }

  absl::Status Lower(const Operation& operation) override {
    ABSL_RETURN_IF_ERROR(deferred_error_);
    ValueIds outputs;
    for (const Operand& operand : OperandsOf(operation.node)) {
      if (operand.is_output()) outputs.push_back(static_cast<ValueId>(operand.tensor));
    }
    ABSL_ASSIGN_OR_RETURN(const std::string_view kernel, ChooseAndLower(operation, outputs));
    if (kernel != kNothingRuns) Note(absl::StrCat("runs ", kernel));
    return absl::OkStatus();
  }

  void Note(std::string note) override {
    std::vector<std::string>& notes = parts_.choices.back().notes;
    if (!absl::c_linear_search(notes, note)) notes.push_back(std::move(note));
  }

  void AddStep(std::unique_ptr<const Step> step) override {
    parts_.steps.push_back({.step = std::move(step), .node = node_, .volumes = volumes_});
  }

 private:
  // Returns the name of the kernel.
  absl::StatusOr<std::string_view> ChooseAndLower(const Operation& operation,
                                                  const ValueIds& outputs) {
    Dim volume = 0;
    for (const ValueId id : outputs) volume = volume + Volume(values_[id].dims);
    if (!volume.valid()) return Overflow();
    ABSL_RETURN_IF_ERROR(deferred_error_);
    if (std::ranges::all_of(outputs, [this](ValueId id) { return IsAlwaysEmpty(values_[id]); })) {
      return kNothingRuns;
    }
    ABSL_ASSIGN_OR_RETURN(const Lowering* lowering, Choose(operation));

    const size_t enclosing = volumes_.size();
    if (!volume.constant() && !absl::c_linear_search(volumes_, volume)) volumes_.push_back(volume);
    absl::Status status = lowering->lower(operation, *this);
    volumes_.resize(enclosing);
    if (!status.ok()) return status;
    return lowering->kernel;
  }

  // Disabling "a/b" also disables "a/b/c".
  bool IsDisabled(std::string_view kernel) const {
    return absl::c_any_of(target_.disabled_kernels, [kernel](const std::string& name) {
      return kernel == name || kernel.starts_with(name + "/");
    });
  }

  // Null if no lowering supports `operation`. Adds the reasons of those passed over to `refusals`.
  const Lowering* FirstToAccept(const Operation& operation, bool has_fusion,
                                std::vector<std::string>& refusals) const {
    for (const Lowering& lowering : target_.lowerings) {
      if (lowering.op != operation.node.op_case()) continue;
      if (has_fusion && !lowering.takes_fusion) continue;
      if (IsDisabled(lowering.kernel)) {
        refusals.push_back(absl::StrCat(lowering.kernel, " is disabled"));
        continue;
      }
      const absl::Status support =
          lowering.supports == nullptr ? absl::OkStatus() : lowering.supports(operation, *this);
      if (support.ok()) return &lowering;
      if (support.message().empty()) continue;
      refusals.push_back(absl::StrCat(lowering.kernel, " declined: ", support.message()));
    }
    return has_fusion ? GeneralKernelFor(operation) : nullptr;
  }

  const Lowering* GeneralKernelFor(const Operation& fused) const {
    if (!fused.node.has_matmul()) return nullptr;
    Operation bare = fused;
    bare.fusion = {};
    std::vector<std::string> unused;
    const Lowering* found = FirstToAccept(bare, /*has_fusion=*/false, unused);
    const bool fuses =
        found != nullptr && found->also_fuses != nullptr && found->also_fuses(fused, *this);
    return fuses ? found : nullptr;
  }

  absl::StatusOr<const Lowering*> Choose(const Operation& operation) {
    std::vector<std::string> refusals;
    if (const Lowering* found = FirstToAccept(operation, !operation.fusion.empty(), refusals)) {
      for (std::string& refusal : refusals) Note(std::move(refusal));
      return found;
    }
    return absl::UnimplementedError(absl::StrCat("no kernel can run this ", OpName(operation.node),
                                                 refusals.empty() ? "" : ": ",
                                                 absl::StrJoin(refusals, "; ")));
  }

  // Makes the storage of `id` last until the current instruction has run.
  void KeepAlive(ValueId id) {
    if (values_.tensor(id)) return;
    const auto position = static_cast<int>(parts_.choices.size()) - 1;
    buffers_.resize(values_.size());
    WorkspaceBuffer& buffer = buffers_[values_.storage(id)];
    if (buffer.size_bytes == 0) {
      const std::optional<int64_t> bytes = LargestBytes(values_.storage(id));
      if (!bytes) deferred_error_.Update(Overflow());
      buffer = {.size_bytes = bytes.value_or(0), .first = position};
    }
    buffer.last = position;
  }

  std::optional<int64_t> LargestBytes(ValueId storage) const {
    if (!values_.IsAddressable(storage)) return std::nullopt;
    const Value& value = values_[storage];
    if (IsAlwaysEmpty(value)) return 0;
    Dim extent = 1;  // A Dim, for its checked arithmetic.
    for (int axis = 0; axis < value.rank(); ++axis) {
      extent = extent + Dim(Largest(value.strides[axis])) * (Largest(value.dims[axis]) - 1);
    }
    const int64_t elements = extent.constant().value_or(kMaxWorkspaceBytes);
    if (elements >= kMaxWorkspaceBytes) return std::nullopt;
    return BytesOf(value.type, elements);
  }

  const Program& program_;
  const Target& target_;
  ValueTable& values_;
  std::vector<WorkspaceBuffer> buffers_;  // By storage.
  Variant::Parts parts_;

  NodeId node_ = 0;
  std::vector<Dim> volumes_;     // Of the operations being lowered, where sizes affect them.
  absl::Status deferred_error_;  // Of the methods that cannot return one.
};

}  // namespace

absl::StatusOr<Variant::Parts> PlanVariant(const Graph& graph, Program program,
                                           const Target& target) {
  VariantPlanner planner(program, target);
  DropUnused([&](ValueId id) { return planner.IsAlwaysEmpty(program.values[id]); }, program);
  if (program.fuses_into_matmuls) {
    const auto supports = [&](const Operation& fused) { return planner.SupportsFused(fused); };
    FuseExperts(supports, program);
    FuseDynamicQuantization(supports, program);
    FuseIntoMatmuls(supports, program);
    FuseRopeAndAppends(supports, program);
    FuseResidualsAndNorms(supports, program);
    ConcatenateInPlace(program);
  }
  for (const Instruction& instruction : program.instructions) {
    const absl::Status status = planner.Add(instruction);
    if (!status.ok()) return AtNode(graph, instruction.operation.sources.front(), status);
  }
  std::optional<Variant::Parts> parts = std::move(planner).Finish();
  if (!parts) {
    return Refuse(Reason::kLimitExceeded, "tensors", absl::StrCat("graph: ", Overflow().message()));
  }
  return *std::move(parts);
}

}  // namespace kernelwire
