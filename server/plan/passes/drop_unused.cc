#include <ranges>
#include <vector>

#include "absl/algorithm/container.h"
#include "server/plan/passes/passes.h"

namespace kernelwire {

void DropUnused(Program& program) {
  std::vector<bool> is_read(program.values.size());
  // This keeps in-place updates too, since their outputs lie in bound tensors.
  const auto is_needed = [&](ValueId id) { return is_read[id] || program.values.tensor(id); };

  for (Instruction& instruction : std::views::reverse(program.instructions)) {
    if (absl::c_any_of(instruction.writes, is_needed)) {
      for (const ValueId id : instruction.reads) is_read[id] = true;
    } else {
      instruction.kind = Instruction::Kind::kDropped;
      instruction.reads.clear();
      instruction.writes.clear();
      instruction.notes.emplace_back("dropped: no output depends on it");
    }
  }
}

}  // namespace kernelwire
