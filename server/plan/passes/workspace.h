#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace kernelwire {

inline constexpr int64_t kWorkspaceAlignmentBytes = 256;
// No device comes close. Sums of a few such sizes cannot overflow.
inline constexpr int64_t kMaxWorkspaceBytes = int64_t{1} << 60;

// Memory that is needed from operation `first` to operation `last`, both included.
struct WorkspaceBuffer {
  int64_t size_bytes = 0;
  int first = 0;
  int last = 0;
};

struct WorkspaceLayout {
  std::vector<int64_t> offsets_bytes;  // By buffer.
  int64_t size_bytes = 0;
};

// Gives the buffers aligned offsets, so that two overlap only if they are never needed together.
// Takes O(n log n) time. Returns nothing if it would take more than kMaxWorkspaceBytes.
std::optional<WorkspaceLayout> LayOutWorkspace(std::span<const WorkspaceBuffer> buffers);

}  // namespace kernelwire
