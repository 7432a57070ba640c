#pragma once

#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/plan/ir/program.h"

namespace kernelwire {

// Use-def information: the positions of the instructions that write and read each value. It is a
// snapshot from the start of a pass.
class Dataflow {
 public:
  explicit Dataflow(const Program& program);

  std::optional<int> producer(ValueId id) const { return uses_[id].producer; }
  std::optional<int> last_reader(ValueId id) const { return uses_[id].last_reader; }

  // Whether `id` is read exactly `reads` times and is otherwise invisible: no call binds it, and it
  // shares no storage. Only such a value can be fused away.
  bool IsSeenOnlyBy(int reads, ValueId id) const;

  // Whether the storage of any of `ids` is updated in place at a position in (first, last].
  bool IsUpdatedBetween(int first, int last, std::span<const ValueId> ids) const;

 private:
  struct Uses {
    std::optional<int> producer;
    std::optional<int> last_reader;
    int storage_reads = 0;
  };

  const ValueTable& values_;
  std::vector<Uses> uses_;
  absl::flat_hash_map<ValueId, std::vector<int>> updates_;  // By storage, ascending.
};

}  // namespace kernelwire
