#include "server/plan/passes/rewrites/rewrites.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "server/plan/ir/dataflow.h"

namespace kernelwire {
namespace {

using rewrites::Rewrite;

constexpr std::array kMatchers = {rewrites::MatchAttention, rewrites::MatchScaledQueries,
                                  rewrites::MatchNorm,      rewrites::MatchGelu,
                                  rewrites::MatchSwish,     rewrites::MatchRope};

class RewritePass {
 public:
  RewritePass(const Graph& graph, Program& program)
      : instructions_(program.instructions),
        values_(program.values),
        pattern_(graph, program),
        dataflow_(program),
        readers_(values_.size()) {
    for (const Instruction& instruction : instructions_) {
      for (const ValueId id : instruction.reads) ++readers_[id];
    }
  }

  std::optional<Rewrite> RewriteAt(int position) {
    const ValueIds& writes = instructions_[position].writes;
    if (writes.size() != 1 || !rewrites::IsModelType(values_[writes.front()].type)) {
      return std::nullopt;
    }
    for (const auto match : kMatchers) {
      std::optional<Rewrite> rewrite = match(pattern_, writes.front());
      if (rewrite && Replace(position, *rewrite)) return rewrite;
    }
    return std::nullopt;
  }

 private:
  bool Replace(int position, const Rewrite& rewrite) {
    const auto is_overwritten = [&](ValueId id) {
      return dataflow_.IsUpdatedBetween(dataflow_.producer(id).value_or(-1), position, {{id}});
    };
    if (std::ranges::any_of(rewrite.reads, is_overwritten)) return false;

    Instruction& last = instructions_[position];
    absl::flat_hash_map<ValueId, int> changes;
    for (const ValueId id : rewrite.reads) ++changes[id];
    const std::vector<ValueId> unread = Release(last.reads, changes);
    if (std::ranges::count(unread, rewrite.saved) == 0) return false;

    for (const auto& [id, change] : changes) readers_[id] += change;
    for (const ValueId id : unread) {
      Instruction& replaced = instructions_[Producer(id)];
      last.operation.sources.push_back(replaced.operation.sources.front());
      replaced = {.kind = Instruction::Kind::kFused};
    }
    last.operation.node.Clear();
    last.reads = rewrite.reads;
    return true;
  }

  // Takes `reads` off `changes`, and in turn the reads of whatever nothing needs any more. Returns
  // those values.
  std::vector<ValueId> Release(ValueIds reads, absl::flat_hash_map<ValueId, int>& changes) const {
    std::vector<ValueId> unread;
    while (!reads.empty()) {
      const ValueId id = reads.back();
      reads.pop_back();
      if (readers_[id] + --changes[id] > 0 || values_.tensor(id)) continue;
      const Instruction& producer = instructions_[Producer(id)];
      if (producer.writes.size() > 1) continue;
      unread.push_back(id);
      reads.insert(reads.end(), producer.reads.begin(), producer.reads.end());
    }
    return unread;
  }

  // Every virtual value has one.
  int Producer(ValueId id) const { return dataflow_.producer(id).value_or(0); }

  std::vector<Instruction>& instructions_;
  const ValueTable& values_;
  const rewrites::Pattern pattern_;
  const Dataflow dataflow_;
  std::vector<int> readers_;  // By ValueId.
};

}  // namespace

Rewrites FindRewrites(const Graph& graph, Program& program) {
  RewritePass pass(graph, program);
  Rewrites found;
  // Latest first, so that a norm with its weights wins over the bare norm inside it.
  for (auto node = static_cast<NodeId>(program.instructions.size()); node-- > 0;) {
    if (std::optional<Rewrite> rewrite = pass.RewriteAt(node)) found[node] = *std::move(rewrite);
  }
  return found;
}

void EmitRewrites(const Rewrites& found, Program& program) {
  program.EraseFused();
  rewrites::Emitter emitter(program);
  for (Instruction& instruction : std::exchange(program.instructions, {})) {
    const auto entry = found.find(instruction.operation.sources.front());
    if (entry == found.end()) {
      program.instructions.push_back(std::move(instruction));
      continue;
    }
    const auto& [node, rewrite] = *entry;
    emitter.set_source(node);
    Instruction& emitted = emitter.Append(rewrite.emit(emitter));
    emitted.operation.sources = std::move(instruction.operation.sources);
    emitted.notes.push_back(absl::StrCat("recognized: ", rewrite.name));
  }
}

}  // namespace kernelwire
