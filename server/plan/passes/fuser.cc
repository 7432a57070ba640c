#include "server/plan/passes/fuser.h"

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <span>
#include <string_view>
#include <utility>

#include "absl/algorithm/container.h"
#include "absl/strings/str_cat.h"

namespace kernelwire {
namespace {

// An instruction moves past at most this many others, which keeps the pass linear.
constexpr int kMaxDistance = 128;

// The instruction for a matmul with neighbours. It reads only what its kernel fetches from memory.
Instruction InstructionFor(Operation operation) {
  Instruction joined;
  const auto reads = [&](std::initializer_list<std::optional<int64_t>> ids) {
    for (const std::optional<int64_t> id : ids) {
      if (id) joined.reads.push_back(static_cast<ValueId>(*id));
    }
  };
  const auto writes = [&](int64_t id) { joined.writes.push_back(static_cast<ValueId>(id)); };

  const Neighbours& neighbours = operation.neighbours;
  const WeightValues weights = WeightsOf(operation);
  reads({operation.node.matmul().a(), neighbours.residual});
  reads({weights.b, weights.scale, weights.zero_point, weights.bias});
  writes(operation.node.matmul().c());
  if (const auto& up = neighbours.up) reads({up->b, up->scale, up->zero_point, up->bias});
  if (const auto& norm = neighbours.norm) reads({norm->scale, norm->bias});
  if (neighbours.rotation) {
    const v1::Rope& rope = neighbours.rotation->rope;
    reads({rope.cos(), rope.sin(), Optional(rope.has_positions(), rope.positions())});
    writes(rope.y());
  }
  for (const Neighbours::Append& each : neighbours.appends) {
    const v1::CacheAppend& append = each.append;
    reads({append.positions(), Optional(append.has_page_table(), append.page_table()),
           Optional(append.has_lengths(), append.lengths()),
           Optional(append.has_scale(), append.scale())});
    writes(append.output());
  }
  joined.operation = std::move(operation);
  return joined;
}

}  // namespace

Joiner::Joiner(SupportsNeighbours supports, Program& program)
    : supports_(supports),
      instructions_(program.instructions),
      values_(program.values),
      writers_(values_.size()),
      reads_(values_.size()) {
  for (int position = 0; std::cmp_less(position, instructions_.size()); ++position) {
    if (instructions_[position].kind == Instruction::Kind::kKernel) Enter(position);
  }
}

bool Joiner::Join(std::span<const int> members, Operation operation, std::string_view what) {
  const auto computes_alike = [&](int member) {
    return instructions_[member].operation.node.compute_data_type() ==
           operation.node.compute_data_type();
  };
  if (!absl::c_all_of(members, computes_alike)) return false;

  Instruction joined = InstructionFor(std::move(operation));
  if (RacesWithItself(joined) || LosesAResult(members, joined)) return false;
  const auto place = absl::c_find_if(members, [&](int at) { return CanGatherAt(at, members); });
  if (place == members.end()) return false;
  if (!IsSupported(joined.operation, instructions_[members.front()], what)) return false;

  std::vector<NodeId>& sources = joined.operation.sources;
  sources.clear();
  for (const int member : members) {
    const Instruction& old = instructions_[member];
    absl::c_copy(old.operation.sources, std::back_inserter(sources));
    if (old.Runs(v1::Node::kMatmul)) absl::c_copy(old.notes, std::back_inserter(joined.notes));
    Remove(member);
  }
  joined.notes.push_back(absl::StrCat("fused: ", what));
  instructions_[*place] = std::move(joined);
  Enter(*place);
  return true;
}

// A view that is written straight into an output has other storage than it, but the same tensor.
ValueId Joiner::MemoryOf(ValueId id) const {
  return values_.tensor(id).value_or(values_.storage(id));
}

int Joiner::CountIn(ValueId memory, const ValueIds& ids) const {
  return static_cast<int>(
      absl::c_count_if(ids, [&](ValueId id) { return MemoryOf(id) == memory; }));
}

bool Joiner::Overlap(const ValueIds& some, const ValueIds& others) const {
  return absl::c_any_of(some, [&](ValueId id) { return CountIn(MemoryOf(id), others) > 0; });
}

// The blocks of one launch run in no order, so none may write what another reads or writes.
bool Joiner::RacesWithItself(const Instruction& joined) const {
  const auto is_written_twice = [&](ValueId id) {
    return CountIn(MemoryOf(id), joined.writes) > 1;
  };
  return Overlap(joined.writes, joined.reads) || absl::c_any_of(joined.writes, is_written_twice);
}

// Whether anyone would miss a result that is no longer stored.
bool Joiner::LosesAResult(std::span<const int> members, const Instruction& joined) const {
  const auto is_missed = [&](ValueId result) {
    if (absl::c_linear_search(joined.writes, result)) return false;
    const ValueId memory = MemoryOf(result);
    int reads = reads_[memory] + CountIn(memory, joined.reads);
    for (const int member : members) reads -= CountIn(memory, instructions_[member].reads);
    return reads > 0 || values_.tensor(result).has_value();
  };
  return absl::c_any_of(
      members, [&](int member) { return absl::c_any_of(instructions_[member].writes, is_missed); });
}

// Whether each member can move to `place` without passing a kernel that it must stay in order with.
bool Joiner::CanGatherAt(int place, std::span<const int> members) const {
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

bool Joiner::IsSupported(const Operation& operation, Instruction& matmul,
                         std::string_view what) const {
  const absl::Status support = supports_(operation);
  if (support.ok()) return true;
  // A reason that holds without the newcomer too is noted when the matmul's kernel is chosen.
  if (!support.message().empty() && support.message() != supports_(matmul.operation).message()) {
    matmul.notes.push_back(absl::StrCat("not fused: ", what, ", since ", support.message()));
  }
  return false;
}

void Joiner::Enter(int position) {
  const Instruction& instruction = instructions_[position];
  for (const ValueId id : instruction.reads) ++reads_[MemoryOf(id)];
  for (const ValueId id : instruction.writes) writers_[MemoryOf(id)] = position;
}

void Joiner::Remove(int position) {
  Instruction& instruction = instructions_[position];
  for (const ValueId id : instruction.reads) --reads_[MemoryOf(id)];
  for (const ValueId id : instruction.writes) writers_[MemoryOf(id)].reset();
  instruction.kind = Instruction::Kind::kFused;
}

}  // namespace kernelwire
