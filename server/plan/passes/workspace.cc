#include "server/plan/passes/workspace.h"

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <utility>
#include <vector>

#include "base/portable.h"

namespace kernelwire {
namespace {

// A best-fit allocator over a range that grows at its end.
class Arena {
 public:
  int64_t Allocate(int64_t size) {
    const auto fit = gaps_by_size_.lower_bound({size, 0});
    if (fit == gaps_by_size_.end()) {
      const int64_t begin = std::exchange(end_, end_ + size);
      peak_ = std::max(peak_, end_);
      return begin;
    }
    const auto [gap_size, begin] = *fit;
    RemoveGap(gaps_.find(begin));
    if (gap_size > size) AddGap(begin + size, begin + gap_size);
    return begin;
  }

  void Free(int64_t begin, int64_t end) {
    if (const auto after = gaps_.find(end); after != gaps_.end()) {
      end = after->second;
      RemoveGap(after);
    }
    if (const auto after = gaps_.lower_bound(begin);
        after != gaps_.begin() && std::prev(after)->second == begin) {
      begin = std::prev(after)->first;
      RemoveGap(std::prev(after));
    }
    if (end == end_) {
      end_ = begin;
    } else {
      AddGap(begin, end);
    }
  }

  int64_t peak() const { return peak_; }

 private:
  using Gaps = std::map<int64_t, int64_t>;  // From begin to end.

  void AddGap(int64_t begin, int64_t end) {
    gaps_.emplace(begin, end);
    gaps_by_size_.emplace(end - begin, begin);
  }

  void RemoveGap(Gaps::iterator gap) {
    gaps_by_size_.erase({gap->second - gap->first, gap->first});
    gaps_.erase(gap);
  }

  Gaps gaps_;
  std::set<std::pair<int64_t, int64_t>> gaps_by_size_;
  int64_t end_ = 0;
  int64_t peak_ = 0;
};

// Events sort so that an operation allocates its largest buffer first, and frees only afterwards.
struct Event {
  int operation;
  bool frees;
  int64_t negated_size;
  size_t buffer;

  friend auto operator<=>(const Event& a, const Event& b) = default;
};

}  // namespace

std::optional<WorkspaceLayout> LayOutWorkspace(std::span<const WorkspaceBuffer> buffers) {
  std::vector<Event> events;
  for (size_t index = 0; index < buffers.size(); ++index) {
    const WorkspaceBuffer& buffer = buffers[index];
    if (buffer.size_bytes > kMaxWorkspaceBytes) return std::nullopt;
    if (buffer.size_bytes == 0) continue;
    const int64_t size = RoundUp(buffer.size_bytes, kWorkspaceAlignmentBytes);
    events.push_back({buffer.first, false, -size, index});
    events.push_back({buffer.last, true, -size, index});
  }
  std::ranges::sort(events);

  Arena arena;
  std::vector<int64_t> offsets(buffers.size());
  for (const Event& event : events) {
    const int64_t size = -event.negated_size;
    int64_t& offset = offsets[event.buffer];
    if (event.frees) {
      arena.Free(offset, offset + size);
    } else {
      offset = arena.Allocate(size);
      if (arena.peak() > kMaxWorkspaceBytes) return std::nullopt;
    }
  }
  return WorkspaceLayout{.offsets_bytes = std::move(offsets), .size_bytes = arena.peak()};
}

}  // namespace kernelwire
