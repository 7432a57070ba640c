#pragma once

#include <optional>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "server/plan/ir/program.h"

namespace kernelwire {

// Who writes and who reads each value, by position among the instructions, as of when a pass began.
class Dataflow {
 public:
  explicit Dataflow(const Program& program);

  std::optional<int> producer(ValueId id) const { return uses_[id].producer; }
  std::optional<int> last_reader(ValueId id) const { return uses_[id].last_reader; }

  // Whether `reads` reads of `id` are all that anyone sees of it: no call binds it, and it shares
  // no storage. Only such a value can be fused away.
  bool IsSeenOnlyBy(int reads, ValueId id) const;

  // Whether the storage of any of `ids` changes after position `first`, up to and at `last`.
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
