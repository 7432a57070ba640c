#include "server/device/footprint.h"

#include <algorithm>
#include <utility>

namespace kernelwire {

void Footprint::Merge(Ranges& ranges, Range range) {
  const std::byte* begin = range.data();
  const std::byte* end = begin + range.size();
  auto next = ranges.upper_bound(begin);
  for (; next != ranges.end() && next->second < end; next = ranges.erase(next)) {
    begin = std::min(begin, next->second);
    end = std::max(end, next->first);
  }
  ranges.emplace_hint(next, end, begin);
}

void Footprint::Add(Range range, bool is_written) {
  if (range.empty()) return;
  Merge(touched_, range);
  if (is_written) Merge(written_, range);
}

void Footprint::Add(ResidentView view) {
  Add(view.bytes(), view.is_written);
  views_.push_back(std::move(view));
}

bool Footprint::ConflictsWith(Range range, bool is_written) const {
  const Ranges& ranges = is_written ? touched_ : written_;
  const auto next = ranges.upper_bound(range.data());
  return !range.empty() && next != ranges.end() && next->second < range.data() + range.size();
}

bool Footprint::ConflictsWith(const Footprint& other) const {
  const auto writes_into = [](const Footprint& writer, const Footprint& victim) {
    return !victim.touched_.empty() && std::ranges::any_of(writer.written_, [&](const auto& entry) {
      const auto [end, begin] = entry;
      return victim.ConflictsWith({begin, end}, /*is_written=*/true);
    });
  };
  return writes_into(*this, other) || writes_into(other, *this);
}

}  // namespace kernelwire
