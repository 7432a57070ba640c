#include "server/device/footprint.h"

#include <algorithm>
#include <ranges>

namespace kernelwire {
namespace {

using Range = Footprint::Range;

const std::byte* End(Range range) { return range.data() + range.size(); }

// Those of the sorted, disjoint `ranges` that share a byte with `range`.
auto Overlapping(const std::vector<Range>& ranges, Range range) {
  const auto first = std::ranges::upper_bound(ranges, range.data(), {}, End);
  const auto last = std::ranges::lower_bound(first, ranges.end(), End(range), {},
                                             [](Range other) { return other.data(); });
  return std::ranges::subrange(first, last);
}

void Merge(std::vector<Range>& ranges, Range range) {
  const auto old = Overlapping(ranges, range);
  if (!old.empty()) {
    range = {std::min(range.data(), old.front().data()), std::max(End(range), End(old.back()))};
  }
  ranges.insert(ranges.erase(old.begin(), old.end()), range);
}

}  // namespace

void Footprint::Add(Range range, bool is_written) {
  if (range.empty()) return;
  Merge(touched_, range);
  if (is_written) Merge(written_, range);
}

bool Footprint::ConflictsWith(Range range, bool is_written) const {
  return !range.empty() && !Overlapping(is_written ? touched_ : written_, range).empty();
}

bool Footprint::ConflictsWith(const Footprint& other) const {
  const auto writes_into = [](const Footprint& writer, const Footprint& victim) {
    return !victim.touched_.empty() && std::ranges::any_of(writer.written_, [&](Range range) {
      return victim.ConflictsWith(range, /*is_written=*/true);
    });
  };
  return writes_into(*this, other) || writes_into(other, *this);
}

}  // namespace kernelwire
