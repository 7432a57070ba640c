#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "server/plan/ir/program.h"
#include "server/plan/passes/passes.h"

namespace kernelwire {

// The last two dimensions of RoPE's and a cache append's operands are the heads of one row.
inline constexpr int kHeadAxes = 2;

// The column at which `part` begins, if it is a view of a range of the columns of `whole` and of
// all its rows, in order. A row spans the last `part_axes` or `whole_axes` dimensions.
std::optional<int64_t> FirstColumn(const ValueTable& values, ValueId part, int part_axes,
                                   ValueId whole, int whole_axes);

// Adds what the parts of a fusion read and write, but for the rows that they work on.
void AddOperands(const MatmulFusion& fusion, Instruction& fused);

// Replaces nearby instructions by one fused instruction, if that is legal. The caller
// builds the fused operation; this class checks for hazards with the rest of the program.
class Fuser {
 public:
  Fuser(SupportsFusion supports, Program& program);

  // The position of the last kernel that writes the memory of `id`.
  std::optional<int> writer(ValueId id) const { return writers_[MemoryOf(id)]; }

  // Replaces the instructions at `members`, the first of which is the matmul, by `operation`.
  // `what` names the newly fused op in `explain`'s notes. Returns false, with at most a note added,
  // if the result might change or no kernel supports the operation.
  bool Fuse(std::span<const int> members, Operation operation, std::string_view what);
  // Likewise for any kind of instruction, which has its reads, writes and notes.
  bool Replace(std::span<const int> members, Instruction fused, std::string_view what);

 private:
  // An id for alias analysis: two values can overlap only if theirs are equal.
  ValueId MemoryOf(ValueId id) const;
  int CountIn(ValueId memory, const ValueIds& ids) const;
  bool Overlap(const ValueIds& some, const ValueIds& others) const;

  bool RacesWithItself(const Instruction& fused) const;
  bool LosesAResult(std::span<const int> members, const Instruction& fused) const;
  bool CanGatherAt(int place, std::span<const int> members) const;
  bool IsSupported(const Operation& operation, Instruction& host, std::string_view what) const;

  void Enter(int position);
  void Remove(int position);

  SupportsFusion supports_;
  std::vector<Instruction>& instructions_;
  const ValueTable& values_;
  // Both are indexed by MemoryOf.
  std::vector<std::optional<int>> writers_;
  std::vector<int> reads_;
};

}  // namespace kernelwire
