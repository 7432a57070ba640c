// Which kernel attention gets, and what it costs, on devices that are made up.

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "server/plan/plan.h"
#include "tests/support/parse_graph.h"
#include "tests/support/status_is.h"

namespace kernelwire {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::HasSubstr;
using ::testing::Not;

DeviceInfo Gpu(int compute_capability) {
  return {.kind = DeviceKind::kCuda,
          .compute_capability = compute_capability,
          .processors = 132,
          .l2_bytes = 50 << 20,
          .shared_memory_bytes = 99 << 10};
}

// One attention node. `node` and `tensors` are more of the graph's text.
struct Call {
  DeviceInfo device = Gpu(90);
  std::string type = "BFLOAT16";
  std::string cache_type = type;
  std::string compute_type = "FLOAT32";
  std::string query_type = type;
  int64_t batch = 1;
  int64_t length = 256;
  int64_t keys = length;
  int64_t head_dim = 64;
  int64_t v_head_dim = head_dim;
  std::string node;
  std::string tensors;
  std::vector<std::string> disabled_kernels;
};

absl::StatusOr<std::shared_ptr<const Variant>> PlanFor(const Call& call) {
  const Graph graph = ParseGraph(absl::StrFormat(
      R"(io_data_type: DATA_TYPE_%1$s compute_data_type: DATA_TYPE_%2$s
         tensors { uid: 1 dims: [%10$d, %4$d, 8, %5$d] data_type: DATA_TYPE_%11$s }
         tensors { uid: 2 dims: [%10$d, %9$d, 2, %5$d] data_type: DATA_TYPE_%3$s }
         tensors { uid: 3 dims: [%10$d, %9$d, 2, %6$d] data_type: DATA_TYPE_%3$s }
         tensors { uid: 4 } %7$s
         nodes { attention { q: 1 k: 2 v: 3 o: 4 %8$s } })",
      call.type, call.compute_type, call.cache_type, call.length, call.head_dim, call.v_head_dim,
      call.tensors, call.node, call.keys, call.batch, call.query_type));
  ABSL_ASSIGN_OR_RETURN(
      const auto plan,
      Plan::Compile(graph, call.device, {.disabled_kernels = call.disabled_kernels}));
  return plan->GetOrPlanVariant(graph, {});
}

std::string KernelFor(const Call& call) { return PlanFor(call).value()->choices()[0].kernel; }

std::string NotesFor(const Call& call) {
  return absl::StrJoin(PlanFor(call).value()->choices()[0].notes, "\n");
}

int64_t WorkspaceFor(const Call& call) { return PlanFor(call).value()->workspace_bytes(); }

TEST(AttentionBackend, FollowsTheHeadDim) {
  for (const int64_t head_dim : {1, 33, 64, 80, 256}) {
    EXPECT_EQ(KernelFor({.head_dim = head_dim}), "flash_attn/hopper");
  }
  for (const int64_t head_dim : {257, 512, 1024}) {
    EXPECT_EQ(KernelFor({.head_dim = head_dim}), "mem_efficient");
  }
  EXPECT_EQ(KernelFor({.head_dim = 1025}), "math");
}

TEST(AttentionBackend, FollowsTheWiderOfTheTwoHeadDims) {
  EXPECT_EQ(KernelFor({.head_dim = 192, .v_head_dim = 128}), "flash_attn/hopper");
  EXPECT_EQ(KernelFor({.head_dim = 64, .v_head_dim = 264}), "mem_efficient");
  EXPECT_EQ(KernelFor({.head_dim = 576, .v_head_dim = 512}), "mem_efficient");
}

TEST(AttentionBackend, IsPortableOnOtherChips) {
  for (const int chip : {80, 86, 89, 100, 120}) {
    EXPECT_EQ(KernelFor({.device = Gpu(chip)}), "flash_attn/portable");
  }
}

TEST(AttentionBackend, CanBeForcedToBePortable) {
  EXPECT_EQ(KernelFor({.disabled_kernels = {"flash_attn/hopper"}}), "flash_attn/portable");
}

TEST(AttentionBackend, DecodesWhileTheQueriesOfAKvHeadFitOneTile) {
  EXPECT_EQ(KernelFor({.length = 16}), "flash_attn/hopper/decode");
  EXPECT_EQ(KernelFor({.length = 17}), "flash_attn/hopper");
  EXPECT_EQ(KernelFor({.length = 1, .node = "softcap: 30"}), "flash_attn/hopper/decode");
  EXPECT_EQ(KernelFor({.length = 1, .disabled_kernels = {"flash_attn/hopper"}}),
            "flash_attn/portable");
}

TEST(AttentionBackend, LeavesManyRowsOnALongCacheToPrefill) {
  EXPECT_EQ(KernelFor({.length = 16, .keys = 32768}), "flash_attn/hopper/decode");
  EXPECT_EQ(KernelFor({.length = 64, .keys = 32768}), "flash_attn/hopper");
  EXPECT_EQ(KernelFor({.length = 16, .keys = 65536, .head_dim = 256}), "flash_attn/hopper");
}

TEST(AttentionBackend, GathersAnFp8CacheThatManyQueriesRead) {
  const auto gathers = HasSubstr("gathers");
  EXPECT_THAT(NotesFor({.cache_type = "FP8_E4M3", .length = 32, .keys = 256}), Not(gathers));
  EXPECT_THAT(NotesFor({.cache_type = "FP8_E4M3", .length = 32, .keys = 256, .head_dim = 72}),
              gathers);
  EXPECT_THAT(NotesFor({.cache_type = "FP8_E4M3"}), gathers);
  EXPECT_THAT(NotesFor({.cache_type = "FP8_E4M3", .keys = 1 << 20}), Not(gathers));
  EXPECT_THAT(NotesFor({}), Not(gathers));
}

TEST(AttentionBackend, LeavesManyShortSequencesToPrefill) {
  EXPECT_EQ(KernelFor({.batch = 256, .length = 16}), "flash_attn/hopper");
  EXPECT_EQ(KernelFor({.batch = 256, .length = 1, .keys = 16}), "flash_attn/hopper/decode");
  EXPECT_EQ(KernelFor({.batch = 256, .length = 16, .keys = 4096}), "flash_attn/hopper/decode");
}

TEST(AttentionBackend, WidensFp8QueriesUnlessItMultipliesInFp8) {
  Call call = {.cache_type = "FP8_E4M3", .query_type = "FP8_E4M3"};
  EXPECT_EQ(KernelFor(call), "flash_attn/hopper/fp8");
  call.node = "softcap: 30";
  EXPECT_EQ(KernelFor(call), "flash_attn/hopper");
  call.length = 1;
  EXPECT_EQ(KernelFor(call), "flash_attn/hopper/decode");
  EXPECT_THAT(NotesFor(call), AllOf(HasSubstr("copied q"), Not(HasSubstr("copied k"))));
}

// For 64 sequences whose queries and keys are both ragged.
Choice RaggedChoice(int64_t queries, int64_t keys) {
  const Graph graph = ParseGraph(absl::StrFormat(
      R"(io_data_type: DATA_TYPE_BFLOAT16 compute_data_type: DATA_TYPE_FLOAT32
         tensors { uid: 1 dims: [%1$d, 8, 64] ragged_offset_uid: 4 }
         tensors { uid: 2 dims: [%2$d, 2, 64] ragged_offset_uid: 5 }
         tensors { uid: 3 ragged_offset_uid: 4 }
         tensors { uid: 4 dims: [65] data_type: DATA_TYPE_INT32 }
         tensors { uid: 5 dims: [65] data_type: DATA_TYPE_INT32 }
         nodes { attention { q: 1 k: 2 v: 2 o: 3 } })",
      queries, keys));
  return Plan::Compile(graph, Gpu(90), {})
      .value()
      ->GetOrPlanVariant(graph, {})
      .value()
      ->choices()[0];
}

TEST(AttentionBackend, LeavesOnlyTheLongSequencesOfARaggedBatchToPrefill) {
  EXPECT_EQ(RaggedChoice(64, 65536).kernel, "flash_attn/hopper/decode");
  EXPECT_THAT(RaggedChoice(64, 65536).notes, Not(Contains(HasSubstr("leaves"))));
  EXPECT_EQ(RaggedChoice(575, 65536).kernel, "flash_attn/hopper/decode");
  EXPECT_THAT(RaggedChoice(575, 65536).notes, Contains(HasSubstr("leaves the prompts")));
  EXPECT_EQ(RaggedChoice(2048, 2048).kernel, "flash_attn/hopper");
}

TEST(AttentionBackend, DecodesFromAnFp8CacheThatNeedsNoCopy) {
  EXPECT_EQ(KernelFor({.cache_type = "FP8_E5M2", .length = 1}), "flash_attn/hopper/decode");
  EXPECT_EQ(KernelFor({.cache_type = "FP8_E5M2", .length = 1, .head_dim = 72}),
            "flash_attn/hopper/decode");
  EXPECT_EQ(KernelFor({.cache_type = "FP8_E5M2", .length = 1, .head_dim = 256}),
            "flash_attn/hopper/decode");
}

TEST(AttentionBackend, FollowsTheTypes) {
  EXPECT_EQ(KernelFor({.type = "FLOAT16"}), "flash_attn/hopper");
  EXPECT_EQ(KernelFor({.device = Gpu(80), .cache_type = "FP8_E4M3"}), "flash_attn/portable");
  EXPECT_EQ(KernelFor({.type = "FLOAT32"}), "mem_efficient");
  EXPECT_EQ(KernelFor({.cache_type = "FLOAT16"}), "mem_efficient");
  EXPECT_EQ(KernelFor({.type = "FLOAT64"}), "math");
  EXPECT_EQ(KernelFor({.compute_type = "FLOAT64"}), "math");
}

TEST(AttentionBackend, IsMathForTheProbabilities) {
  EXPECT_EQ(KernelFor({.node = "softmax: 5", .tensors = "tensors { uid: 5 }"}), "math");
}

TEST(AttentionBackend, IsMathOnTheCpu) {
  EXPECT_EQ(KernelFor({.device = {}}), "math");
  EXPECT_EQ(KernelFor({.device = {}, .head_dim = 512}), "math");
}

TEST(AttentionBackend, StaysWithinWhatTheGraphAllows) {
  EXPECT_EQ(KernelFor({.node = "backends: [ATTENTION_BACKEND_MATH]"}), "math");
  EXPECT_EQ(
      KernelFor({.node = "backends: [ATTENTION_BACKEND_MATH, ATTENTION_BACKEND_MEM_EFFICIENT]"}),
      "mem_efficient");
}

TEST(AttentionBackend, ExplainsEachRefusal) {
  EXPECT_THAT(NotesFor({.head_dim = 512}),
              HasSubstr("flash_attn/portable declined: head_dim is 512, and it takes at most 256"));
  EXPECT_THAT(NotesFor({.type = "FLOAT32"}), HasSubstr("either float16 or bfloat16"));
  EXPECT_THAT(NotesFor({.node = "backends: [ATTENTION_BACKEND_MATH]"}),
              HasSubstr("mem_efficient declined: the graph allows only math"));
}

TEST(AttentionBackend, GivesEveryReasonWhenNoneIsLeft) {
  EXPECT_THAT(
      PlanFor(
          {.head_dim = 2048,
           .node = "backends: [ATTENTION_BACKEND_FLASH_ATTN, ATTENTION_BACKEND_MEM_EFFICIENT]"}),
      StatusIs(absl::StatusCode::kUnimplemented,
               AllOf(HasSubstr("at most 256"), HasSubstr("at most 1024"),
                     HasSubstr("allows only flash_attn and mem_efficient"))));
  EXPECT_THAT(PlanFor({.device = {}, .node = "backends: [ATTENTION_BACKEND_FLASH_ATTN]"}),
              StatusIs(absl::StatusCode::kUnimplemented, HasSubstr("need a GPU")));
}

TEST(AttentionOperands, AreCopiedOnlyWhenTheyFallShort) {
  EXPECT_THAT(NotesFor({.head_dim = 72, .v_head_dim = 33}),
              AllOf(HasSubstr("copied v"), HasSubstr("copied o"), Not(HasSubstr("copied k"))));
  EXPECT_EQ(WorkspaceFor({.device = Gpu(80), .cache_type = "FP8_E4M3", .head_dim = 72}), 0);
  EXPECT_THAT(NotesFor({.device = {}, .head_dim = 33}), Not(HasSubstr("copied")));
}

TEST(AttentionWorkspace, IsLinearInTheLength) {
  constexpr int64_t kTokens = 128 << 10;
  for (const DeviceInfo& device : {Gpu(90), Gpu(80), DeviceInfo{}}) {
    for (const int64_t head_dim : {128, 100, 512, 300}) {
      const int64_t half =
          WorkspaceFor({.device = device, .length = kTokens / 2, .head_dim = head_dim});
      const int64_t whole =
          WorkspaceFor({.device = device, .length = kTokens, .head_dim = head_dim});
      EXPECT_LE(whole, 2 * half);
      // At worst, a padded copy of q, k, v and o: 20 heads of 2-byte elements.
      EXPECT_LE(whole, kTokens * 20 * (head_dim + 8) * 2);
    }
  }
}

}  // namespace
}  // namespace kernelwire
