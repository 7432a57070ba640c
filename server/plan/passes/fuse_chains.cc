#include <algorithm>
#include <cstdint>
#include <optional>
#include <set>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "server/plan/ir/dataflow.h"
#include "server/plan/passes/fuse_log_softmax.h"
#include "server/plan/passes/passes.h"

namespace kernelwire {
namespace {

// A result that is broadcast further than this is cheaper to store than to compute again.
constexpr int64_t kMaxRecomputation = 4;

// Grows each chain backwards from the instruction that ends it.
class ChainPass {
 public:
  ChainPass(Sizes maxima, Program& program)
      : maxima_(maxima),
        instructions_(program.instructions),
        values_(program.values),
        dataflow_(program) {}

  void FuseInto(int position) {
    Instruction& last = instructions_[position];
    if (!last.Runs(v1::Node::kPointwise)) return;
    std::vector<v1::Node>& chain = last.operation.chain;

    // Visited latest first, so that all the readers of a candidate are decided before it is.
    std::set<int> candidates;
    AddProducers(last, candidates);
    while (!candidates.empty() && chain.size() + 1 < kMaxChainNodes) {
      const int candidate = candidates.extract(*candidates.rbegin()).value();
      if (!CanFuse(candidate, position)) continue;
      Instruction& earlier = instructions_[candidate];
      AddProducers(earlier, candidates);
      last.Absorb(earlier);
      chain.push_back(std::move(earlier.operation.node));
    }
    if (chain.empty()) return;
    std::ranges::reverse(chain);
    last.notes.push_back(absl::StrCat("fused: ", chain.size() + 1, " pointwise nodes"));
  }

 private:
  void AddProducers(const Instruction& instruction, std::set<int>& positions) const {
    for (const ValueId id : instruction.reads) {
      const std::optional<int> producer = dataflow_.producer(id);
      if (producer && instructions_[*producer].Runs(v1::Node::kPointwise)) {
        positions.insert(*producer);
      }
    }
  }

  bool CanFuse(int candidate, int position) const {
    const Instruction& earlier = instructions_[candidate];
    const Instruction& last = instructions_[position];
    const ValueId result = earlier.writes.front();
    return candidate < position &&
           earlier.operation.node.compute_data_type() == last.operation.node.compute_data_type() &&
           dataflow_.IsSeenOnlyBy(ReadsOf(result, last.operation), result) &&
           LargestVolume(last.writes.front()) / kMaxRecomputation <= LargestVolume(result) &&
           CountInputs(earlier, last) <= kMaxChainInputs &&
           !dataflow_.IsUpdatedBetween(candidate, position, earlier.reads);
  }

  // Ragged offsets do not count, since they must be in memory.
  static int ReadsOf(ValueId id, const Operation& operation) {
    auto reads = std::ranges::count(operation.node.pointwise().inputs(), id);
    for (const v1::Node& node : operation.chain) {
      reads += std::ranges::count(node.pointwise().inputs(), id);
    }
    return static_cast<int>(reads);
  }

  static int CountInputs(const Instruction& earlier, const Instruction& last) {
    std::set<ValueId> inputs(last.reads.begin(), last.reads.end());
    inputs.erase(earlier.writes.front());
    inputs.insert(earlier.reads.begin(), earlier.reads.end());
    return static_cast<int>(inputs.size());
  }

  int64_t LargestVolume(ValueId id) const { return Volume(values_[id].dims).UpperBound(maxima_); }

  const Sizes maxima_;
  std::vector<Instruction>& instructions_;
  const ValueTable& values_;
  const Dataflow dataflow_;
};

}  // namespace

void FuseChains(Sizes maxima, Program& program) {
  FuseLogSoftmax(program);  // Its chain runs through two reductions.
  ChainPass pass(maxima, program);
  for (auto position = static_cast<int>(program.instructions.size()); position-- > 0;) {
    pass.FuseInto(position);
  }
  program.EraseFused();
}

}  // namespace kernelwire
