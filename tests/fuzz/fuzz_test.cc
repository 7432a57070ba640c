// A short, seeded run of each fuzz target. `./dev fuzz` runs them for long, guided by coverage.

#include <set>
#include <string>

#include "absl/status/status_matchers.h"
#include "absl/strings/escaping.h"
#include "gmock/gmock.h"
#include "graph/ir/graph.h"
#include "gtest/gtest.h"
#include "server/device/named_devices.h"
#include "server/plan/lowering/lowering_table.h"
#include "server/plan/plan.h"
#include "tests/fuzz/graph_seeds.h"
#include "tests/fuzz/random.h"
#include "tests/fuzz/target.h"

namespace kernelwire::fuzz {
namespace {

// Walks away from each seed, and steps back from inputs that are refused.
void ExpectNoFinding(const Target& target, int steps) {
  Random random(1);
  int accepted = 0;
  for (std::string input : target.seeds) {
    for (int step = 0; step < steps; ++step) {
      const std::string mutated = target.mutate(input, random);
      const absl::StatusOr<bool> is_accepted = target.run(mutated);
      ASSERT_TRUE(is_accepted.ok()) << is_accepted.status() << ": " << absl::CEscape(mutated);
      if (!*is_accepted) continue;
      input = mutated;
      ++accepted;
    }
  }
  const int total = static_cast<int>(target.seeds.size()) * steps;
  EXPECT_GT(accepted, total / 20) << "of " << total;
  EXPECT_LT(accepted, total);
}

TEST(Fuzz, Npy) { ExpectNoFinding(NpyTarget(), 300); }

TEST(Fuzz, Safetensors) { ExpectNoFinding(SafetensorsTarget(), 200); }

TEST(Fuzz, Graph) { ExpectNoFinding(GraphTarget(), 12); }

TEST(Fuzz, LayerSeedsAreValid) {
  for (const v1::Graph& graph : LayerSeeds()) ABSL_EXPECT_OK(Graph::Create(graph));
}

// So a new kernel needs a seed.
TEST(Fuzz, TheSeedsReachEveryKernelOfAnH100) {
  std::set<std::string> reached;
  for (const auto& seeds : {OpSeeds(), LayerSeeds()}) {
    for (const v1::Graph& seed : seeds) {
      const absl::StatusOr<Graph> graph = Graph::Create(seed);
      if (!graph.ok()) continue;
      const auto variant =
          Plan::Compile(*graph, H100()).value()->FindVariant(graph->symbol_maxima());
      for (const Choice& choice : variant->choices()) reached.insert(choice.kernel);
    }
  }
  EXPECT_THAT(reached, testing::IsSupersetOf(KernelNames(DeviceKind::kCuda)));
}

}  // namespace
}  // namespace kernelwire::fuzz
