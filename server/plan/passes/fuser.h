#pragma once

#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "server/plan/ir/program.h"
#include "server/plan/passes/passes.h"

namespace kernelwire {

// Replaces a matmul and some instructions near it by one, where that keeps the program's meaning.
// The caller knows what the one computes; this class knows who else reads and writes its values.
class Fuser {
 public:
  Fuser(SupportsFusion supports, Program& program);

  // The position of the last kernel that writes the memory of `id`.
  std::optional<int> writer(ValueId id) const { return writers_[MemoryOf(id)]; }

  // Puts `operation` in the place of the instructions at `members`, the first of which is its
  // matmul, and marks the others as fused. `what` names the newcomer in notes. Returns false, with
  // at most a note added, if the meaning might change or no kernel would run the operation.
  bool Fuse(std::span<const int> members, Operation operation, std::string_view what);

 private:
  // Two values can overlap only if this is the same for both.
  ValueId MemoryOf(ValueId id) const;
  int CountIn(ValueId memory, const ValueIds& ids) const;
  bool Overlap(const ValueIds& some, const ValueIds& others) const;

  bool RacesWithItself(const Instruction& fused) const;
  bool LosesAResult(std::span<const int> members, const Instruction& fused) const;
  bool CanGatherAt(int place, std::span<const int> members) const;
  bool IsSupported(const Operation& operation, Instruction& matmul, std::string_view what) const;

  void Enter(int position);
  void Remove(int position);

  SupportsFusion supports_;
  std::vector<Instruction>& instructions_;
  const ValueTable& values_;
  // Both by memory.
  std::vector<std::optional<int>> writers_;
  std::vector<int> reads_;
};

}  // namespace kernelwire
