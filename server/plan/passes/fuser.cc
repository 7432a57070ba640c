#include "server/plan/passes/fuser.h"

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <span>
#include <string_view>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"
#include "server/plan/ir/strides.h"

namespace kernelwire {
namespace {

// An instruction moves past at most this many others, which keeps the pass linear.
constexpr int kMaxDistance = 128;

void AddReads(std::initializer_list<std::optional<int64_t>> ids, Instruction& fused) {
  for (const std::optional<int64_t> id : ids) {
    if (id) fused.reads.push_back(static_cast<ValueId>(*id));
  }
}

}  // namespace

std::optional<int64_t> FirstColumn(const ValueTable& values, ValueId part, int part_axes,
                                   ValueId whole, int whole_axes) {
  const Value& some = values[part];
  const Value& all = values[whole];
  const std::optional<Dim> stride = RowStride(some, part_axes);
  if (values.storage(part) != values.storage(whole) || !stride ||
      stride != RowStride(all, whole_axes) ||
      RowCount(some, part_axes) != RowCount(all, whole_axes)) {
    return std::nullopt;
  }
  const std::optional<int64_t> first = (values.offset(part) - values.offset(whole)).constant();
  const std::optional<int64_t> spare =
      (RowLength(all, whole_axes) - RowLength(some, part_axes)).constant();
  return first && spare && *first <= *spare ? first : std::nullopt;
}

void AddOperands(const MatmulFusion& fusion, Instruction& fused) {
  AddReads({fusion.residual}, fused);
  if (const auto& up = fusion.up) AddReads({up->b, up->scale, up->zero_point, up->bias}, fused);
  if (const auto& norm = fusion.norm) AddReads({norm->scale, norm->bias}, fused);
  if (fusion.rotation) {
    const v1::Rope& rope = fusion.rotation->rope;
    AddReads({rope.cos(), rope.sin(), Optional(rope.has_positions(), rope.positions())}, fused);
    fused.writes.push_back(static_cast<ValueId>(rope.y()));
  }
  for (const MatmulFusion::Append& each : fusion.appends) {
    const v1::CacheAppend& append = each.append;
    AddReads({append.positions(), Optional(append.has_page_table(), append.page_table()),
              Optional(append.has_lengths(), append.lengths()),
              Optional(append.has_scale(), append.scale())},
             fused);
    fused.writes.push_back(static_cast<ValueId>(append.output()));
  }
}

Fuser::Fuser(SupportsFusion supports, Program& program)
    : supports_(supports),
      instructions_(program.instructions),
      values_(program.values),
      writers_(values_.size()),
      reads_(values_.size()) {
  for (int position = 0; std::cmp_less(position, instructions_.size()); ++position) {
    if (instructions_[position].kind == Instruction::Kind::kKernel) Enter(position);
  }
}

bool Fuser::Fuse(std::span<const int> members, Operation operation, std::string_view what) {
  // It reads only what its kernel fetches from memory.
  const v1::Matmul& matmul = operation.node.matmul();
  const WeightValues weights = WeightsOf(operation);
  Instruction fused = {.writes = {static_cast<ValueId>(matmul.c())}};
  AddReads({matmul.a(), weights.b, weights.scale, weights.zero_point, weights.bias}, fused);
  AddOperands(operation.fusion, fused);
  fused.operation = std::move(operation);
  for (const int member : members) {
    const Instruction& old = instructions_[member];
    if (old.Runs(v1::Node::kMatmul)) absl::c_copy(old.notes, std::back_inserter(fused.notes));
  }
  return Replace(members, std::move(fused), what);
}

bool Fuser::Replace(std::span<const int> members, Instruction fused, std::string_view what) {
  const auto computes_alike = [&](int member) {
    return instructions_[member].operation.node.compute_data_type() ==
           fused.operation.node.compute_data_type();
  };
  if (!absl::c_all_of(members, computes_alike)) return false;

  if (RacesWithItself(fused) || LosesAResult(members, fused)) return false;
  const auto place = absl::c_find_if(members, [&](int at) { return CanGatherAt(at, members); });
  if (place == members.end()) return false;
  if (!IsSupported(fused.operation, instructions_[members.front()], what)) return false;

  std::vector<NodeId>& sources = fused.operation.sources;
  sources.clear();
  for (const int member : members) {
    absl::c_copy(instructions_[member].operation.sources, std::back_inserter(sources));
    Remove(member);
  }
  fused.notes.push_back(absl::StrCat("fused: ", what));
  instructions_[*place] = std::move(fused);
  Enter(*place);
  return true;
}

// A view that is written straight into an output has a different storage id from that output, but
// the same tensor.
ValueId Fuser::MemoryOf(ValueId id) const {
  return values_.tensor(id).value_or(values_.storage(id));
}

int Fuser::CountIn(ValueId memory, const ValueIds& ids) const {
  return static_cast<int>(
      absl::c_count_if(ids, [&](ValueId id) { return MemoryOf(id) == memory; }));
}

bool Fuser::Overlap(const ValueIds& some, const ValueIds& others) const {
  return absl::c_any_of(some, [&](ValueId id) { return CountIn(MemoryOf(id), others) > 0; });
}

// The blocks of one launch run in no order, so none may write what another reads or writes.
bool Fuser::RacesWithItself(const Instruction& fused) const {
  const auto is_written_twice = [&](ValueId id) { return CountIn(MemoryOf(id), fused.writes) > 1; };
  return Overlap(fused.writes, fused.reads) || absl::c_any_of(fused.writes, is_written_twice);
}

// Whether the fusion drops an intermediate result that something else still needs.
bool Fuser::LosesAResult(std::span<const int> members, const Instruction& fused) const {
  const auto is_missed = [&](ValueId result) {
    if (absl::c_linear_search(fused.writes, result)) return false;
    const ValueId memory = MemoryOf(result);
    int reads = reads_[memory] + CountIn(memory, fused.reads);
    for (const int member : members) reads -= CountIn(memory, instructions_[member].reads);
    return reads > 0 || values_.tensor(result).has_value();
  };
  return absl::c_any_of(
      members, [&](int member) { return absl::c_any_of(instructions_[member].writes, is_missed); });
}

// Whether each member can move to `place` without crossing a kernel that it has a data hazard with.
bool Fuser::CanGatherAt(int place, std::span<const int> members) const {
  for (const int member : members) {
    const Instruction& moved = instructions_[member];
    const auto [first, last] = std::minmax(member, place);
    if (last - first > kMaxDistance) return false;
    for (int position = first + 1; position < last; ++position) {
      const Instruction& passed = instructions_[position];
      if (passed.kind != Instruction::Kind::kKernel || absl::c_linear_search(members, position)) {
        continue;
      }
      if (Overlap(moved.writes, passed.reads) || Overlap(passed.writes, moved.reads) ||
          Overlap(moved.writes, passed.writes)) {
        return false;
      }
    }
  }
  return true;
}

bool Fuser::IsSupported(const Operation& operation, Instruction& host,
                        std::string_view what) const {
  const absl::Status support = supports_(operation);
  if (support.ok()) return true;
  // A refusal that also applies to the unfused operation is noted later, when its kernel is chosen.
  if (!support.message().empty() && support.message() != supports_(host.operation).message()) {
    host.notes.push_back(absl::StrCat("not fused: ", what, ", since ", support.message()));
  }
  return false;
}

void Fuser::Enter(int position) {
  const Instruction& instruction = instructions_[position];
  for (const ValueId id : instruction.reads) ++reads_[MemoryOf(id)];
  for (const ValueId id : instruction.writes) writers_[MemoryOf(id)] = position;
}

void Fuser::Remove(int position) {
  Instruction& instruction = instructions_[position];
  for (const ValueId id : instruction.reads) --reads_[MemoryOf(id)];
  for (const ValueId id : instruction.writes) writers_[MemoryOf(id)].reset();
  instruction.kind = Instruction::Kind::kFused;
}

}  // namespace kernelwire
