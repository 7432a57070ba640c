#pragma once

#include <cstddef>
#include <span>

#include "absl/container/btree_map.h"

namespace kernelwire {

// The device memory that a call reads and writes.
class Footprint {
 public:
  using Range = std::span<const std::byte>;

  // Empty ranges are ignored.
  void Add(Range range, bool is_written);

  bool has_writes() const { return !written_.empty(); }
  // Whether using `range` in that way touches a byte of this footprint that either side writes.
  bool ConflictsWith(Range range, bool is_written) const;
  bool ConflictsWith(const Footprint& other) const;

 private:
  // Disjoint ranges: where each begins, by where it ends.
  using Ranges = absl::btree_map<const std::byte*, const std::byte*>;

  static void Merge(Ranges& ranges, Range range);

  Ranges touched_;
  Ranges written_;
};

}  // namespace kernelwire
