#include "server/plan/passes/workspace.h"

#include <cstdint>
#include <limits>
#include <optional>
#include <random>
#include <vector>

#include "gtest/gtest.h"

namespace kernelwire {
namespace {

int64_t SizeOf(const std::vector<WorkspaceBuffer>& buffers) {
  return LayOutWorkspace(buffers).value_or(WorkspaceLayout{.size_bytes = -1}).size_bytes;
}

TEST(WorkspaceTest, APipelineAlternatesBetweenTwoBuffers) {
  std::vector<WorkspaceBuffer> buffers(5000);
  for (int stage = 0; stage < 5000; ++stage) buffers[stage] = {1000, stage, stage + 1};
  EXPECT_EQ(SizeOf(buffers), 2 * 1024);
}

TEST(WorkspaceTest, NeighbouringGapsJoin) {
  EXPECT_EQ(SizeOf({{512, 0, 0}, {512, 0, 1}, {256, 0, 2}, {1024, 2, 2}}), 1280);
}

TEST(WorkspaceTest, EmptyBuffersTakeNothing) { EXPECT_EQ(SizeOf({{0, 0, 3}}), 0); }

TEST(WorkspaceTest, RefusesWhatWouldOverflow) {
  const WorkspaceBuffer largest = {kMaxWorkspaceBytes, 0, 0};
  EXPECT_EQ(SizeOf({largest}), kMaxWorkspaceBytes);
  EXPECT_FALSE(LayOutWorkspace(std::vector(20, largest)));
  EXPECT_FALSE(LayOutWorkspace({{{std::numeric_limits<int64_t>::max(), 0, 0}}}));
}

TEST(WorkspaceTest, BuffersThatAreLiveTogetherNeverOverlap) {
  for (int seed = 0; seed < 100; ++seed) {
    std::mt19937 random(seed);
    const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
    std::vector<WorkspaceBuffer> buffers(60);
    for (WorkspaceBuffer& buffer : buffers) {
      buffer = {.size_bytes = 1 + below(1 << below(14)), .first = below(30)};
      buffer.last = buffer.first + below(8);
    }
    const auto [offsets, size_bytes] = LayOutWorkspace(buffers).value_or(WorkspaceLayout{});
    ASSERT_EQ(offsets.size(), buffers.size());

    for (size_t i = 0; i < buffers.size(); ++i) {
      const WorkspaceBuffer& a = buffers[i];
      ASSERT_EQ(offsets[i] % kWorkspaceAlignmentBytes, 0);
      ASSERT_LE(offsets[i] + a.size_bytes, size_bytes);
      for (size_t j = 0; j < i; ++j) {
        const WorkspaceBuffer& b = buffers[j];
        ASSERT_TRUE(a.last < b.first || b.last < a.first ||
                    offsets[i] + a.size_bytes <= offsets[j] ||
                    offsets[j] + b.size_bytes <= offsets[i])
            << "seed " << seed << ", buffers " << i << " and " << j;
      }
    }
  }
}

}  // namespace
}  // namespace kernelwire
