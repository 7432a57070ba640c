#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "absl/container/btree_map.h"
#include "server/device/resident_tensor.h"

namespace kernelwire {

// The device memory that a call reads and writes. Calls whose footprints conflict must not overlap.
class Footprint {
 public:
  using Range = std::span<const std::byte>;

  // Empty ranges are ignored.
  void Add(Range range, bool is_written);
  // Adds its bytes, and holds on to its tensor.
  void Add(ResidentView view);

  std::span<const ResidentView> views() const { return views_; }
  bool has_writes() const { return !written_.empty(); }
  // Whether the two sides share a byte that at least one of them writes.
  bool ConflictsWith(Range range, bool is_written) const;
  bool ConflictsWith(const Footprint& other) const;

 private:
  // Disjoint ranges, as a map from each one's end to its beginning.
  using Ranges = absl::btree_map<const std::byte*, const std::byte*>;

  static void Merge(Ranges& ranges, Range range);

  Ranges touched_;
  Ranges written_;
  std::vector<ResidentView> views_;
};

}  // namespace kernelwire
