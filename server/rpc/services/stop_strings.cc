#include "server/rpc/services/stop_strings.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace kernelwire {

StopStrings::StopStrings(std::string_view token_bytes, std::vector<std::string> stops)
    : token_bytes_(token_bytes), stops_(std::move(stops)) {
  for (const std::string& stop : stops_) longest_ = std::max(longest_, stop.size());
}

std::optional<std::string_view> StopStrings::Add(int32_t token) {
  if (BytesOf(token, /*is_first=*/false).empty()) return std::nullopt;  // A special token.
  tail_.erase(0, tail_.size() - std::min(tail_.size(), longest_));
  tail_ += BytesOf(token, /*is_first=*/!std::exchange(has_text_, true));

  std::optional<std::string_view> found;
  size_t first = std::string::npos;
  for (const std::string& stop : stops_) {
    if (const size_t begin = tail_.find(stop); begin < first) {
      first = begin;
      found = stop;
    }
  }
  return found;
}

std::string_view StopStrings::BytesOf(int32_t token, bool is_first) const {
  uint32_t range[2];
  const size_t place = (2 * static_cast<size_t>(token) + (is_first ? 0 : 1)) * sizeof(uint32_t);
  if (place + sizeof range > token_bytes_.size()) return {};
  uint32_t offsets_end = 0;
  std::memcpy(&offsets_end, token_bytes_.data(), sizeof offsets_end);
  std::memcpy(range, token_bytes_.data() + place, sizeof range);
  const auto [begin, end] = range;
  if (place + sizeof range > offsets_end || begin > end || end > token_bytes_.size()) return {};
  return token_bytes_.substr(begin, end - begin);
}

}  // namespace kernelwire
