#include "server/engine/plans/plan_cache.h"

#include <atomic>
#include <cstdint>
#include <memory>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/status/status_matchers.h"
#include "absl/synchronization/notification.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "server/plan/plan.h"
#include "tests/support/sketch.h"
#include "tests/support/status_is.h"

namespace kernelwire {
namespace {

using absl_testing::IsOk;
using PlanOr = absl::StatusOr<std::shared_ptr<const Plan>>;

class PlanCacheTest : public testing::Test {
 protected:
  static Graph Negation() {
    Sketch sketch;
    sketch.Output(sketch.Pointwise("NEG", {sketch.Input({1024}, R"(dim_names: ["n"])")}));
    return sketch.Build();
  }

  PlanOr Compile() {
    ++compiles_;
    return Plan::Compile(graph_, {});
  }

  std::shared_ptr<const Plan> Get(PlanCache& cache, std::string_view key) {
    return cache.GetOrCompile(key, [this] { return Compile(); }).value();
  }

  const Graph graph_ = Negation();
  const int64_t plan_bytes_ = Plan::Compile(graph_, {}).value()->size_bytes();
  std::atomic<int> compiles_ = 0;
};

TEST_F(PlanCacheTest, CountsHitsAndMisses) {
  PlanCache cache({});
  EXPECT_EQ(cache.Find("a"), nullptr);
  const auto plan = Get(cache, "a");
  EXPECT_EQ(Get(cache, "a"), plan);
  EXPECT_EQ(cache.Find("a"), plan);

  const PlanCache::Stats stats = cache.stats();
  EXPECT_EQ(stats.plans, 1);
  EXPECT_EQ(stats.size_bytes, plan_bytes_);
  EXPECT_EQ(stats.hits, 2);
  EXPECT_EQ(stats.misses, 1);
}

TEST_F(PlanCacheTest, EitherLimitEvictsTheLeastRecentlyUsed) {
  for (const auto limits : {PlanCache::Limits{.max_plans = 2}, {.max_bytes = 2 * plan_bytes_}}) {
    PlanCache cache(limits);
    for (const std::string_view key : {"a", "b", "a", "c"}) Get(cache, key);
    EXPECT_NE(cache.Find("a"), nullptr);
    EXPECT_EQ(cache.Find("b"), nullptr);
    EXPECT_EQ(cache.stats().evictions, 1);
    EXPECT_EQ(cache.stats().size_bytes, 2 * plan_bytes_);
  }
}

TEST_F(PlanCacheTest, APlanThatOutgrowsTheCacheLeavesAlone) {
  PlanCache cache({.max_bytes = 2 * plan_bytes_});
  Get(cache, "small");
  const auto growing = Get(cache, "growing");
  for (int64_t n = 1; n < 1024; n *= 2)
    ASSERT_THAT(growing->GetOrPlanVariant(graph_, {{n}}), IsOk());

  EXPECT_EQ(cache.Find("growing"), growing);
  EXPECT_EQ(cache.Find("growing"), nullptr);
  EXPECT_NE(cache.Find("small"), nullptr);
}

TEST_F(PlanCacheTest, AnEvictedPlanLastsAsLongAsItsUsers) {
  PlanCache cache({.max_plans = 1});
  std::shared_ptr<const Plan> plan = Get(cache, "a");
  Get(cache, "b");
  EXPECT_THAT(plan->GetOrPlanVariant(graph_, {{3}}), IsOk());
  EXPECT_EQ(plan.use_count(), 1);
}

TEST_F(PlanCacheTest, CallersThatMissTogetherShareOneCompile) {
  constexpr int kCallers = 8;
  PlanCache cache({});
  std::atomic<int> started = 0;
  const auto compile_once_all_started = [&] {
    while (started < kCallers) std::this_thread::yield();
    return Compile();
  };
  {
    std::vector<std::jthread> callers(kCallers);
    for (std::jthread& caller : callers) {
      caller = std::jthread([&] {
        ++started;
        EXPECT_THAT(cache.GetOrCompile("a", compile_once_all_started), IsOk());
      });
    }
  }
  EXPECT_EQ(compiles_, 1);
  EXPECT_EQ(cache.stats().misses, 1);
  EXPECT_EQ(cache.stats().hits, kCallers - 1);
}

TEST_F(PlanCacheTest, ACompileBlocksNeitherFindNorOtherKeys) {
  PlanCache cache({});
  const auto use_the_cache = [&] {
    EXPECT_EQ(cache.Find("a"), nullptr);
    Get(cache, "b");
    return Compile();
  };
  EXPECT_THAT(cache.GetOrCompile("a", use_the_cache), IsOk());
  EXPECT_EQ(cache.stats().plans, 2);
}

TEST_F(PlanCacheTest, AFailureIsNeitherSharedNorKept) {
  PlanCache cache({});
  absl::Notification second_started;
  std::jthread second;
  const auto fail = [&]() -> PlanOr {
    second = std::jthread([&] {
      second_started.Notify();
      EXPECT_THAT(cache.GetOrCompile("a", [this] { return Compile(); }), IsOk());
    });
    second_started.WaitForNotification();
    return absl::UnimplementedError("in the first caller's names");
  };
  EXPECT_THAT(cache.GetOrCompile("a", fail), StatusIs(absl::StatusCode::kUnimplemented));
  second.join();
  EXPECT_EQ(compiles_, 1);
  EXPECT_EQ(cache.stats().misses, 2);
}

}  // namespace
}  // namespace kernelwire
