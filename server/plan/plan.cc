#include "server/plan/plan.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/status/status_macros.h"
#include "kernels/cpu/workers.h"
#include "server/plan/ir/program.h"
#include "server/plan/lowering/lowering_table.h"
#include "server/plan/passes/passes.h"
#include "server/plan/passes/rewrites/rewrites.h"
#include "server/plan/passes/variant_planner.h"

namespace kernelwire {
namespace {

int64_t EstimateBytes(const Program& program) {
  constexpr size_t kTypicalNodeBytes = 256;
  size_t bytes = program.values.size() * (sizeof(Value) + sizeof(Placement));
  for (const Instruction& instruction : program.instructions) {
    bytes += sizeof(Instruction) + instruction.operation.sources.size() * kTypicalNodeBytes +
             instruction.reads.size() * (sizeof(ValueId) + sizeof(int64_t));
  }
  return static_cast<int64_t>(bytes);
}

// The graph's program, in which these inputs have their repacked strides.
std::unique_ptr<Program> ProgramOf(const Graph& graph, std::span<const Repacking> repacked) {
  auto program = std::make_unique<Program>(graph);
  if (repacked.empty()) return program;
  std::vector<TensorInfo> tensors(graph.tensors().begin(), graph.tensors().end());
  for (const Repacking& repacking : repacked) tensors[repacking.tensor].strides = repacking.strides;
  program->values = ValueTable(tensors);
  return program;
}

void NoteOnReaders(std::span<const Repacking> repackings, const char* note, Program& program) {
  absl::flat_hash_set<NodeId> readers;
  for (const Repacking& repacking : repackings) {
    readers.insert(repacking.readers.begin(), repacking.readers.end());
  }
  for (Instruction& instruction : program.instructions) {
    if (readers.contains(instruction.operation.sources.front()))
      instruction.notes.emplace_back(note);
  }
}

}  // namespace

int64_t Variant::size_bytes() const {
  constexpr size_t kTypicalStepBytes = 512;
  size_t bytes = sizeof(Variant) + parts_.values.size() * (sizeof(Value) + sizeof(Placement)) +
                 parts_.steps.size() * kTypicalStepBytes;
  for (const Choice& choice : parts_.choices) {
    bytes += sizeof(Choice);
    for (const std::string& note : choice.notes) bytes += sizeof(std::string) + note.size();
  }
  return static_cast<int64_t>(bytes);
}

absl::Status Variant::Enqueue(const Invocation& invocation) const {
  const auto is_zero = [&](const Dim& volume) { return volume.Evaluate(invocation.sizes) == 0; };
  const cpu::Workers* workers = invocation.launch_context.workers;
  bool has_launched = false;
  for (const auto& [step, node, volumes] : parts_.steps) {
    if (std::ranges::any_of(volumes, is_zero)) continue;
    ABSL_RETURN_IF_ERROR(step->Enqueue(
        StepContext(invocation, parts_.values, parts_.placements, node, has_launched)));
    if (workers != nullptr && workers->stopped())
      return absl::CancelledError("the run was stopped");
  }
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<const Plan>> Plan::Compile(const Graph& graph,
                                                          const DeviceInfo& device,
                                                          const PlanOptions& options) {
  return Compile(graph, device, options, /*repacked=*/{});
}

absl::StatusOr<std::shared_ptr<const Plan>> Plan::Compile(const Graph& graph,
                                                          const DeviceInfo& device,
                                                          const PlanOptions& options,
                                                          std::span<const Repacking> repacked) {
  std::unique_ptr<Program> program = ProgramOf(graph, repacked);
  DropUnused(*program);
  const Rewrites found = options.fuse ? FindRewrites(graph, *program) : Rewrites();
  ABSL_RETURN_IF_ERROR(AssignLayouts(graph, *program));
  if (options.fuse) EmitRewrites(found, *program);
  std::vector<Repacking> repackings;
  if (repacked.empty()) repackings = FindRepackings(graph, *program);
  if (device.kind == DeviceKind::kCuda) {
    NoteOnReaders(repackings, "once b is bound, it is repacked as [N, K] and planned anew",
                  *program);
  }
  NoteOnReaders(repacked, "b is repacked as [N, K]", *program);
  if (options.fuse) {
    FuseEpilogues(*program);
    FuseChains(graph.symbol_maxima(), *program);
    program->fuses_into_matmuls = true;
  }
  std::shared_ptr<const Plan> plan(
      new Plan(std::move(program), std::move(repackings), graph, device, options));
  ABSL_RETURN_IF_ERROR(plan->GetOrPlanVariant(graph, graph.symbol_maxima()).status());
  return plan;
}

Plan::Plan(std::unique_ptr<const Program> program, std::vector<Repacking> repackings,
           const Graph& graph, DeviceInfo device, PlanOptions options)
    : program_(std::move(program)),
      repackings_(std::move(repackings)),
      maxima_(graph.symbol_maxima().begin(), graph.symbol_maxima().end()),
      cost_(graph),
      device_(std::move(device)),
      options_(std::move(options)),
      size_bytes_(EstimateBytes(*program_)) {}

Plan::~Plan() = default;

absl::StatusOr<std::shared_ptr<const Plan>> Plan::Repacked(
    const Graph& graph, std::span<const Repacking> chosen) const {
  std::vector<TensorId> tensors;
  for (const Repacking& repacking : chosen) tensors.push_back(repacking.tensor);
  {
    const absl::MutexLock lock(mutex_);
    std::shared_ptr<const Plan> known = tensors == repacked_tensors_ ? repacked_.lock() : nullptr;
    if (known != nullptr) return known;
  }
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<const Plan> plan,
                        Compile(graph, device_, options_, chosen));
  const absl::MutexLock lock(mutex_);
  repacked_ = plan;
  repacked_tensors_ = std::move(tensors);
  return plan;
}

std::shared_ptr<const Variant> Plan::FindVariant(Sizes sizes) const {
  const Bucket bucket = BucketOf(sizes);
  const absl::MutexLock lock(mutex_);
  const std::shared_ptr<const Variant>* variant = variants_.Find(bucket);
  return variant == nullptr ? nullptr : *variant;
}

absl::StatusOr<std::shared_ptr<const Variant>> Plan::GetOrPlanVariant(const Graph& graph,
                                                                      Sizes sizes) const {
  if (std::shared_ptr<const Variant> variant = FindVariant(sizes)) return variant;
  const Bucket bucket = BucketOf(sizes);
  const Target target = {.device = device_,
                         .lowerings = LoweringTable(device_.kind),
                         .disabled_kernels = options_.disabled_kernels,
                         .largest = bucket};
  ABSL_ASSIGN_OR_RETURN(Variant::Parts parts, PlanVariant(graph, *program_, target));
  return Keep(bucket, std::make_shared<const Variant>(std::move(parts)));
}

Plan::Bucket Plan::BucketOf(Sizes sizes) const {
  Bucket bucket = maxima_;
  for (size_t symbol = 0; symbol < bucket.size(); ++symbol) {
    const uint64_t rounded =
        sizes[symbol] == 0 ? 0 : std::bit_ceil(static_cast<uint64_t>(sizes[symbol]));
    if (std::cmp_less(rounded, bucket[symbol])) bucket[symbol] = static_cast<int64_t>(rounded);
  }
  return bucket;
}

std::shared_ptr<const Variant> Plan::Keep(const Bucket& bucket,
                                          const std::shared_ptr<const Variant>& variant) const {
  std::shared_ptr<const Variant> evicted;  // Destroyed after the lock is released.
  const absl::MutexLock lock(mutex_);
  if (const std::shared_ptr<const Variant>* first = variants_.Find(bucket)) return *first;
  variants_.Insert(bucket, variant);
  size_bytes_ += variant->size_bytes();
  if (variants_.size() > kMaxVariants) {
    evicted = variants_.PopOldest();
    size_bytes_ -= evicted->size_bytes();
  }
  return variant;
}

}  // namespace kernelwire
