#include "server/plan/ir/dataflow.h"

#include <span>
#include <utility>

#include "absl/algorithm/container.h"

namespace kernelwire {

Dataflow::Dataflow(const Program& program) : values_(program.values), uses_(values_.size()) {
  for (int position = 0; std::cmp_less(position, program.instructions.size()); ++position) {
    const Instruction& instruction = program.instructions[position];
    for (const ValueId id : instruction.reads) {
      uses_[id].last_reader = position;
      ++uses_[values_.storage(id)].storage_reads;
    }
    for (const ValueId id : instruction.writes) uses_[id].producer = position;
    if (instruction.updates) updates_[*instruction.updates].push_back(position);
  }
}

bool Dataflow::IsSeenOnlyBy(int reads, ValueId id) const {
  return values_.storage(id) == id && !values_.tensor(id) && uses_[id].storage_reads == reads;
}

bool Dataflow::IsUpdatedBetween(int first, int last, std::span<const ValueId> ids) const {
  return absl::c_any_of(ids, [&](ValueId id) {
    const auto updates = updates_.find(values_.storage(id));
    if (updates == updates_.end()) return false;
    const auto next = absl::c_upper_bound(updates->second, first);
    return next != updates->second.end() && *next <= last;
  });
}

}  // namespace kernelwire
