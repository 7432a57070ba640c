#include <ranges>
#include <vector>

#include "absl/algorithm/container.h"
#include "server/plan/passes/passes.h"

namespace kernelwire {

void DropUnused(Program& program) {
  DropUnused([](ValueId) { return false; }, program);
}

void DropUnused(absl::FunctionRef<bool(ValueId)> is_empty, Program& program) {
  const ValueTable& values = program.values;
  std::vector<bool> is_read(values.size());  // By storage.
  // This keeps in-place updates too, since their outputs lie in bound tensors.
  const auto is_needed = [&](ValueId id) {
    return is_read[values.storage(id)] || values.tensor(id);
  };

  for (Instruction& instruction : std::views::reverse(program.instructions)) {
    if (instruction.kind != Instruction::Kind::kKernel ||
        absl::c_all_of(instruction.writes, is_empty)) {
      continue;
    }
    if (absl::c_any_of(instruction.writes, is_needed)) {
      for (const ValueId id : instruction.reads) is_read[values.storage(id)] = true;
    } else {
      instruction.kind = Instruction::Kind::kDropped;
      instruction.reads.clear();
      instruction.writes.clear();
      instruction.notes.emplace_back("dropped: no output depends on it");
    }
  }
}

}  // namespace kernelwire
