#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "absl/synchronization/notification.h"
#include "gmock/gmock.h"
#include "server/engine/admission/quota.h"
#include "server/engine/scheduling/fair_queue.h"
#include "server/engine/scheduling/fair_threads.h"
#include "server/plan/cost.h"
#include "tests/support/parse_graph.h"

namespace kernelwire {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

constexpr Limits kHalfEach = {.tenant_share_percent = 50, .max_leases = 10};
constexpr Seconds kShort{1e-4};
constexpr Seconds kLong{0.1};

TEST(QuotaTest, BoundsEachTenantAndAllOfThem) {
  Quota quota("leases", kHalfEach, &Limits::max_leases);
  Quota::Share first = *quota.Take("a", 5);
  EXPECT_THAT(quota.Take("a", 1).status().message(), HasSubstr("this tenant has 5 leases"));
  const Quota::Share second = *quota.Take("b", 5);
  EXPECT_THAT(quota.Take("c", 1).status().message(), HasSubstr("the server has 10 leases"));
  first = {};
  EXPECT_EQ(quota.used(), 5);
  EXPECT_TRUE(quota.Take("c", 5).ok());
}

TEST(QuotaTest, OnlyWhatCouldFitLaterIsOverloaded) {
  Quota quota("leases", kHalfEach, &Limits::max_leases, Reason::kOverloaded);
  Quota::Share growing = *quota.Take("a", 2);
  const Quota::Share overdrawn = quota.Overdraw("a", 20);
  EXPECT_EQ(FaultsOf(growing.Grow(3)).front().reason, Reason::kOverloaded);
  EXPECT_EQ(FaultsOf(growing.Grow(4)).front().reason, Reason::kLimitExceeded);
  EXPECT_EQ(quota.used("a"), 22);
}

// What starts if nothing ends.
std::vector<std::string> StartAll(FairQueue<std::string>& queue) {
  std::vector<std::string> started;
  while (queue.CanPop()) started.push_back(queue.Pop().first);
  return started;
}

TEST(FairQueueTest, BackloggedTenantsGetEqualTimeWhateverTheyHadBefore) {
  FairQueue<std::string> queue(1, kHalfEach);
  std::map<std::string, int> turns;
  const auto serve = [&](int count) {
    turns.clear();
    for (int i = 0; i < count; ++i) {
      const auto [tenant, turn] = queue.Pop();
      ++turns[tenant];
      queue.End(turn, /*ran=*/true);
    }
  };
  for (int i = 0; i < 200; ++i) queue.Push("early", 4 * kShort, "early");
  serve(100);
  for (int i = 0; i < 200; ++i) queue.Push("late", kShort, "late");
  serve(100);
  EXPECT_NEAR(turns["early"], 20, 2);
}

TEST(FairQueueTest, LongWorkGetsItsTenantsShareAndLeavesAWorkerFree) {
  FairQueue<std::string> queue(4, kHalfEach);
  for (const char* item : {"a1", "a2", "a3"}) queue.Push("a", kLong, item);
  EXPECT_THAT(StartAll(queue), ElementsAre("a1", "a2"));
  for (const char* item : {"b1", "b2"}) queue.Push("b", kLong, item);
  EXPECT_THAT(StartAll(queue), ElementsAre("b1"));
  queue.Push("a", kShort, "short");
  EXPECT_THAT(StartAll(queue), ElementsAre("short"));
}

TEST(FairQueueTest, ShortWorkOvertakesLongWorkOnlyForAsLongAsThatTakes) {
  FairQueue<std::string> queue(4, {});
  const auto is_urgent = [&](const char* tenant, Seconds estimate) {
    queue.Push(tenant, estimate, "");
    const auto grant = queue.Pop().second;
    queue.End(grant, /*ran=*/true);
    return grant.is_urgent();
  };
  constexpr Seconds kCall{0.6e-3};
  EXPECT_FALSE(is_urgent("flood", kCall));

  queue.Push("busy", 3.5 * kCall, "");
  const auto running = queue.Pop().second;
  EXPECT_FALSE(running.is_urgent());
  for (int call = 0; call < 5; ++call) EXPECT_EQ(is_urgent("flood", kCall), call < 3);
  EXPECT_TRUE(is_urgent("quiet", kCall));

  queue.End(running, /*ran=*/true);
  EXPECT_FALSE(is_urgent("quiet", kCall));
}

TEST(FairQueueTest, ATenantsWorkStartsInOrderWhileNoneIsHeldBack) {
  FairQueue<std::string> queue(8, {});
  for (const std::string item : {"long", "short", "erased", "long", "short"}) {
    queue.Push("", item == "long" ? kLong : kShort, item);
  }
  queue.EraseIf([](const std::string& item) { return item == "erased"; });
  EXPECT_THAT(StartAll(queue), ElementsAre("long", "short", "long", "short"));
}

TEST(FairThreadsTest, OneTenantsLongTasksLeaveAThreadForAnother) {
  absl::Notification other_ran;
  FairThreads threads(2, kHalfEach);
  for (int i = 0; i < 4; ++i) threads.Post("a", kLong, [&] { other_ran.WaitForNotification(); });
  threads.Post("b", kLong, [&] { other_ran.Notify(); });
  EXPECT_TRUE(other_ran.WaitForNotificationWithTimeout(absl::Minutes(1)));
}

TEST(FairThreadsTest, AShortTaskPassesItsTenantsLongOnes) {
  absl::Notification short_ran;
  FairThreads threads(4, Limits{});
  for (int i = 0; i < 8; ++i) threads.Post("a", kLong, [&] { short_ran.WaitForNotification(); });
  threads.Post("a", kShort, [&] { short_ran.Notify(); });
  EXPECT_TRUE(short_ran.WaitForNotificationWithTimeout(absl::Minutes(1)));
}

TEST(CostTest, FollowsNamedDimensionsBeyondWhatAnIntegerHolds) {
  const Graph graph = ParseGraph(R"(
    tensors { uid: 0 dims: [4194304, 4194304] dim_names: ["n", "n"] }
    tensors { uid: 1 }
    nodes { matmul { a: 0 b: 0 c: 1 } })");
  for (const int64_t n : {0, 3, 1 << 22}) {
    const Cost cost = CostModel(graph).At({&n, 1});
    const auto size = static_cast<double>(n);
    EXPECT_EQ(cost.operations, 2 * size * size * size);
    EXPECT_EQ(cost.bytes, 3 * sizeof(float) * size * size);
  }
}

TEST(CostTest, CountsWhatIsPickedFromATableOrAPoolAndNotAllOfIt) {
  const auto cost_with = [](int rows) {
    const Graph graph = ParseGraph(absl::StrFormat(R"(
      tensors { uid: 0 dims: [%d, 2, 8] }
      tensors { uid: 1 dims: [1, 1] data_type: DATA_TYPE_INT32 }
      tensors { uid: 2 is_virtual: true }
      tensors { uid: 3 dims: [%d, 16, 2, 8] }
      tensors { uid: 4 dims: [1, 4] data_type: DATA_TYPE_INT32 }
      tensors { uid: 5 dims: [1] data_type: DATA_TYPE_INT32 }
      tensors { uid: 6 }
      nodes { gather { data: 0 indices: 1 output: 2 } }
      nodes { attention { q: 2 k: 3 v: 3 page_table: 4 kv_lens: 5 o: 6 } })",
                                                   rows, rows));
    const Cost cost = CostModel(graph).At({});
    return std::pair(cost.operations, cost.bytes);
  };
  EXPECT_EQ(cost_with(4), cost_with(1 << 20));
  EXPECT_GE(cost_with(4).second, 2 * 4 * 16 * 2 * 8 * sizeof(float)) << "four pages of k and of v";
}

}  // namespace
}  // namespace kernelwire
